"""The Python loop around a job.

It advances in segments of about a quarter of a second. Their lengths depend on the clock, and
change nothing that is learned or logged.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from jppo.core.trees import take
from jppo.core.types import PyTree
from jppo.runs import hosts
from jppo.runs.history import MetricHistory, as_rows
from jppo.runs.jobs.base import Job, Metrics, Past
from jppo.runs.options import RunOptions
from jppo.runs.progress import Progress
from jppo.runs.signals import StopSignals, leave
from jppo.runs.storage.arrays import to_arrays
from jppo.runs.storage.checkpoints import Checkpoint, Score
from jppo.runs.storage.log import Row
from jppo.runs.writer import RunWriter, StorageFailure

_SECONDS_PER_SEGMENT = 0.25
_SECONDS_PER_CHECKPOINT = 60
# A run is given up after this many updates in a row without one finite gradient step.
_PATIENCE = 10


class Diverged(FloatingPointError):
    """The run has stayed non-finite."""


@dataclass(frozen=True)
class Start:
    """Where a loop begins. `state` is a function, since making one compiles."""

    state: Callable[[], PyTree]
    updates: int = 0
    history: MetricHistory = field(default_factory=MetricHistory)


class Loop:
    """`state`, `updates`, `history` and the log move together. Only one host has a `writer`."""

    def __init__(
        self,
        job: Job,
        options: RunOptions,
        writer: RunWriter | None,
        progress: Progress,
        start: Start,
    ) -> None:
        self._job, self._options, self._writer, self._progress = job, options, writer, progress
        self.state, self.updates, self.history = start.state(), start.updates, start.history
        (self._has_folder,) = hosts.largest(writer is not None)
        self._total = job.config.num_updates
        self._save_every = self._in_updates(options.checkpoint_every)
        self._eval_every = self._in_updates(options.eval_every)
        self._saved, self._saved_at = self.updates, time.monotonic()
        self._best_evaluation = max(_evaluations(self.history.columns()), default=-math.inf)
        self._failed_updates, self._is_stopped = 0, False

    def run(self) -> None:
        """Go on until the end, a callback's stop or a signal, and then save."""
        if self.updates < self._total:
            self._progress.say("Compiling...")
            self._job.compile()
        self._progress.begin(self.updates)
        with StopSignals() as signals:
            try:
                signal = self._advance(signals)
            except (StorageFailure, Diverged):
                raise
            except BaseException as error:
                if jax.process_count() == 1 and self._writer:  # a save takes all hosts
                    self._save()
                    error.add_note(self._writer.last_saved())
                if not signals.number:  # a signal also reaches the workers of a host environment
                    raise
                signal = signals.number
            finally:
                self._progress.end()
            self._save()
            hosts.largest(0)  # a host that left during the save would take the first one with it
        if signal := signal or signals.number:
            self._progress.say(f"Interrupted. {self._writer.last_saved() if self._writer else ''}")
            raise leave(signal)

    def _advance(self, signals: StopSignals) -> int:
        length, signal = 1, 0
        while self.updates < self._total and not (self._is_stopped or signal):
            marks = (self._total, self._save_every, self._eval_every, self._job.pause_every)
            count = min(length, *(mark - self.updates % mark for mark in marks if mark))
            start = time.monotonic()
            self._segment(count)
            now = time.monotonic()
            fitting = int(count * _SECONDS_PER_SEGMENT / max(now - start, 1e-6))
            length = max(1, min(fitting, 4 * length, self._job.most_at_once))
            is_late = int(now - self._saved_at > _SECONDS_PER_CHECKPOINT)
            length, signal, is_late = hosts.largest(length, signals.number, is_late)
            is_due = self.updates % self._save_every == 0 if self._save_every else is_late
            if (self._is_best_yet() or is_due) and not self._failed_updates:
                self._save()
        return signal

    def _segment(self, count: int) -> None:
        job, steps = self._job, self._job.steps_per_update
        past = Past(self.updates, self.history)
        state, metrics = job.advance(self.state, count, past)
        rows, end = as_rows(metrics, (self.updates + 1) * steps, steps), self.updates + count
        if self._eval_every and (end % self._eval_every == 0 or end == self._total):
            metrics = self._add_evaluation(state, metrics, rows[-1])

        failed = _streaks(job.learned_nothing(metrics), self._failed_updates)
        patience = min(_PATIENCE, self._total)
        count = next((i + 1 for i, streak in enumerate(failed) if streak >= patience), count)
        (stop,) = hosts.largest(self._call_back(rows[:count]))
        count, self._is_stopped = stop or count, bool(stop)
        if count < len(rows):  # the updates after that one must not have happened
            state, _ = job.advance(self.state, count, past)

        if self._writer:
            self._writer.log(rows[:count])
        self.state, self.updates = state, self.updates + count
        self._failed_updates = failed[count - 1]
        self.history.add(take(metrics, slice(count)))
        self._progress.show(self.updates, self.history)
        if self._failed_updates >= patience:
            raise Diverged(
                f"The gradient steps were not finite in the last {patience} updates, up to step "
                f"{self.updates * steps:,}, so the run has stopped. Look for NaN or infinity in "
                "the rewards and observations, or lower the learning rate. "
                f"{self._writer.last_saved() if self._writer else ''}".strip()
            )

    def _add_evaluation(self, state: PyTree, metrics: Metrics, last_row: Row) -> Metrics:
        found = self._job.evaluate(state)
        for name, mean in (("eval_return", found.mean_return), ("eval_length", found.mean_length)):
            column = np.full_like(metrics["learning_rate"], np.nan)
            column[-1] = mean
            metrics, last_row[name] = metrics | {name: column}, column[-1].tolist()
        return metrics

    def _call_back(self, rows: Sequence[Row]) -> int:
        """Give the callback each row. Returns after how many it asked to stop, or 0."""
        if self._options.callback is not None and hosts.is_first():
            for count, row in enumerate(rows, 1):
                answer = self._options.callback(dict(row))
                if getattr(answer, "dtype", type(answer)) == np.dtype(bool) and answer:
                    return count
        return 0

    def _is_best_yet(self) -> bool:
        before = self._best_evaluation
        self._best_evaluation = max([before, *_evaluations(self.history.columns(1))])
        return self._best_evaluation > before

    def _save(self) -> None:
        if not self._has_folder or self._saved == self.updates:
            return
        exported = self._job.export(self.state)
        if self._writer:
            step = self.updates * self._job.steps_per_update
            self._writer.save(Checkpoint(step=step, arrays=to_arrays(exported)), self._score())
        self._saved, self._saved_at = self.updates, time.monotonic()

    def _score(self) -> Score | None:
        if self._eval_every:
            return next(((True, mean) for mean in _evaluations(self.history.columns(1))), None)
        mean, _ = self.history.recent_return(self._progress.window)
        return (False, mean) if math.isfinite(mean) else None

    def _in_updates(self, steps: int | None) -> int:
        return -(-(steps or 0) // self._job.steps_per_update)


def _evaluations(columns: Metrics) -> list[float]:
    """The returns of those that were made, and in a sweep their means over the runs."""
    means = (float(np.mean(row)) for row in columns.get("eval_return", ()))
    return [mean for mean in means if math.isfinite(mean)]


def _streaks(flags: np.ndarray, before: int) -> list[int]:
    """How many flags in a row are set up to each, if `before` were set before the first."""
    return [before := (before + 1) * int(flag) for flag in flags]
