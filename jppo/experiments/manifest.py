"""`Manifest`: what `experiment.json` says about the runs in an experiment's folder."""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jppo import migrations
from jppo.base.errors import InputError
from jppo.config.fields import FIELDS
from jppo.config.plain import to_plain
from jppo.runs.descriptions import Description

FILE, BATCHES = "experiment.json", "batches"
# A job leaves one of these in the folder that it trains in. The second has the cause.
DONE, FAILURE = ".done", "failure.txt"
_OWN_NAMES = (FILE, BATCHES, "slurm")
_PLAIN_NAME = re.compile(r"[\w=,+][\w=,+.-]*", re.ASCII)


@dataclass(kw_only=True)
class Entry:
    """One setting. The run of seed s is in `folder/seed-s`.

    Attributes:
        label: The setting as it was last given.
        facts: All plain values that its results depend on: the `config`, the name and the
            hyperparameters of the `algorithm`, the `env_params`, and some `options`.
        code: The index of the descriptions of its objects.
        chosen: The fields that jppo has resolved.
        is_current: False once a changed setting has taken its place.
    """

    folder: str
    label: dict[str, Any]
    facts: dict[str, Any]
    code: int
    seeds: list[int] = field(default_factory=list)
    chosen: dict[str, Any] = field(default_factory=dict)
    env_name: str | None = None
    is_current: bool = True

    def run(self, seed: int) -> str:
        return f"{self.folder}/seed-{seed}"


@dataclass(kw_only=True)
class Batch:
    """Runs that train as one sweep, in `batches/NUMBER`, until each gets its own folder.

    One run alone trains in its own at once.

    Attributes:
        values: Those of its first run.
        labels: For each of the `runs`, its seed and the values that differ among them.
    """

    number: int
    runs: list[str]
    values: dict[str, float]
    labels: list[dict[str, Any]]

    @property
    def folder(self) -> str:
        return f"{BATCHES}/{self.number}" if self.runs[1:] else self.runs[0]


@dataclass(kw_only=True)
class Manifest:
    """Batches and `cores` are kept, since another layout would round differently after a resume.

    Attributes:
        code: The descriptions of the objects of each setting, by part. Settings share them.
        cores: How many each local job has had.
    """

    format: int = migrations.FORMAT
    settings: list[Entry] = field(default_factory=list)
    code: list[dict[str, Description]] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    cores: int | None = None

    @classmethod
    def of(cls, entries: dict[str, Any], path: Path) -> "Manifest":
        """The one whose `entries` were read from `path`."""
        migrations.check_format(entries["format"], path)
        found = cls(**entries)
        found.settings = [_migrated(Entry(**x)) for x in entries["settings"]]
        found.batches = [Batch(**x) for x in entries["batches"]]
        _check(found)
        return found

    def entries(self) -> dict[str, Any]:
        return vars(self) | {x: [*map(vars, getattr(self, x))] for x in ("settings", "batches")}

    def free_name(self, label: dict[str, Any], out: Path, taken: set[str]) -> str:
        """For the folder of a new setting. `taken` has those of the others in lower case."""
        words = (x if isinstance(x, str) else f"{name}={x}" for name, x in label.items())
        stem = re.sub(r"[^\w=,+.-]+", "_", ",".join(words), flags=re.ASCII).strip("._-")[:80]
        stem = name = stem.rstrip(".") or "setting"
        numbers = itertools.count(2)
        while name.lower() in taken or name.lower() in _OWN_NAMES or (out / name).exists():
            name = f"{stem}+{next(numbers)}"
        taken.add(name.lower())
        return name


def read_manifest(out: Path) -> Manifest | None:
    if not (path := out / FILE).is_file():
        return None
    with reading(path):
        return Manifest.of(json.loads(path.read_bytes()), path)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except migrations.NewerFormat:
        raise
    except (ValueError, TypeError, KeyError, IndexError, AttributeError) as error:
        raise InputError(f"{path} is damaged, or jppo did not write it: {error!r}") from error


def _migrated(entry: Entry) -> Entry:
    stored = {"kind": "ppo", "config": entry.facts["config"], "options": {}}
    config = migrations.record(stored, _DEFAULTS)["config"]
    return dataclasses.replace(entry, facts=to_plain(entry.facts | {"config": config}))


def _check(manifest: Manifest) -> None:
    """Its names become paths, which jobs write to and remove."""
    for entry in manifest.settings:
        if not _PLAIN_NAME.fullmatch(entry.folder) or not {*map(type, entry.seeds)} <= {int}:
            raise ValueError(entry.folder)
        manifest.code[entry.code]
    runs = {entry.run(seed) for entry in manifest.settings for seed in entry.seeds}
    for batch in manifest.batches:
        is_whole = {*batch.runs} <= runs and len(batch.runs) == len(batch.labels)
        if type(batch.number) is not int or not is_whole:
            raise ValueError(batch.folder)


_DEFAULTS = {name: to_plain(x.default) for name, x in FIELDS.items()}
