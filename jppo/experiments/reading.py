"""`StoredRun`: each run in any folders, whether it is alone, in a sweep or in an experiment."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jppo.base.errors import InputError
from jppo.base.paths import local_path
from jppo.config.plain import PathLike, to_plain
from jppo.experiments import manifest
from jppo.experiments.manifest import FAILURE, Entry, read_manifest
from jppo.experiments.specs import ENV, METHOD
from jppo.policy.parts import PARTS
from jppo.runs.descriptions import Description
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.log import read_columns
from jppo.runs.storage.record import Record
from jppo.sweeps.scores import goal_of, learned_nothing

DONE, DIVERGED, UNFINISHED, FAILED, MISSING = "done", "diverged", "unfinished", "failed", "missing"
_NO_RUNS_WITHIN = ("checkpoints", "tensorboard", "set-aside", "videos", "wandb")
# A run has diverged if it learned nothing in this many of its last updates, as when it is stopped.
_LAST = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredRun:
    """`name` is what `load_policy` takes.

    Attributes:
        fields: Its setting: `env`, `algorithm`, the config's fields, the algorithm's arguments,
            `env.NAME`, and a name for each other part that was an object.
        code: The descriptions of those objects, which tell namesakes apart.
        folder: Where its log is, if it has one. Other runs may share it.
        metrics: Each is `[updates]`, and `seconds` is among them.
        budget: The steps that it is to take.
        goal: The metric that says how good it is, if one does.
    """

    name: str
    seed: int
    fields: dict[str, Any]
    code: Mapping[str, Description]
    budget: int
    steps: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    metrics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    folder: Path | None = None
    status: str = MISSING
    error: str | None = None
    goal: str | None = None


def read_runs(paths: Sequence[PathLike]) -> list[StoredRun]:
    """Those in the folders and in any below them, each once."""
    found: dict[str, StoredRun] = {}
    for path in (local_path(path, "A folder of runs") for path in paths):
        if not path.is_dir():
            raise InputError(f"{path} is {'a file, and no' if path.exists() else 'not a'} folder.")
        if not (runs := [*_within(path, set())]):
            raise InputError(f"{path} holds no run, sweep or experiment.")
        for run in runs:
            found.setdefault(os.path.realpath(run.name), run)
    return list(found.values())


def _within(path: Path, seen: set[Path]) -> Iterator[StoredRun]:
    if path.resolve() in seen:
        return
    seen.add(path.resolve())
    folder, skipped = Folder(path), set[str]()
    if (path / manifest.FILE).is_file() and (stored := read_manifest(path)):
        yield from _of_experiment(path, stored)
        skipped = {manifest.BATCHES, *(entry.folder for entry in stored.settings)}
    elif folder.record_file.is_file():
        with contextlib.suppress(*[InputError] * _may_be_foreign(folder)):
            yield from _of_folder(folder)
        skipped = {*_NO_RUNS_WITHIN}
    for inner in sorted(x.name for x in os.scandir(path) if x.is_dir() and x.name[0] != "."):
        if inner not in skipped:
            yield from _within(path / inner, seen)


def _may_be_foreign(folder: Folder) -> bool:
    """Other programs write a run.json too."""
    return not (folder.log.exists() or folder.checkpoints.path.exists())


def _of_folder(folder: Folder) -> list[StoredRun]:
    record, (steps, columns) = folder.record(), read_columns(folder.log)
    config, runs = record.config, []
    for i, label in enumerate(record.runs or [{"seed": record.seed}]):
        metrics, setting = {name: x[i] for name, x in columns.items()}, dict(label)
        budget, seed = _budget(config, record.kind), setting.pop("seed")
        usual = goal_of(metrics, in_turns=record.players > 1, has_sides=bool(record.sides))
        run = StoredRun(
            name=f"{folder.path}#{i}" if record.runs else str(folder.path),
            seed=seed,
            fields=_fields_of(record) | setting,
            code={k: x for k, x in (record.descriptions or {}).items() if k in record.parts},
            budget=budget,
            folder=folder.path if len(steps) else None,
            steps=steps,
            metrics=metrics,
            status=_status(steps, metrics, budget, bool(record.options.get("eval_every"))),
            goal=record.options.get("eval_metric") or usual,
        )
        runs.append(_with_failure(run, folder.path))
    return runs


def _of_experiment(out: Path, stored: manifest.Manifest) -> Iterator[StoredRun]:
    places = {run: (x.folder, i) for x in stored.batches for i, run in enumerate(x.runs)}

    @functools.cache
    def runs_in(folder: str) -> list[StoredRun]:
        with contextlib.suppress(FileNotFoundError):  # a job has just ended, and removed its batch
            return _of_folder(own) if (own := Folder(out / folder)).record_file.is_file() else []
        return []

    for entry in (entry for entry in stored.settings if entry.is_current):
        planned, code = _planned(entry, stored.code[entry.code]), stored.code[entry.code]
        for seed in entry.seeds:
            name = entry.run(seed)
            folder, index = (name, 0) if (out / name).exists() else places.get(name, (name, 0))
            own = {"name": str(out / name), "seed": seed, "fields": planned, "code": code}
            if runs := runs_in(folder):
                yield dataclasses.replace(runs[index], **own)  # type: ignore[arg-type]
            else:
                budget = _budget(entry.facts["config"], "ppo")
                yield _with_failure(StoredRun(budget=budget, **own), out / folder)  # type: ignore[arg-type]


def _planned(entry: Entry, code: Mapping[str, Description]) -> dict[str, Any]:
    facts, config = entry.facts, entry.facts["config"] | entry.chosen
    objects = {x: entry.label.get(x, "own") for x in code if x in PARTS and x != "env"}
    return {
        **_flat(config, facts["hyperparams"], facts["env_params"]),
        **objects,
        **({METHOD: entry.label[METHOD]} if METHOD in entry.label else {}),
        **({"init_from": facts["options"]["init_from"]} if "init_from" in facts["options"] else {}),
        "env": config["env"] or entry.env_name or entry.label.get("env", "own"),
        "algorithm": facts["algorithm"],
    }


def _fields_of(record: Record) -> dict[str, Any]:
    config, algorithm, names = to_plain(record.config), record.algorithm, record.part_names or {}
    values = record.env_params["values"] if record.env_params else {}
    plain = "ppo" if record.kind == "ppo" else config["algorithm"]
    if "algorithm" in record.parts or algorithm:
        plain = (algorithm or {}).get("name") or names.get("algorithm", "unnamed")
    env = None if "env" in record.parts else config["env"]
    more = {"population": record.population, "data": record.data, "init_from": record.first_weights}
    return {
        **_flat(config, algorithm["hyperparams"] if algorithm else {}, values),
        **{name: names.get(name, "own") for name in record.parts},
        **{name: x if isinstance(x, int) else str(x) for name, x in more.items() if x},
        "env": env or record.env_name or names.get("env", "own"),
        "algorithm": plain,
    }


def _flat(config: Mapping[str, Any], own: Mapping[str, Any], params: Any) -> dict[str, Any]:
    fields = {name: x for name, x in config.items() if name != "num_devices"}
    nested = {
        name: fields.pop(name, {}) for name in ("algorithm_kwargs", "env_kwargs", "schedules")
    }
    fields |= {**nested["algorithm_kwargs"], **own}
    fields |= {ENV + name: x for name, x in {**nested["env_kwargs"], **params}.items()}
    fields |= {f"schedules.{name}": x for name, x in nested["schedules"].items()}
    return {name: _hashable(x) for name, x in fields.items()}


def _hashable(plain: Any) -> Any:
    if isinstance(plain, list):
        return tuple(map(_hashable, plain))
    if isinstance(plain, dict):
        return float(plain["$float"]) if "$float" in plain else plain.get("$object", str(plain))
    return plain


def _budget(config: Mapping[str, Any], kind: str) -> int:
    if kind == "ppo":
        total, each = config["total_timesteps"], config["num_envs"] * config["num_steps"]
    else:
        total, each = config["gradient_steps"], config["steps_per_update"]
    return total // each * each


def _status(
    steps: np.ndarray, metrics: dict[str, np.ndarray], budget: int, is_evaluated: bool
) -> str:
    if not len(steps):
        return UNFINISHED
    last = {name: x[-_LAST:] for name, x in metrics.items()}
    is_long = len(steps) >= _LAST or steps[-1] >= budget
    if is_long and "skipped_updates" in last and learned_nothing(last).all():
        return DIVERGED
    scored = [last[name][-1] for name in ("eval_length", "eval_dropped") if name in last]
    return (
        DONE
        if steps[-1] >= budget and (not is_evaluated or np.isfinite(scored).any())
        else UNFINISHED
    )


def _with_failure(run: StoredRun, folder: Path) -> StoredRun:
    if run.status == DIVERGED:
        return dataclasses.replace(run, error="Its gradient steps or its episodes were not finite.")
    is_done = run.status == DONE and run.name == str(folder)  # a batch may fail after its training
    if is_done or not (folder / FAILURE).is_file():
        return run
    cause = (folder / FAILURE).read_text("utf-8", "replace").strip().partition("\n")[0]
    return dataclasses.replace(run, status=FAILED, error=cause)
