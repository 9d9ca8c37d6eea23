"""Which of an experiment's stored settings is a given one, if any. A changed one is a new one."""

import importlib
import json
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jppo.config.fields import FIELDS
from jppo.config.plain import to_plain
from jppo.envs import catalog, parameters
from jppo.experiments.manifest import Entry, Manifest
from jppo.experiments.specs import Spec, naming
from jppo.hosted.make import maker_of
from jppo.runs import loading
from jppo.runs.continuity import allowed_changes
from jppo.runs.descriptions import (
    Description,
    Watch,
    carried_on,
    difference,
    objects_of,
    registered,
)
from jppo.runs.options import RunOptions
from jppo.runs.policies import as_opponent
from jppo.runs.storage import files

Code = dict[str, Description]


class Matcher:
    """It adds what is new to the `manifest`, in memory.

    Attributes:
        changes: For each setting that has taken the place of another, that one and the change.
    """

    def __init__(self, manifest: Manifest, out: Path, options: RunOptions) -> None:
        self._manifest, self._out, self._options = manifest, out, options
        self._allowed, self._versions = allowed_changes(options.allow_changes), files.versions()
        kept = options.kept().items()
        self._scoring = {k: x for k, x in kept if k.startswith("eval_") and x is not None}
        self._scoring |= {"eval_env": options.eval_env} if isinstance(options.eval_env, str) else {}
        if options.init_from is not None:
            self._scoring["init_from"] = loading.checksum_of_weights(options.init_from)
        self._opponent = options.eval_opponent
        if isinstance(self._opponent, str | os.PathLike):
            self._scoring["eval_opponent"] = True
        self._watched: dict[Hashable, tuple[Watch, dict[str, Any], list[int]]] = {}
        self.changes: list[tuple[Entry, str]] = []

    def match(self, specs: Sequence[Spec], seeds: Sequence[int]) -> list[tuple[Entry, Spec]]:
        """The entry of each spec. A repeated one counts once."""
        manifest, free = self._manifest, dict[Any, list[Entry]]()
        for entry in [] if self._options.overwrite else manifest.settings[::-1]:
            free.setdefault((_as_key(entry.facts), entry.code), []).append(entry)
        taken, matched = {entry.folder.lower() for entry in manifest.settings}, []
        distinct = {spec.key: spec for spec in specs}
        for spec in distinct.values():
            with naming(spec.label):
                facts, codes = self._facts(spec), self._codes(spec)
            alike = [x for code in codes for x in free.get((_as_key(facts), code), ())]
            if alike:
                entry = max(alike, key=lambda x: (x.label == spec.label, x.is_current))
                free[_as_key(facts), entry.code].remove(entry)
            else:
                folder = manifest.free_name(spec.label, self._out, taken)
                entry = Entry(folder=folder, label=spec.label, facts=facts, code=codes[-1])
                manifest.settings.append(entry)
            entry.label, entry.is_current = spec.label, True
            entry.seeds = list(dict.fromkeys([*entry.seeds, *seeds]))
            matched.append((entry, spec))
        wanted = {entry.folder for entry, _ in matched}
        by_label = {_as_key(entry.label): entry for entry, _ in matched}
        for old in (x for x in manifest.settings if x.is_current and x.folder not in wanted):
            if (new := by_label.get(_as_key(old.label))) is not None:
                old.is_current = False
                self.changes.append((old, self._change(old, new)))
        return matched

    def note_state(self) -> None:
        """What has changed in the objects while they were used here is no change of a setting."""
        for watch, more, codes in self._watched.values():
            now = watch.descriptions(more, {}, self._versions)
            for code in (self._manifest.code[i] for i in codes):
                for name in code.keys() & now.keys():
                    if difference(code[name], now[name]) is None:
                        code[name] = carried_on(code[name], now[name])

    def _facts(self, spec: Spec) -> dict[str, Any]:
        is_plain, algorithm = (
            not spec.config.algorithm and spec.parts.algorithm is None,
            spec.algorithm,
        )
        facts = {
            "config": {name: getattr(spec.config, name) for name in FIELDS},
            "algorithm": "ppo" if is_plain else algorithm.name or "unnamed",
            "hyperparams": algorithm.hyperparams,
            "env_params": parameters.named(spec.env_params),
            "options": self._scoring,
        }
        return to_plain(facts)

    def _codes(self, spec: Spec) -> list[int]:
        """The indices of the stored descriptions that fit its objects. There is at least one."""
        if spec.program not in self._watched:
            # Shipped algorithms that the config names are plain values.
            config = spec.config.replace(algorithm=(), algorithm_kwargs={})
            watch = Watch(objects_of(config, spec.parts, self._options.eval_env), with_weights=True)
            more = {"eval_opponent": as_opponent(self._opponent, parts=vars(spec.parts))}
            more |= {"env": _registered(spec)} if spec.parts.env is None else {}
            now, stored = watch.descriptions(more, {}, self._versions), self._manifest.code
            codes = [i for i, code in enumerate(stored) if not self._difference(code, now)]
            if not codes:
                codes = [len(stored)]
                stored.append(now)
            self._watched[spec.program] = watch, more, codes
        return self._watched[spec.program][2]

    def _difference(self, before: Code, now: Code) -> str | None:
        for name in sorted((before.keys() | now.keys()) - {*self._allowed}):
            if name not in before or name not in now:
                return f"{name} is {'new' if name in now else 'no longer given'}"
            if text := difference(before[name], now[name]):
                return text.replace("PART", name, 1)
        return None

    def _change(self, old: Entry, new: Entry) -> str:
        before, now = _flat(old.facts), _flat(new.facts)
        names = [name for name in before | now if before.get(name) != now.get(name)]
        if names:
            return "; ".join(
                f"{x} was {before.get(x)!r:.80}, and is {now.get(x)!r:.80}" for x in names
            )
        code = self._manifest.code
        return self._difference(code[old.code], code[new.code]) or "it is trained anew"


def _registered(spec: Spec) -> Any:
    """What the user may have registered under its name. That module may not be imported yet."""
    suite, name = catalog.split_name(spec.config.env or "")
    if suite is catalog.GYMNASIUM:
        module, colon, name = name.rpartition(":")
        if colon:
            importlib.import_module(module)
        maker_of(suite.full_name(name), spec.config.env_kwargs, None)
    return registered(spec.config.env)


def _flat(facts: Mapping[str, Any]) -> dict[str, Any]:
    groups = ("config", "hyperparams", "env_params", "options")
    return {k: x for name in groups for k, x in facts[name].items()} | {
        "algorithm": facts["algorithm"]
    }


def _as_key(plain: Any) -> str:
    return json.dumps(plain, sort_keys=True)
