"""How a run is kept and watched. Nothing here bears on what it learns, except `init_from`."""

import copy
import dataclasses
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from jppo.base.errors import InputError
from jppo.base.names import TRACKERS
from jppo.base.paths import local_path
from jppo.config.base import unused_error
from jppo.config.parsers import boolean, choice, parse_argument, real, text, whole
from jppo.config.plain import PathLike
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.log import Row

# The options that a run's record keeps, so that a resume need not repeat them.
_KEPT = {
    "checkpoint_every": whole(),
    "keep_checkpoints": whole(),
    "eval_every": whole(),
    "eval_episodes": whole(1, 1_000_000),
    "eval_randomize": boolean,
    "eval_greedy": boolean,
    "eval_metric": text,
    "tensorboard": boolean,
    "tracker": choice((*TRACKERS, "none")),
    "video_every": whole(),
    "env_workers": whole(0),
    "env_timeout": real(0.001, 1e9),
    "init_from": lambda path: str(path.absolute()),
}
_NEED_A_FOLDER = (
    *("resume", "overwrite", "checkpoint_every", "keep_checkpoints"),
    *("tensorboard", "tracker", "video_every"),
)
_DEFAULTS = {"keep_checkpoints": 3, "eval_episodes": 32, "tensorboard": False}
# A game's return says nothing, so it is evaluated this often, and keeps that many checkpoints.
_STAGES_OF_A_GAME = 20
_GAMES = 256
# What the record keeps of an `eval_opponent` that is no folder.
_AN_OBJECT = True


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The arguments that `run`, `run_sweep` and `run_offline` share. `run` explains them."""

    out: PathLike | None = None
    resume: bool = False
    allow_changes: str | Collection[str] | None = None
    overwrite: bool = False
    callback: Callable[[Row], object] | None = None
    progress: bool = True
    eval_env: Any = None
    checkpoint_every: int | None = None
    keep_checkpoints: int | None = None
    eval_every: int | None = None
    eval_episodes: int | None = None
    eval_randomize: bool | None = None
    eval_greedy: bool | None = None
    eval_opponent: Any = None
    eval_metric: str | None = None
    tensorboard: bool | None = None
    tracker: str | None = None
    video_every: int | None = None
    env_workers: int | None = None
    env_timeout: float | None = None
    init_from: PathLike | None = None
    # How the command line named each part, such as {"network": "module:name"}.
    part_names: dict[str, str] | None = None
    # For how long `jppo distill` goes on with PPO after this run.
    finetune_steps: int | None = None
    # In an experiment, what a tracker calls its group, and each of the runs.
    tracked_as: tuple[str, list[str]] | None = None

    def __post_init__(self) -> None:
        for name, parser in _KEPT.items():
            if (value := getattr(self, name)) is not None:
                value = local_path(value, name) if name == "init_from" else value
                object.__setattr__(self, name, parse_argument(name, parser, value))
        if self.resume and self.overwrite:
            raise InputError("resume continues a run, and overwrite replaces it. Choose one.")
        folders = [Folder(path).path.resolve() for path in (self.out, self.init_from) if path]
        if self.overwrite and len(folders) > len(set(folders)):
            raise InputError(
                "overwrite would remove the weights of init_from. Choose another folder."
            )
        if self.env_workers == 0 and self.env_timeout is not None:
            raise unused_error("env_timeout", "workers, which env_workers=0 turns off")
        if self.callback is not None and not callable(self.callback):
            raise InputError(f"callback must be a function of a row; got {self.callback!r}.")
        for name in _NEED_A_FOLDER:
            if self.out is None and getattr(self, name):
                raise InputError(f"{name} needs a folder: give --out DIR, or out=.")

    def kept(self) -> dict[str, Any]:
        kept, opponent = {name: getattr(self, name) for name in _KEPT}, self.eval_opponent
        if isinstance(opponent, str | os.PathLike):
            return kept | {"eval_opponent": str(local_path(opponent, "eval_opponent").absolute())}
        return kept if opponent is None else kept | {"eval_opponent": _AN_OBJECT}

    def continuing(self, stored: dict[str, Any]) -> "RunOptions":
        """These options, with the `stored` ones where none was given."""
        given = {name: value for name, value in self.kept().items() if value is not None}
        values = stored | given
        if self.env_workers == 0:
            values["env_timeout"] = None
        if stored and values["init_from"] != stored["init_from"]:
            raise InputError(
                f"init_from was {stored['init_from']!r}, and is {values['init_from']!r}, but a "
                "resume continues from its own weights. Leave it out, or choose another folder."
            )
        if self.eval_opponent is not None:
            values["eval_opponent"] = self.eval_opponent
        elif values.get("eval_opponent") is _AN_OBJECT:
            raise InputError(
                "The run was evaluated against a policy. Give it again as eval_opponent=."
            )
        if stored and self.eval_episodes is None and values.get("eval_every") is None:
            values["eval_episodes"] = None  # the default, which was stored
        return dataclasses.replace(self, **values)

    def completed(self, game_length: int | None, generation: int | None) -> "RunOptions":
        """These options, with defaults.

        `game_length` is the run's steps in a game of turns, and `generation` those of a population.
        """
        defaults: dict[str, Any] = _DEFAULTS
        if game_length is not None:
            stage = -(-game_length // _STAGES_OF_A_GAME)
            every = self.eval_every or generation or stage
            defaults = defaults | {"eval_every": every, "eval_episodes": _GAMES}
            if self.eval_opponent is not None:  # who may also be a partner
                defaults["eval_metric"] = "eval_return"
            if self.out is not None:
                defaults["checkpoint_every"] = max(every, stage)
                defaults["keep_checkpoints"] = _STAGES_OF_A_GAME
        elif self.eval_every is None:
            if self.eval_episodes or self.eval_env is not None:
                raise InputError("eval_episodes and eval_env have no effect without eval_every.")
            if self.eval_randomize or self.eval_greedy is not None:
                name = "eval_randomize" if self.eval_randomize else "eval_greedy"
                raise InputError(f"{name} has no effect without eval_every.")
        if game_length is None and self.eval_opponent is not None:
            raise unused_error("eval_opponent", "a game of turns")
        completed = copy.copy(self)
        for name, default in defaults.items():  # not checked again, since nobody asked for them
            if getattr(completed, name) is None:
                object.__setattr__(completed, name, default)
        return completed
