"""`RunWriter`: what a run under way writes to its folder."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from jppo.base.errors import InputError
from jppo.runs.options import RunOptions
from jppo.runs.storage import files
from jppo.runs.storage.arrays import Arrays
from jppo.runs.storage.checkpoints import Checkpoint, Score
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.log import Log, Row
from jppo.runs.storage.record import Record
from jppo.runs.storage.tensorboard import TensorBoard
from jppo.sweeps.labels import runs_by_setting


class StorageFailure(OSError):
    """The run's folder could not be written to."""


class RunWriter:
    """The log is on the disk before each checkpoint, so a resume finds every line up to it.

    The caller holds the folder's lock. `revised` gives the record as it should be stored by now.
    """

    def __init__(
        self,
        folder: Folder,
        record: Record,
        step: int,
        options: RunOptions,
        revised: Callable[[Record], Record],
    ) -> None:
        self._revised = revised
        self._folder, self.record, self._keep = folder, record, options.keep_checkpoints or 1
        self._checkpoints = dataclasses.replace(folder.checkpoints, check_ours=self._check_ours)
        self._lock = folder.lock_file.stat()
        with self._reporting():
            folder.write_record(record)
            for later, path in folder.own_videos().items() if options.video_every else ():
                if later > step:  # its weights were lost, and are trained again
                    path.unlink()
            self._log = Log(folder.log)
            self._logs: list[Log | TensorBoard] = [self._log]
            if options.tensorboard:
                settings = runs_by_setting(record.runs or [{}], bool(record.population))
                self._logs.append(TensorBoard(folder.tensorboard, step, settings))

    def log(self, rows: Sequence[Row]) -> None:
        self._check_ours()
        with self._reporting():
            for log in self._logs:
                log.write(rows)

    def save(self, step: int, arrays: Arrays, score: Score | None) -> None:
        with self._reporting():
            self._revise()
            checkpoint = Checkpoint(step=step, arrays=arrays, record=vars(self.record))
            for log in self._logs:
                log.sync()
            self._checkpoints.save(checkpoint, score, self._keep)

    def amend(self, row: Row, score: Score | None) -> None:
        """Replace the last row, and the score of its checkpoint."""
        self._check_ours()
        with self._reporting():
            self._log.drop_last()
            self.log([row])
            self._log.sync()
            self._checkpoints.set_score(row["step"], score)

    def scores(self) -> dict[int, Score]:
        """By step, those of the checkpoints whose manifest can be read."""
        kept = self._checkpoints
        return {step: score for step in kept.steps() if (score := kept.score(step))}

    def rescore(self, scores: Mapping[int, Score | None]) -> None:
        with self._reporting():
            for step, score in scores.items():
                self._checkpoints.set_score(step, score)

    def arrays(self, step: int) -> Arrays | None:
        """The state in the checkpoint of `step`, or None if that is damaged."""
        with contextlib.suppress(InputError):
            checkpoint = self._checkpoints.load(step)
            return checkpoint.arrays if checkpoint else None
        return None

    def has_video(self, step: int) -> bool:
        return step in self._folder.own_videos()

    def add_video(self, step: int, data: bytes) -> None:
        self._check_ours()
        with self._reporting():
            files.write_bytes(self._folder.video(step), data)

    def summarize(self, table: str) -> None:
        self._check_ours()
        with self._reporting():
            self._folder.write_summary(table)

    def last_saved(self) -> str:
        """A sentence on what a resume would find."""
        return last_saved(self._folder)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # the run may be ending for just that reason
            self._revise()
        for log in self._logs:
            log.close()

    def _revise(self) -> None:
        if (record := self._revised(self.record)) is not self.record:
            self._check_ours()
            self._folder.write_record(record)
            self.record = record

    def _check_ours(self) -> None:
        """A lock is no protection once its file is deleted, as with the whole folder."""
        try:
            is_ours = os.path.samestat(self._lock, self._folder.lock_file.stat())
        except (FileNotFoundError, NotADirectoryError):  # clusters purge files that look unused
            is_ours = True
        if not (is_ours and self._log.is_in_place()):
            raise StorageFailure(
                f"{self._folder.path} or its log was deleted, moved or taken over by another run. "
                "This run has stopped, and has saved nothing more."
            )

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except StorageFailure:
            raise
        except OSError as error:
            raise StorageFailure(
                f"Could not write to {self._folder.path}: {error}. {self.last_saved()} If the disk "
                "is full, free some space, and then resume."
            ) from error


def last_saved(folder: Folder | None) -> str:
    if folder is None:
        return "Nothing was saved, since the run has no folder."
    if steps := folder.checkpoints.steps():
        return f"The checkpoint of step {steps[0]:,} is kept in {folder.path}."
    return f"Nothing was saved: {folder.path} has no checkpoint yet."
