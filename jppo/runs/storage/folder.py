"""A run's folder. jppo deletes only what it wrote and has read as sound."""

import contextlib
import errno
import itertools
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from jppo import migrations
from jppo.base.errors import InputError
from jppo.base.paths import local_path
from jppo.config.plain import PathLike
from jppo.runs.storage import files
from jppo.runs.storage.checkpoints import Checkpoints
from jppo.runs.storage.log import read_rows
from jppo.runs.storage.record import Record, read_record
from jppo.runs.storage.tensorboard import event_files
from jppo.sweeps.summary import is_summary_csv

_WITHOUT_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class FolderInUse(InputError):
    """Another process holds its lock."""


class Folder:
    def __init__(self, path: PathLike) -> None:
        self.path = local_path(path, "A run's folder")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.log, self.tensorboard = self.path / "metrics.jsonl", self.path / "tensorboard"
        self.summary, self.record_file = self.path / "summary.csv", self.path / "run.json"
        self.lock_file, self.tracked = self.path / ".lock", self.path / "tracked.json"

    def video(self, step: int) -> Path:
        return self.path / "videos" / f"step-{step}.mp4"

    def own_videos(self) -> dict[int, Path]:
        """By step."""
        named = {path.stem[5:]: path for path in self.path.glob("videos/step-*.mp4")}
        return {int(step): path for step, path in named.items() if step.isdecimal()}

    def find_record(self) -> Record | None:
        return read_record(self.record_file) if self.record_file.is_file() else None

    def record(self) -> Record:
        if (record := self.find_record()) is None:
            inner = sorted(str(path.parent) for path in self.path.glob("*/run.json"))[:3]
            hint = f" These do: {', '.join(inner)}." if inner else ""
            raise InputError(f"{self.path} holds no run: it has no {self.record_file.name}.{hint}")
        return record

    def write_record(self, record: Record) -> None:
        files.write_json(self.record_file, vars(record))

    def write_summary(self, table: str) -> None:
        if os.path.lexists(self.summary) and not self._has_own_summary():
            self._set_aside(self.summary)
        files.write_bytes(self.summary, table.encode())

    def refuse_if_used(self) -> None:
        has_run = self._own_record() is not None
        if has_run or self._has_own_summary():
            resume = " continue it (--resume, or resume=True)," * has_run
            raise InputError(
                f"{self.record_file if has_run else self.summary} already exists, so {self.path} "
                f"holds a run. Choose another folder,{resume} or replace it (--overwrite, or "
                "overwrite=True)."
            )

    def clear(self) -> None:
        """Remove the run, and nothing else. Its record stays until a new one replaces it."""
        if (record := self._own_record()) is not None:
            self.checkpoints.clear()
            self._remove_log()
            for path in self.own_videos().values() if record.options.get("video_every") else ():
                path.unlink()
            self.tracked.unlink(missing_ok=True)
            for path, is_ours in event_files(self.tensorboard):
                if is_ours:
                    path.unlink()
                elif record.options.get("tensorboard"):  # its curves would mix with the new ones
                    self._set_aside(path)
        if self._has_own_summary():
            self.summary.unlink()

    def cut_log(self, size: int) -> Path | None:
        """Set aside what the log has after its first `size` bytes, and return where that is."""
        if not self.log.exists():
            return None
        with self.log.open("r+b") as log:
            log.seek(size)
            aside = self._place_aside(self.log) if (tail := log.read()) else None
            if aside is not None:
                files.write_bytes(aside, tail)
                log.truncate(size)
            log.seek(max(0, size - 1))
            if log.read(1) not in (b"", b"\n"):  # as an editor may have saved it
                log.write(b"\n")
        return aside

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system ends the lock with its process, however that dies, if it has `flock`."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, but a run needs a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = self._acquire()
        except filelock.Timeout:
            raise FolderInUse(
                f"Another run is writing to {self.path} now. Stop it, or choose another folder. If "
                "you are sure that none is, a run was killed on a file system without flock, and "
                f"left its lock behind: delete {self.lock_file}."
            ) from None
        with lock:
            yield

    def _acquire(self) -> filelock.AcquireReturnProxy:
        try:
            return filelock.FileLock(self.lock_file).acquire(blocking=False)
        except OSError as error:
            if error.errno not in _WITHOUT_FLOCK:
                raise
        return filelock.SoftFileLock(self.lock_file).acquire(blocking=False)

    def _own_record(self) -> Record | None:
        """The record, or None if there is no run. Raises for another program's files."""
        paths = (self.checkpoints.path, self.log, self.tensorboard, self.tracked, self.record_file)
        if not (found := [path for path in paths if os.path.lexists(path)]):
            return None
        try:
            return read_record(self.record_file)
        except migrations.NewerFormat:
            raise
        except (InputError, OSError) as error:
            cause = f" ({error})" if isinstance(error, InputError) else ""
            raise InputError(
                f"{found[0]} already exists, and no run.json says that jppo wrote it{cause}, so it "
                "is not replaced. Move it, or choose another folder."
            ) from None

    def _has_own_summary(self) -> bool:
        is_file = self.summary.is_file() and not self.summary.is_symlink()
        return is_file and is_summary_csv(self.summary.read_text("utf-8", "replace"))

    def _remove_log(self) -> None:
        if not os.path.lexists(self.log):
            return
        with contextlib.suppress(InputError, OSError):
            size = max((end for _, end in read_rows(self.log)), default=0)
            if size == self.log.lstat().st_size:
                self.log.unlink()
                return
        self._set_aside(self.log)

    def _set_aside(self, path: Path) -> None:
        aside = shutil.move(path, self._place_aside(path))
        warnings.warn(
            f"jppo can't tell that it wrote all of {path}, so it has kept that as {aside}.",
            stacklevel=2,
        )

    def _place_aside(self, path: Path) -> Path:
        (self.path / "set-aside").mkdir(exist_ok=True)
        places = (self.path / "set-aside" / f"{n}-{path.name}" for n in itertools.count(1))
        return next(place for place in places if not os.path.lexists(place))
