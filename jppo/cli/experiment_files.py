"""An experiment's file, as the arguments of `run_experiment`."""

import itertools
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jppo import migrations
from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.cli import imports
from jppo.cli.settings import as_distribution
from jppo.config import spellings
from jppo.config.config import Config
from jppo.config.documents import blaming, read_entries, refuse_import
from jppo.config.fields import FIELDS
from jppo.config.limits import MOST_RUNS
from jppo.experiments.entry import OPTIONS
from jppo.experiments.specs import METHOD
from jppo.policy.parts import PARTS
from jppo.sweeps.plans import grid, random_search

_LISTS = ("methods", "settings", "grid", "random", "samples")
_OF_THE_CALL = ("seeds", "out", "executor", "runs_per_job")
_IN_NO_FILE = (*PARTS, "callback", "resume", "overwrite")
_KEYS = ("config", *_LISTS, *_OF_THE_CALL, *(x for x in OPTIONS if x not in _IN_NO_FILE))
_LOADERS = {
    "algorithm": imports.load_algorithm,
    "network": imports.load_network,
    "randomize": imports.load_randomizer,
}


def read_experiment(path: Path, trusted: Collection[str]) -> dict[str, Any]:
    """The file may name code only in the `trusted` modules, which are imported first."""
    entries = {str(name).replace("-", "_"): x for name, x in read_entries(path).items()}
    for module in trusted:
        imports.import_module("--import", module)
    with blaming(path):
        for name in entries.keys() - _KEYS:
            if name in FIELDS:
                raise InputError(
                    f"{name} is a field of the config. Put it under `config:` or `grid:`."
                )
            raise unknown("entry", name, _KEYS)
        config = migrations.config(
            spellings.as_fields(_mapping("config", entries.pop("config", {})))
        )
        lists = _lists({name: entries.pop(name) for name in _LISTS if name in entries})
        if (count := math.prod(map(len, lists))) > MOST_RUNS:
            raise InputError(f"it has {count:,} settings, but may have {MOST_RUNS:,} runs.")
        settings = [_joined(rows) for rows in itertools.product(*lists)]
    own = {name: config.pop(name) for name in PARTS if _is_code(name, config.get(name))}
    code = _Code(trusted, config)
    refuse_import(config.get("env"))
    refuse_import(entries.get("eval_env"))
    return {"config": config, "settings": [code.loaded(own | x) for x in settings], **entries}


def _lists(entries: Mapping[str, Any]) -> list[list[Mapping[str, Any]]]:
    """Every setting has one item of each."""
    lists: list[list[Any]] = []
    if "methods" in entries:
        methods = _mapping("methods", entries["methods"], are_fields=False).items()
        lists.append([{METHOD: str(k), **_mapping(f"The method {k}", x or {})} for k, x in methods])
    if "settings" in entries:
        if not isinstance(entries["settings"], list):
            raise InputError("settings must be a list. For all combinations of values, use grid.")
        lists.append([_mapping("Each of the settings", x) for x in entries["settings"]])
    if "grid" in entries:
        lists.append(grid(_mapping("grid", entries["grid"])))
    if ("random" in entries) != ("samples" in entries):
        raise InputError("random and samples need each other: the ranges, and how many to draw.")
    if "random" in entries:
        values = _mapping("random", entries["random"]).items()
        sources = {k: as_distribution(k, x) if isinstance(x, str) else x for k, x in values}
        lists.append(random_search(sources, entries["samples"]))
    return lists


def _mapping(what: str, value: Any, *, are_fields: bool = True) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must map names to values; got {value!r:.100}.")
    return {str(k).replace("-", "_") if are_fields else str(k): x for k, x in value.items()}


def _joined(rows: tuple[Mapping[str, Any], ...]) -> dict[str, Any]:
    setting: dict[str, Any] = {}
    for row in rows:
        if twice := setting.keys() & row.keys():
            raise InputError(f"{min(twice)} is set twice, in two of {', '.join(_LISTS[:-1])}.")
        setting |= row
    return setting


def _is_code(name: str, value: Any) -> bool:
    return isinstance(value, str) and (imports.lists_code(value) or name == "randomize")


class _Code:
    """Each name is loaded once, so that the settings that have it can share a program."""

    def __init__(self, trusted: Collection[str], config: Mapping[str, Any]) -> None:
        self._trusted, self._config, self._loaded = trusted, config, dict[Any, Any]()

    def loaded(self, setting: dict[str, Any]) -> dict[str, Any]:
        refuse_import(setting.get("env"))
        for name in (name for name in PARTS if _is_code(name, setting.get(name))):
            text = setting[name]
            modules = {x.partition(":")[0] for x in text.split(",") if imports.names_code(x)}
            for module in modules - {*self._trusted}:
                raise InputError(
                    f"The file names {text}, and jppo never imports code that only a file names. "
                    f"If you trust it, add --import {module}."
                )
            kwargs = Config.parse_field("env_kwargs", {**self._config, **setting}.get("env_kwargs"))
            key = name, text, kwargs if name == "env" else None
            if key not in self._loaded and name == "env":
                self._loaded[key] = imports.load_env(text, kwargs)
            elif key not in self._loaded:
                self._loaded[key] = (
                    _LOADERS[name](text) if name in _LOADERS else imports.load(name, text)
                )
            setting[name] = self._loaded[key]
        return setting
