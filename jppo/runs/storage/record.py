"""`Record`: what `run.json` says about the run in its folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from jppo import migrations
from jppo.base.errors import InputError
from jppo.config.config import Config
from jppo.config.model import ModelConfig
from jppo.config.offline import OfflineConfig
from jppo.config.plain import to_plain
from jppo.envs.base import Env, detached
from jppo.envs.spaces import from_plain
from jppo.envs.team import Team
from jppo.offline.dataset import Spaces
from jppo.offline.train import model_config
from jppo.policy.parts import NETWORK_PARTS
from jppo.runs.storage import files


@dataclass(frozen=True, kw_only=True)
class Record:
    """The content of `run.json`.

    Attributes:
        kind: "ppo" or "offline".
        config: Every field, resolved.
        seed: The seed, or in a sweep None.
        runs: In a sweep, each run's setting and `seed`.
        spaces: Those of the observation and the action, so that a policy loads without its env.
        parts: The arguments, such as `network`, that the user gave objects for.
        brought: The parts of the network that an algorithm brought. Each has the `name` and the
            `kwargs` of the shipped algorithm that makes it, or None.
        data: The size and the checksum of an offline run's dataset.
        first_updates: The run's length before any resume made it longer.
        options: How the run is saved and evaluated, and what it started from.
        algorithm: The `name`, `hyperparams`, `needs` and `streams` of any `Algorithm`, checksums
            of any `references`, the info entries of any limited `costs`, and whether it has a
            `curriculum`.
        population: The fields of a `Population`, if there is one.
        part_names: How the command line named the parts. This is only ever shown and compared.
        env_params: With that argument of `run`: the `values` that differ from the defaults, and
            the space of `actions` under them.
        team: For agents that act at once, their names and their own spaces.
        policies: Unless one serves them all, the indices of the agents of each that learns.
        players: In a game of turns, the number of seats.
        sides: If the agents oppose each other, the names of their sides.
        env_name: What the environment calls itself. It tells the user's own apart in a plot.
        descriptions: For each part that is an object, what a resume compares it by.
        changes: The `step` and the `part` of each change that a resume was told to allow.
        eval_env: That option, if it is a name.
        first_weights: With `init_from`, the checksum of the weights that the run started from.
        finetune_steps: For how long `jppo distill` goes on with PPO after this run.
        left_at_default: Fields that had their default when the run began, which has changed since.
    """

    format: int = migrations.FORMAT
    kind: str
    config: dict[str, Any]
    seed: int | None
    runs: list[dict[str, Any]] | None
    spaces: dict[str, Any]
    parts: list[str]
    data: dict[str, int] | None
    first_updates: int
    options: dict[str, Any]
    versions: dict[str, str]
    algorithm: dict[str, Any] | None = None
    env_name: str | None = None
    sides: Sequence[str] = ()
    population: dict[str, Any] | None = None
    part_names: dict[str, str] | None = None
    env_params: dict[str, Any] | None = None
    team: dict[str, Any] | None = None
    policies: dict[str, list[int]] = field(default_factory=dict)
    players: int = 1
    descriptions: dict[str, dict[str, Any]] | None = None
    changes: list[dict[str, Any]] | None = None
    eval_env: str | None = None
    first_weights: int | None = None
    finetune_steps: int | None = None
    left_at_default: Sequence[str] = ()
    brought: dict[str, dict[str, Any] | None] = field(default_factory=dict)

    @classmethod
    def of(cls, entries: Mapping[str, Any]) -> "Record":
        """The record whose `entries` were stored."""
        kind = OfflineConfig if entries["kind"] == "offline" else Config
        defaults = {x.name: to_plain(x.default) for x in fields(kind)}
        return cls(**migrations.record(entries, defaults))

    @property
    def varied_by(self) -> tuple[str, ...]:
        """What varied the environment's parameters in training."""
        had = {*self.parts, *(name for name, x in (self.algorithm or {}).items() if x)}
        return tuple(name for name in ("randomize", "curriculum") if name in had)

    def env(self) -> Env:
        """What is known of the run's environment: its name, its spaces and its agents."""
        known, name = Spaces.from_plain(self.spaces), self.config["env"]
        name = "the run's environment" if name is None or "env" in self.parts else name
        team = Team.from_plain(self.team) if self.team else None
        env = detached(name, known.observation, known.action, team=team, players=self.players)
        return env.replace(is_stored=True, varied_by=self.varied_by)

    def checked_config(self) -> Config | OfflineConfig:
        """The config without its schedules, which may have been Python functions."""
        values = {name: x for name, x in self.config.items() if name != "schedules"}
        return OfflineConfig(**values) if self.kind == "offline" else Config(**values)

    def model_config(self) -> ModelConfig:
        config = self.checked_config()
        if "env" in self.parts:  # whatever name the config has is not what it was trained on
            config = config.replace(env=None)
        if not isinstance(config, OfflineConfig):
            return config.model
        return model_config(config, Spaces.from_plain(self.spaces), "network" in self.parts)


def read_record(path: Path) -> Record:
    """The record in the file `path`, with all that its readers rely on checked."""
    try:
        entries = files.read_json(path)
        migrations.check_format(entries["format"], path)
        record = Record.of(entries)
        _check(record)
    except migrations.NewerFormat:
        raise
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks the entry {error}.") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    return record


def _check(record: Record) -> None:
    runs, algorithm = record.runs, record.algorithm
    is_sound = {
        "kind": record.kind in ("ppo", "offline"),
        "seed": isinstance(record.seed, int) or runs is not None,
        "runs": runs is None or (bool(runs) and all(isinstance(x["seed"], int) for x in runs)),
        "parts": isinstance(record.parts, list) and all(isinstance(x, str) for x in record.parts),
        "brought": all(
            name in NETWORK_PARTS
            and (x is None or (isinstance(x["name"], str) and isinstance(x["kwargs"], dict)))
            for name, x in record.brought.items()
        ),
        "first_updates": isinstance(record.first_updates, int),
        "options": isinstance(record.options, dict) and "init_from" in record.options,
        "algorithm": algorithm is None
        or (
            all(isinstance(algorithm[name], dict) for name in ("hyperparams", "streams"))
            and all(isinstance(key, str) for key in algorithm.get("costs", {}).values())
        ),
        "population": isinstance(record.population, dict | None),
        "part_names": all(isinstance(x, str) for x in (record.part_names or {}).values()),
        "env_params": record.env_params is None or isinstance(record.env_params["values"], dict),
        "policies": all(
            own and set(own) <= set(range(len((record.team or {})["names"])))
            for own in record.policies.values()
        ),
        "players": isinstance(record.players, int) and record.players > 0,
        "config": isinstance(record.config.get("schedules", {}), dict),
        "descriptions": all(map(_is_description, (record.descriptions or {}).values())),
        "changes": all(isinstance(x["part"], str) for x in record.changes or ()),
        "eval_env": isinstance(record.eval_env, str | None),
        "left_at_default": set(record.left_at_default) <= record.config.keys(),
        "finetune_steps": isinstance(record.finetune_steps, int | None),
    }
    if bad := [name for name, holds in is_sound.items() if not holds]:
        raise ValueError(f"its entry {bad[0]!r} can't be {getattr(record, bad[0])!r:.100}.")
    Spaces.from_plain(record.spaces)
    if record.env_params is not None:
        from_plain(record.env_params["actions"])
    if record.team is not None:
        Team.from_plain(record.team)
    record.checked_config()


def _is_description(x: Any) -> bool:
    return (
        all(isinstance(code, list) and len(code) == 2 for code in x["code"].values())
        and all(
            isinstance(v, str) or (len(v["sums"]) == 3 and v["shape"]) for v in x["values"].values()
        )
        and all(isinstance(text, str) for text in (*x["names"].values(), *x["state"]))
        and isinstance(x["libraries"]["python"], str)
        and isinstance(x["program"], str | None)
    )
