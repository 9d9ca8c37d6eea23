"""A run's folder, and `Record`, which says what run it holds."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from jppo.config.plain import PathLike
from jppo.runs.storage import files
from jppo.runs.storage.checkpoints import Checkpoints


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
        data: The size and the checksum of an offline run's dataset.
        first_updates: The run's length before any resume made it longer.
        options: How the run is saved and evaluated, and what it started from.
        algorithm: The `name`, `hyperparams`, `needs` and `streams` of any `Algorithm`.
        population: The fields of a `Population`, if there is one.
        part_names: How the command line named the parts. This is only ever shown and compared.
    """

    format: int = files.FORMAT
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
    population: dict[str, Any] | None = None
    part_names: dict[str, str] | None = None


class Folder:
    def __init__(self, path: PathLike) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ValueError(f"A run's folder must be a path; got {path!r}.")
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.log, self.tensorboard = self.path / "metrics.jsonl", self.path / "tensorboard"
        self.summary, self._record = self.path / "summary.csv", self.path / "run.json"

    def contents(self) -> list[Path]:
        """Those of a run's files that exist. The record is the last, since it is removed last."""
        ours = (self.checkpoints.path, self.log, self.tensorboard, self.summary, self._record)
        return [path for path in ours if os.path.lexists(path)]

    def find_record(self) -> Record | None:
        if not self._record.is_file():
            return None
        try:
            entries = files.read_json(self._record)
            files.check_format(entries["format"], self._record)
            return Record(**entries)
        except files.NewerFormat:
            raise
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{self._record} is damaged: {error}") from error

    def record(self) -> Record:
        if (record := self.find_record()) is None:
            inner = sorted(str(path.parent) for path in self.path.glob("*/run.json"))[:3]
            hint = f" These do: {', '.join(inner)}." if inner else ""
            raise ValueError(f"{self.path} holds no run: it has no {self._record.name}.{hint}")
        return record

    def write_record(self, record: Record) -> None:
        files.write_json(self._record, vars(record))

    def refuse_if_used(self) -> None:
        self._refuse_foreign()
        if found := self.contents():
            resume = " continue it (--resume, or resume=True)," * (self._record in found)
            raise ValueError(
                f"{found[-1]} already exists, so {self.path} holds a run. Choose another folder,"
                f"{resume} or replace it (--overwrite, or overwrite=True)."
            )

    def _refuse_foreign(self) -> None:
        """Other programs use the same names. A sweep's table, though, may be all that it left."""
        found = [path for path in self.contents() if path != self.summary]
        is_ours = False
        with contextlib.suppress(OSError, ValueError, TypeError):
            is_ours = "format" in files.read_json(self._record)
        if found and not is_ours:
            raise ValueError(
                f"{found[0]} already exists, and no run.json says that jppo wrote it, so it is not "
                "replaced. Move it, or choose another folder."
            )

    def clear(self) -> None:
        """Remove the run, and nothing else."""
        self._refuse_foreign()
        for path in self.contents():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system ends the lock with its process, however that dies."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file, but a run needs a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(
                f"Another run is writing to {self.path} now. Stop it, or choose another folder."
            ) from None
        with lock:
            yield
