"""The Python loop around a job.

It advances in segments of about a quarter of a second, or longer if the state is slow to copy to
main memory. Their lengths depend on the clock, and change nothing that is learned or logged. No
update is ever done twice, since an accelerator need not give the same numbers again.
"""

import time

import jax
import numpy as np

from jppo.base.types import PyTree
from jppo.compile.programs import clock
from jppo.math.trees import take
from jppo.runs import cluster
from jppo.runs.alerts import Alerts
from jppo.runs.evaluating import is_evaluated, without_evaluation
from jppo.runs.history import as_rows
from jppo.runs.jobs.base import Job, Past
from jppo.runs.preparing import PreparedRun, Start
from jppo.runs.progress import Progress
from jppo.runs.scoring import Scorer
from jppo.runs.signals import StopSignals
from jppo.runs.storage.arrays import to_arrays
from jppo.runs.storage.log import Row
from jppo.runs.writer import RunWriter, StorageFailure
from jppo.sweeps.scores import MetricColumns, learned_nothing

_SECONDS_PER_SEGMENT = (0.25, 5)
_SECONDS_PER_CHECKPOINT = 60
# A run is given up after this many updates in a row without one finite gradient step.
_PATIENCE = 10


class Diverged(FloatingPointError):
    """The run has stayed non-finite."""


class Loop:
    """`state`, `updates`, `history` and the log move together. Only one node has a `writer`."""

    def __init__(
        self,
        run: PreparedRun,
        writer: RunWriter | None,
        progress: Progress,
        signals: StopSignals,
        start: Start,
    ) -> None:
        job, options = run.job, run.options
        self._job, self._goal, self._evaluator = job, run.goal, run.evaluator
        self._callback, self._writer = options.callback, writer
        self._progress, self._signals, self._alerts = progress, signals, Alerts()
        self.updates, self.history, self._seconds = start.updates, start.history, start.seconds
        self._camera = run.camera
        self._total = job.config.num_updates
        self._save_every = job.in_updates(options.checkpoint_every or 0)
        # No segment goes past a multiple of any of these.
        self._marks = [self._total, self._save_every, job.updates_per_generation]
        self._marks += run.evaluator.intervals if run.evaluator else ()
        self._marks += [run.camera.interval] if run.camera else ()
        self._scorer = Scorer(job, run.goal, writer, self.history, progress.window)
        self._failed_updates, self._is_stopped = 0, False
        with signals.interruptible(with_grace=False):
            self.state = start.state()
            if self.updates < self._total:
                progress.say("Compiling...")
                if run.evaluator:  # while another thread compiles the updates
                    run.evaluator.compile(self.state)
                job.compile()
        # Here a node that has found its program in a cache waits for those that compile theirs.
        self._has_folder, self._has_callback, self.signal = cluster.largest(
            writer is not None, options.callback is not None, signals.number
        )
        # A segment uses up its state, which is the one to save if the segment is interrupted.
        self._keeps_copy = job.donates and self._has_folder
        self._copy: PyTree = None
        self._copy_seconds = 0.0
        self._saved, self._saved_at = self.updates, time.monotonic()

    def run(self) -> None:
        """Go on until the end, a callback's stop or a `signal`, and then save."""
        self._progress.begin(self.updates)
        try:
            self._catch_up_on_evaluation()
            if not self._scorer.renew(self.updates, self._evaluator, self._signals):
                (self.signal,) = cluster.largest(self._signals.number)
            self._advance()
        except (StorageFailure, Diverged):
            raise
        except BaseException as error:
            if jax.process_count() > 1:  # a save takes all nodes
                raise
            self._save()
            if self._writer:
                error.add_note(self._writer.last_saved())
            raise
        finally:
            self._progress.end()
        self._save()
        # A node that left during the save would take the first one with it.
        (self.signal,) = cluster.largest(self._signals.number)

    def _advance(self) -> None:
        length = 1
        self._film()
        while self.updates < self._total and not (self._is_stopped or self.signal):
            count = min(length, *(mark - self.updates % mark for mark in self._marks if mark))
            if self._keeps_copy:
                self._exported()
            start = time.monotonic()
            self._segment(count)
            now = time.monotonic()
            seconds = np.clip(50 * self._copy_seconds, *_SECONDS_PER_SEGMENT)
            fitting = int(count * seconds / max(now - start, 1e-6))
            length = max(1, min(fitting, 4 * length, self._job.most_at_once))
            is_late = int(now - self._saved_at > _SECONDS_PER_CHECKPOINT)
            length, self.signal, is_late, is_best = cluster.largest(
                length, self._signals.number, is_late, self._is_best_yet()
            )
            is_due = self.updates % self._save_every == 0 if self._save_every else is_late
            if (is_best or is_due) and not self._failed_updates:
                self._save()
            self._film()

    def _segment(self, count: int) -> None:
        """A callback may stop the run at any update, so with one they come one by one."""
        job, steps, patience = self._job, self._job.steps_per_update, min(_PATIENCE, self._total)
        state, failed = self.state, self._failed_updates
        rows, parts = list[Row](), list[MetricColumns]()
        past = Past(self.updates, self.history, self._goal)
        updates = job.advance(state, count, past, bool(self._has_callback))
        while len(rows) < count and failed < patience and not self._is_stopped:
            with self._signals.interruptible(with_grace=True):
                start, (state, metrics) = clock(), next(updates)
            done = self.updates + len(rows)
            new = self._timed(as_rows(metrics, (done + 1) * steps, steps), clock() - start)
            metrics = {**metrics, **self._evaluation(done + len(new), state, metrics, new[-1])}
            streaks = _streaks(_learned_nothing(job, metrics), failed)
            kept = next((i + 1 for i, n in enumerate(streaks) if n >= patience), len(new))
            rows, failed = rows + new[:kept], streaks[kept - 1]
            parts.append(take(metrics, slice(kept)))
            self._call_back(rows[-1])

        if self._writer:
            self._writer.log(rows)
        self.state, self.updates, self._copy = state, self.updates + len(rows), None
        self._failed_updates = failed
        for metrics in parts:
            self.history.add(metrics)
        self._progress.show(self.updates, self.history)
        self._alerts.check(self.history.columns(len(rows)))
        if failed >= patience:
            raise Diverged(
                f"The gradient steps were not finite, or every episode was dropped, in the last "
                f"{patience} updates, up to step {self.updates * steps:,}, so the run has stopped. "
                "Look for NaN or infinity in the rewards and observations, or lower the learning "
                "rate. "
                f"{self._writer.last_saved() if self._writer else ''}".strip()
            )

    def _timed(self, rows: list[Row], seconds: float) -> list[Row]:
        """`rows`, which took that long together. The runs of a sweep have equal shares of it."""
        labels = self._job.labels
        for row in rows:
            self._seconds += seconds / len(rows)
            share = round(self._seconds / len(labels or [0]), 7)
            row["seconds"] = [share] * len(labels) if labels else share
        return rows

    def _film(self) -> None:
        camera, step = self._camera, self.updates * self._job.steps_per_update
        if camera and not self.signal and camera.is_due(self.updates):
            policy = self._job.policy(self.state)
            if self._writer and not self._writer.has_video(step):
                with self._signals.interruptible(with_grace=False):
                    video = camera.film(policy)
                self._writer.add_video(step, video)

    def _evaluation(
        self, updates: int, state: PyTree, metrics: MetricColumns, last_row: Row
    ) -> MetricColumns:
        """The columns of any evaluation that is due after `updates`. `last_row` gets them too."""
        if self._evaluator is None or not self._evaluator.is_due(updates):
            return {}
        columns = self._evaluator.columns(state, metrics, self._signals)
        last_row |= {name: column[-1].tolist() for name, column in columns.items()}
        return columns

    def _catch_up_on_evaluation(self) -> None:
        """On a resume, make the evaluation that a signal has cut short."""
        last, steps = self.history.columns(1), self._job.steps_per_update
        is_due = self._evaluator is not None and self._evaluator.is_due(self.updates)
        if not (is_due and len(self.history) == self.updates > 0) or is_evaluated(last):
            return
        metrics = without_evaluation(last)
        (row,) = self._timed(as_rows(metrics, self.updates * steps, steps), 0)
        if not (columns := self._evaluation(self.updates, self.state, metrics, row)):
            (self.signal,) = cluster.largest(self._signals.number)
            return
        self.history.drop_last()
        self.history.add({**metrics, **columns})
        exported = self._exported()
        if self._writer:
            self._writer.amend(row, self._scorer.latest(exported))
        self._call_back(row)

    def _call_back(self, row: Row) -> None:
        if not self._has_callback:
            return
        answer = None
        if self._callback is not None and cluster.is_first():
            with self._signals.interruptible(with_grace=True):
                answer = self._callback(dict(row))
        stops = getattr(answer, "dtype", type(answer)) == np.dtype(bool) and bool(answer)
        self._is_stopped = bool(cluster.largest(stops)[0])

    def _is_best_yet(self) -> bool:
        """Whether the last update had an evaluation that beats all checkpoints, for any run."""
        is_new = self._has_folder and is_evaluated(self.history.columns(1))
        return bool(is_new) and self._scorer.is_best(self._exported())

    def _save(self) -> None:
        if not self._has_folder or self._saved == self.updates:
            return
        exported = self._exported()
        if self._writer:
            steps, score = self._job.steps_per_update, self._scorer.latest(exported)
            if self._evaluator is None:
                self._scorer.revise(self._saved * steps, self.updates, exported)
            self._writer.save(self.updates * steps, to_arrays(exported), score)
        self._saved, self._saved_at = self.updates, time.monotonic()

    def _exported(self) -> PyTree:
        """The state in this node's memory, and in arrays of its own."""
        if self._copy is None:
            start = time.monotonic()
            self._copy = jax.tree.map(lambda x: x.copy(), self._job.export(self.state))
            self._copy_seconds = time.monotonic() - start
        return self._copy


def _learned_nothing(job: Job, metrics: MetricColumns) -> np.ndarray:
    """For each update, whether all of it was skipped or dropped as not finite, in every run."""
    if job.dataset is not None:
        return metrics["skipped_updates"] >= job.steps_per_update
    flags = learned_nothing(metrics)
    return flags if job.labels is None else np.all(flags, axis=1)


def _streaks(flags: np.ndarray, before: int) -> list[int]:
    """How many flags in a row are set up to each, if `before` were set before the first."""
    return [before := (before + 1) * int(flag) for flag in flags]
