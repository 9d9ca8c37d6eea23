"""From a way to make a job to its result: the folder, the resume or the start, and the loop."""

import contextlib
import warnings
from typing import Any

import jax
import numpy as np
from flax import struct

from jppo.base.errors import InputError
from jppo.base.names import TRACKERS
from jppo.compile import footprint
from jppo.config.plain import to_json
from jppo.players.callbacks import own_errors
from jppo.policy.parts import Parts
from jppo.policy.policy import Policy
from jppo.runs import cluster
from jppo.runs.continuity import allowed_changes
from jppo.runs.jobs.base import Job
from jppo.runs.loop import Loop
from jppo.runs.options import RunOptions
from jppo.runs.overview import overview
from jppo.runs.preparing import MakeJob, PreparedRun, first_start, prepare
from jppo.runs.progress import Progress, say
from jppo.runs.resuming import resume
from jppo.runs.signals import StopSignals, leave
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.record import Record
from jppo.runs.summaries import summarize
from jppo.runs.tracking.tracker import Tracker
from jppo.runs.writer import RunWriter, StorageFailure, last_saved
from jppo.train.result import Result


class RunResult(Result):
    """A `Result` whose metrics cover the whole run, also what came before a resume.

    Attributes:
        config: With every field resolved.
        labels: In a sweep, each run's setting and seed. Arrays then have a leading axis of runs.
    """

    _policy: Policy
    config: Any = struct.field(pytree_node=False)
    labels: list[dict[str, Any]] | None = struct.field(pytree_node=False)
    _is_warm: bool = struct.field(pytree_node=False, default=False)  # it had `init_from`

    @property
    def policy(self) -> Policy:
        """The policy of the final state. On several nodes, each has all of it."""
        return self._policy


def launch(
    make_job: MakeJob,
    config: Any,
    seed: int | None,
    parts: Parts,
    options: RunOptions,
) -> RunResult:
    """Run the job to its end. A signal ends it sooner, and raises what it would have anyway."""
    folder = None if options.out is None else Folder(options.out)
    folder = folder if cluster.is_first() else None
    with StopSignals() as signals, contextlib.ExitStack() as stack, own_errors():
        try:
            with signals.interruptible(with_grace=False):
                run = prepare(stack, make_job, config, seed, parts, options)
            result, signal = _carry_out(stack, run, folder, signals)
            if result is not None:
                return result
        except BaseException as error:
            # A signal may have come as any error, such as that of a worker which it ended.
            signal = signals.number
            if not signal or isinstance(error, StorageFailure) or jax.process_count() > 1:
                if footprint.is_out_of_memory(error):
                    error.add_note(footprint.LESS_MEMORY)
                raise
        news = f"Interrupted. {last_saved(folder)}"
        if options.progress:
            say(news)
        elif folder is not None and not folder.checkpoints.steps():
            warnings.warn(news, stacklevel=5)
    stop = leave(signal)
    stop.add_note(news)
    raise stop


def _carry_out(
    stack: contextlib.ExitStack, run: PreparedRun, folder: Folder | None, signals: StopSignals
) -> tuple[RunResult | None, int]:
    """The result, or None and the signal that has ended the run."""
    job, options, writer, tracker = run.job, run.options, None, None
    cluster.on_first(lambda: claim(stack, folder, run.stored, options))
    start = run.start or resume(
        job, folder, lambda: first_start(job, options), allowed_changes(options.allow_changes)
    )
    if folder is not None:
        step = start.updates * job.steps_per_update
        writer = RunWriter(folder, run.record, step, options, run.watch.revised)
        if options.tracker in TRACKERS:
            tracker = stack.enter_context(Tracker(folder, options.tracker, options.tracked_as))
        stack.callback(writer.close)

    progress = Progress(job, visible=options.progress and cluster.is_first())
    progress.introduce(overview(job, run.goal), start.updates if options.resume else None)
    loop = Loop(run, writer, progress, signals, start)
    if not loop.signal:
        loop.run()
    if loop.signal:
        return None, loop.signal
    progress.say(progress.summary(start.history), *([writer.last_saved()] if writer else []))
    result = _result(job, loop, options)
    if writer and result.labels and (metric := run.goal.metric(result.metrics)):
        writer.summarize(summarize(result, metric=metric).to_csv())
    if tracker is not None:
        with signals.interruptible(with_grace=False):
            tracker.finish()
    return result, 0


def claim(
    stack: contextlib.ExitStack, folder: Folder | None, stored: Record | None, options: RunOptions
) -> None:
    """Take the lock, and under it make sure that the folder is as it was taken to be."""
    if folder is None:
        return
    stack.enter_context(folder.locked())
    if options.overwrite:
        folder.clear()
    elif stored is None:
        folder.refuse_if_used()
    elif to_json(vars(folder.record())) != to_json(vars(stored)):
        raise InputError(f"Another process has just changed the run in {folder.path}. Try again.")


def _result(job: Job, loop: Loop, options: RunOptions) -> RunResult:
    metrics = {name: column.T.copy() for name, column in loop.history.columns().items()}
    if (skipped := int(np.sum(metrics.get("skipped_updates", 0)))) and cluster.is_first():
        warnings.warn(
            f"{skipped:,} gradient steps were not finite and were skipped. Look for NaN or "
            "infinity in the rewards and observations, or lower the learning rate.",
            stacklevel=7,
        )
    state, labels = job.finish(loop.state)
    return RunResult(
        state=state,
        metrics=metrics,  # type: ignore[arg-type]
        _policy=job.policy(loop.state),
        config=job.config,
        labels=labels,
        _is_warm=options.init_from is not None,
    )
