"""What earlier releases stored, in today's form: configs, records, states and pickles.

This is the only module that knows of releases. It works on plain values and names, so that every
layer can use it, and each function leaves what is already in today's form as it is.
"""

import functools
import importlib
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from jppo.base.errors import InputError

# The format of a run's record, of its checkpoints and of a saved dataset.
FORMAT = 1


class NewerFormat(InputError):
    """A later release wrote this."""


def check_format(found: int, path: object) -> None:
    if found > FORMAT:
        raise NewerFormat(
            f"{path} has format {found}, from a newer jppo. This one reads up to format {FORMAT}. "
            "Upgrade jppo."
        )


# Configs and records

# Those of the releases before the field `optimizer`, where they differ from today's.
FORMER_DEFAULTS = {
    "normalize_obs": False,
    "learning_rate": 1e-3,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "entropy_coef": 0.0,
    "max_grad_norm": 0.5,
}


def config(fields: Mapping[str, Any], kind: str = "ppo") -> dict[str, Any]:
    """The fields of a file, a mapping or a pickle, which may be all those of a release."""
    fields = dict(fields)
    # Before `clip_actions`, 1 was the default of `init_std`, and followed scaled actions' range.
    is_copy = {"env_conventions", "scale_actions"} <= fields.keys() and "clip_actions" not in fields
    if is_copy and fields["scale_actions"] is not False and fields.get("init_std") == 1:
        fields["init_std"] = None
    # One number stood for the rules by which an environment is read. The first release's were 1.
    conventions = str(fields.get("env_conventions")).lower()
    if conventions in ("1", "2", "none", "null"):
        fields.pop("env_conventions", None)
    if conventions == "1":
        fields["prefer_channels_last"] = True
    if conventions == "1" and kind == "ppo":
        fields["read_masks"] = False
        if str(fields.get("env")).startswith("envpool/"):
            fields["hide_privileged"] = False
    return fields


def run_config(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The config among the `entries` of a `run.json`, such that it acts as its run did."""
    fields, kind = dict(entries["config"]), entries["kind"]
    if not fields.keys() & {"env_conventions", "prefer_channels_last"}:  # the first release
        fields["env_conventions"] = 1
    if kind == "ppo":
        fields = {"scale_actions": False, "log_reward_terms": False} | fields
    if kind == "ppo" and entries.get("team"):  # rivals had one network too
        fields = {"policies": "shared"} | fields
    # A pool that was given as an object shows only in the names of its observations.
    if kind == "ppo" and fields.get("env_conventions") == 1:
        seen, hidden = entries.get("spaces"), fields.get("critic_keys")
        if "privileged" in str(seen) and "privileged" not in str(hidden):
            fields["hide_privileged"] = False
    return config(fields, kind)


def record(entries: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a `run.json`. Any other field that it lacks had its value in `defaults`."""
    found = {**entries, "config": {**defaults, **run_config(entries)}}
    if entries["kind"] == "ppo" and "optimizer" not in entries["config"]:
        at_default = (k for k, x in FORMER_DEFAULTS.items() if found["config"][k] == x)
        found["left_at_default"] = list(at_default)
    if entries["options"].get("eval_every"):  # evaluations were always greedy
        found["options"] = {"eval_greedy": True} | entries["options"]
    # The command line gave shipped algorithms as an object, since a config could not name them.
    names = dict(entries.get("part_names") or {})
    listed = names.pop("algorithm", "").split(",")
    if set(listed) <= {"finetune", "kl_penalty", "lagrangian", "ppo", "rnd", "spo"}:
        found["config"]["algorithm"] = listed
        found["parts"] = [name for name in entries["parts"] if name != "algorithm"]
        found["part_names"] = names or None
    return found


def checkpoint_record(entries: Mapping[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """For a checkpoint that kept no record: the `entries` of its folder's, as far as they hold.

    Its `arrays` still have the hyperparameters, and a resume takes them from there.
    """
    fields = dict(entries["config"])
    for name, value in entries["config"].items():
        trained = arrays.get(f"learner.hyperparams.{name}")
        if trained is not None and value is not None and not entries["population"]:
            asked = [label.get(name, value) for label in entries["runs"] or [{}]]
            if trained.size != len(asked) or not np.allclose(trained, asked, 1e-6, 0):
                fields[name] = float(str(trained.flat[0]))
    return {**entries, "config": fields}


# States

Path = tuple[str, ...]
# For each class, where the fields that it used to have are now.
_MOVED_FIELDS: dict[str, dict[str, Path]] = {
    "Collector": {
        "stream_totals": ("tracked", "streams"),
        "info_sums": ("tracked", "info"),
        "reference_histories": ("tracked", "references"),
        "present": ("source", "present"),
        "episode_sums": ("source", "episode_sums"),
        "open_moves": ("source", "open_moves"),
        "learner_seat": ("source", "learner_seat"),
    },
    "Learner": {"snapshots": ("source",)},
}


def arrays(stored: Mapping[Path, Any], wanted: Mapping[Path, Any]) -> dict[Path, Any]:
    """The `stored` arrays of a state, or of a part of one, under the paths of the `wanted` ones."""
    found = dict(stored)
    for path in wanted.keys() - stored.keys():
        if old := next((old for old in _former_paths(path) if old in found), None):
            found[path] = found.pop(old)
    has_open_moves = any("open_moves" in path for path in found)
    is_paid_late = any(path[-2:] == ("open_moves", "discount") for path in wanted)
    for path in wanted.keys() - found.keys():
        like = wanted[path]
        if "open_moves" in path and is_paid_late and not has_open_moves:
            # A team had no step that waited for an absent agent's pay.
            found[path] = np.zeros(like.shape, like.dtype)
        elif path[-2:] == ("episode_sums", "returns"):
            # Each agent's return so far is its column's, or unknown and so 0 if it has left.
            collector = tuple(name for name in path[:-2] if name != "source")
            columns = found.get((*collector, "totals", "episode_return"))
            if columns is not None and columns.size == like.size:
                found[path] = columns.reshape(like.shape)
    for path in wanted.keys() & found.keys():
        if "open_moves" in path and "info" in path:  # an integer of the info was a float
            found[path] = found[path].astype(wanted[path].dtype)
    # Only the start reads init_std, whose default was stored as an array.
    return {
        path: x
        for path, x in found.items()
        if path in wanted or path[-2:] != ("hyperparams", "init_std")
    }


def _former_paths(path: Path) -> list[Path]:
    return [
        (*path[:start], old, *path[start + len(new) :])
        for moved in _MOVED_FIELDS.values()
        for old, new in moved.items()
        for start in range(len(path))
        if path[start : start + len(new)] == new
    ]


# Pickles

# A pickle names each class by its module: where that was, and where the classes are now.
_MOVED_CLASSES = {
    "jppo.agent.history": {"History": "jppo.policy.acting"},
    "jppo.agent.learner": {"Learner": "jppo.policy.learner", "Snapshots": "jppo.multiagent.state"},
    "jppo.agent.normalization": {"Statistics": "jppo.policy.normalization"},
    "jppo.core.counter": {"Counter": "jppo.math.statistics"},
    "jppo.core.moments": {"Moments": "jppo.math.statistics"},
    "jppo.train.rollout": {"Totals": "jppo.ppo.rollout"},
    "jppo.train.state": {
        "State": "jppo.ppo.state",
        "Collector": "jppo.ppo.state",
        "EpisodeSums": "jppo.multiagent.state",
        "OpenMoves": "jppo.multiagent.state",
    },
}


def register_moved_classes() -> None:
    """Let `pickle` find the classes of a stored result in the modules that they were in."""
    importlib.import_module("jppo.train")  # the one package among them that still exists
    for old in _MOVED_CLASSES:
        for name in (old.rpartition(".")[0], old):
            sys.modules.setdefault(name, types.ModuleType(name))
        vars(sys.modules[old])["__getattr__"] = functools.partial(_moved_class, old)


def _moved_class(module: str, name: str) -> type:
    if name not in _MOVED_CLASSES[module]:
        raise AttributeError(name)
    kind = getattr(importlib.import_module(_MOVED_CLASSES[module][name]), name)
    return _stand_in(kind) if name in _MOVED_FIELDS else kind


def _stand_in(kind: type) -> type:
    """A class whose instance becomes one of `kind`, as pickle gives it the fields that it had."""

    def restore(self: Any, fields: dict[str, Any]) -> None:
        moved: dict[str, Any] = {"tracked": {}} if kind.__name__ == "Collector" else {}
        for old, (new, *inner) in _MOVED_FIELDS[kind.__name__].items():
            if (value := fields.pop(old, None)) is not None:
                moved[new] = moved.get(new, {}) | {inner[0]: value} if inner else value
        if isinstance(own := moved.get("source"), dict):
            if "open_moves" in own:
                own["open_moves"].move.setdefault("extras", None)
            states = importlib.import_module("jppo.multiagent.state")
            moved["source"] = (states.TeamState if "present" in own else states.GameState)(**own)
        vars(self).update(fields | moved)
        self.__class__ = kind

    return type(kind.__name__, (), {"__setstate__": restore})
