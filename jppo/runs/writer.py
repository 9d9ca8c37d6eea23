"""`RunWriter`: what a run under way writes to its folder."""

import contextlib
from collections.abc import Iterator, Sequence

from jppo.runs.options import RunOptions
from jppo.runs.storage.checkpoints import Checkpoint, Score
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.log import Log, Row, TensorBoard


class StorageFailure(OSError):
    """The run's folder could not be written to."""


class RunWriter:
    """The log is on the disk before each checkpoint, so a resume finds every line up to it."""

    def __init__(self, folder: Folder, step: int, options: RunOptions) -> None:
        self._folder, self._keep = folder, options.keep_checkpoints or 1
        self._logs: list[Log | TensorBoard] = [Log(folder.log)]
        if options.tensorboard:
            self._logs.append(TensorBoard(folder.tensorboard, step))

    def log(self, rows: Sequence[Row]) -> None:
        with self._reporting():
            for log in self._logs:
                log.write(rows)

    def save(self, checkpoint: Checkpoint, score: Score | None) -> None:
        with self._reporting():
            for log in self._logs:
                log.sync()
            self._folder.checkpoints.save(checkpoint, score, self._keep)

    def last_saved(self) -> str:
        """A sentence on what a resume would find."""
        if steps := self._folder.checkpoints.steps():
            return f"The checkpoint of step {steps[0]:,} is kept in {self._folder.path}."
        return f"{self._folder.path} has no checkpoint yet."

    def close(self) -> None:
        for log in self._logs:
            log.close()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageFailure(
                f"Could not write to {self._folder.path}: {error}. {self.last_saved()} If the disk "
                "is full, free some space, and then resume."
            ) from error
