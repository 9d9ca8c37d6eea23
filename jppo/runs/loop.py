"""The Python loop around a job.

It advances in segments of about a quarter of a second, or longer if the state is slow to copy to
the host. Their lengths depend on the clock, and change nothing that is learned or logged.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from jppo.core.trees import take
from jppo.core.types import PyTree
from jppo.evaluation.results import Evaluation
from jppo.runs import hosts
from jppo.runs.alerts import Alerts
from jppo.runs.history import MetricHistory, as_rows
from jppo.runs.jobs.base import Job, Metrics, Past
from jppo.runs.options import RunOptions
from jppo.runs.progress import Progress
from jppo.runs.signals import StopSignals
from jppo.runs.storage.arrays import to_arrays
from jppo.runs.storage.checkpoints import Score
from jppo.runs.storage.log import Row
from jppo.runs.writer import RunWriter, StorageFailure
from jppo.train.stages import OF_EVALUATIONS, OF_GAMES

_SECONDS_PER_SEGMENT = (0.25, 5)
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
        signals: StopSignals,
        start: Start,
    ) -> None:
        self._job, self._options, self._writer = job, options, writer
        self._progress, self._signals, self._alerts = progress, signals, Alerts()
        self.updates, self.history = start.updates, start.history
        self._total = job.config.num_updates
        self._save_every = self._in_updates(options.checkpoint_every)
        self._eval_every = self._in_updates(options.eval_every)
        self._best_evaluation = max(self._evaluations(), default=-math.inf)
        self._failed_updates, self._is_stopped = 0, False
        with signals.interruptible(with_grace=False):
            self.state = start.state()
            if self.updates < self._total:
                progress.say("Compiling...")
                job.compile()
        # Here a host that has found its program in a cache waits for those that compile theirs.
        self._has_folder, has_callback, self.signal = hosts.largest(
            writer is not None, options.callback is not None, signals.number
        )
        # A segment uses up its state. A callback or an interrupted save may still need that one.
        self._keeps_copy = job.donates and (self._has_folder or has_callback)
        self._copy: PyTree = None
        self._copy_seconds = 0.0
        self._saved, self._saved_at = self.updates, time.monotonic()

    def run(self) -> None:
        """Go on until the end, a callback's stop or a `signal`, and then save."""
        self._progress.begin(self.updates)
        try:
            self._catch_up_on_evaluation()
            self._advance()
        except (StorageFailure, Diverged):
            raise
        except BaseException as error:
            if jax.process_count() > 1:  # a save takes all hosts
                raise
            self._save()
            if self._writer:
                error.add_note(self._writer.last_saved())
            raise
        finally:
            self._progress.end()
        self._save()
        # A host that left during the save would take the first one with it.
        (self.signal,) = hosts.largest(self._signals.number)

    def _advance(self) -> None:
        length = 1
        while self.updates < self._total and not (self._is_stopped or self.signal):
            marks = (self._total, self._save_every, self._eval_every, self._job.pause_every)
            count = min(length, *(mark - self.updates % mark for mark in marks if mark))
            if self._keeps_copy:
                self._exported()
            start = time.monotonic()
            self._segment(count)
            now = time.monotonic()
            seconds = np.clip(50 * self._copy_seconds, *_SECONDS_PER_SEGMENT)
            fitting = int(count * seconds / max(now - start, 1e-6))
            length = max(1, min(fitting, 4 * length, self._job.most_at_once))
            is_late = int(now - self._saved_at > _SECONDS_PER_CHECKPOINT)
            length, self.signal, is_late = hosts.largest(length, self._signals.number, is_late)
            is_due = self.updates % self._save_every == 0 if self._save_every else is_late
            if (self._is_best_yet() or is_due) and not self._failed_updates:
                self._save()

    def _segment(self, count: int) -> None:
        job, steps = self._job, self._job.steps_per_update
        past = Past(self.updates, self.history)
        with self._signals.interruptible(with_grace=True):
            state, metrics = job.advance(self.state, count, past)
        rows = as_rows(metrics, (self.updates + 1) * steps, steps)
        if self._is_evaluation_due(self.updates + count):
            metrics = self._add_evaluation(state, metrics, rows[-1])

        failed = _streaks(job.learned_nothing(metrics), self._failed_updates)
        patience = min(_PATIENCE, self._total)
        count = next((i + 1 for i, streak in enumerate(failed) if streak >= patience), count)
        (stop,) = hosts.largest(self._call_back(rows[:count]))
        count, self._is_stopped = stop or count, bool(stop)
        if stop and count < len(rows):  # the updates after that one must not have happened
            state, _ = job.advance(job.adopt(self._exported(), self.updates), count, past)

        if self._writer:
            self._writer.log(rows[:count])
        self.state, self.updates, self._copy = state, self.updates + count, None
        self._failed_updates = failed[count - 1]
        self.history.add(take(metrics, slice(count)))
        self._progress.show(self.updates, self.history)
        self._alerts.check(self.history.columns(count))
        if self._failed_updates >= patience:
            raise Diverged(
                f"The gradient steps were not finite, or every episode was dropped, in the last "
                f"{patience} updates, up to step {self.updates * steps:,}, so the run has stopped. "
                "Look for NaN or infinity in the rewards and observations, or lower the learning "
                "rate. "
                f"{self._writer.last_saved() if self._writer else ''}".strip()
            )

    def _is_evaluation_due(self, updates: int) -> bool:
        return bool(self._eval_every) and (
            updates % self._eval_every == 0 or updates == self._total
        )

    def _add_evaluation(self, state: PyTree, metrics: Metrics, last_row: Row) -> Metrics:
        """`metrics` with the evaluation of `state`, or as they are if a signal cuts that short."""
        if (found := self._evaluate(state)) is None:
            return metrics
        self._alerts.check_evaluation(found)
        for name, mean in found.metrics().items():
            column = np.full_like(metrics["learning_rate"], np.nan)
            column[-1] = mean
            metrics, last_row[name] = metrics | {name: column}, column[-1].tolist()
        return metrics

    def _evaluate(self, state: PyTree) -> Evaluation | None:
        pieces, found = self._job.evaluate(state), None
        while True:
            try:
                with self._signals.interruptible(with_grace=False):
                    found = found or next(pieces)
            except BaseException:
                if not self._signals.number or jax.process_count() > 1:
                    raise
            signal, is_unfinished = hosts.largest(self._signals.number, found is None)
            if signal or not is_unfinished:
                return None if is_unfinished else found

    def _catch_up_on_evaluation(self) -> None:
        """On a resume, make the evaluation that a signal has cut short."""
        last, steps = self.history.columns(1), self._job.steps_per_update
        has_row = len(self.history) == self.updates > 0
        is_missing = np.isnan(last.get("eval_length", np.nan)).all()
        if not (has_row and is_missing and self._is_evaluation_due(self.updates)):
            return
        before = {name: x for name, x in last.items() if name not in OF_EVALUATIONS + OF_GAMES}
        (row,) = as_rows(before, self.updates * steps, steps)
        if (metrics := self._add_evaluation(self.state, before, row)) is before:
            (self.signal,) = hosts.largest(self._signals.number)
            return
        self.history.drop_last()
        self.history.add(metrics)
        self._is_best_yet()
        if self._writer:
            self._writer.amend(row, self._score())
        (self._is_stopped,) = map(bool, hosts.largest(self._call_back([row])))

    def _call_back(self, rows: Sequence[Row]) -> int:
        """Give the callback each row. Returns after how many it asked to stop, or 0."""
        if self._options.callback is None or not hosts.is_first():
            return 0
        with self._signals.interruptible(with_grace=True):
            for count, row in enumerate(rows, 1):
                answer = self._options.callback(dict(row))
                if getattr(answer, "dtype", type(answer)) == np.dtype(bool) and answer:
                    return count
        return 0

    def _is_best_yet(self) -> bool:
        before = self._best_evaluation
        self._best_evaluation = max([before, *self._evaluations(1)])
        return self._best_evaluation > before

    def _save(self) -> None:
        if not self._has_folder or self._saved == self.updates:
            return
        exported = self._exported()
        if self._writer:
            step = self.updates * self._job.steps_per_update
            self._writer.save(step, to_arrays(exported), self._score())
        self._saved, self._saved_at = self.updates, time.monotonic()

    def _exported(self) -> PyTree:
        """The state in this host's memory, and in arrays of its own."""
        if self._copy is None:
            start = time.monotonic()
            self._copy = jax.tree.map(lambda x: x.copy(), self._job.export(self.state))
            self._copy_seconds = time.monotonic() - start
        return self._copy

    def _score(self) -> Score | None:
        if self._eval_every:
            return next(((True, mean) for mean in self._evaluations(1)), None)
        returns = self.history.recent_returns(self._progress.window)
        known = returns[np.isfinite(returns)]
        return (False, float(known.mean())) if len(known) else None

    def _evaluations(self, last: int | None = None) -> list[float]:
        """The results of those in the `last` updates, and in a sweep their means over the runs."""
        rows = self.history.columns(last).get(self._options.eval_metric or "eval_return", ())
        return [mean for row in rows if math.isfinite(mean := float(np.mean(row)))]

    def _in_updates(self, steps: int | None) -> int:
        return -(-(steps or 0) // self._job.steps_per_update)


def _streaks(flags: np.ndarray, before: int) -> list[int]:
    """How many flags in a row are set up to each, if `before` were set before the first."""
    return [before := (before + 1) * int(flag) for flag in flags]
