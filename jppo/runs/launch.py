"""From a way to make a job to its result: the folder, the resume or the start, and the loop."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct

from jppo.agent.parts import Parts
from jppo.agent.policy import Policy
from jppo.config.parsers import parse_argument, whole
from jppo.config.plain import PathLike, from_json, to_json
from jppo.runs import hosts, loading, records
from jppo.runs.history import MetricHistory
from jppo.runs.jobs.base import Job
from jppo.runs.loop import Loop, Start
from jppo.runs.options import RunOptions
from jppo.runs.progress import Progress
from jppo.runs.storage.arrays import from_arrays
from jppo.runs.storage.folder import Folder, Record
from jppo.runs.storage.log import rows_until, tensorboard_module
from jppo.runs.writer import RunWriter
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

    @property
    def policy(self) -> Policy:
        """The policy of the final state. On several hosts, each has all of it."""
        return self._policy


def stored_record(out: PathLike | None) -> Record | None:
    """The record in the first host's `out`, on every host."""

    def read() -> str | None:
        record = None if out is None else Folder(out).find_record()
        return None if record is None else to_json(vars(record))

    text = hosts.on_first(read)
    return Record(**from_json(text)) if text else None


def launch(
    make_job: Callable[[Any, int], Job],
    config: Any,
    seed: int | None,
    parts: Parts,
    options: RunOptions,
) -> RunResult:
    """Nothing is written until the job is made, which checks all that can be checked."""
    folder = Folder(options.out) if options.out is not None and hosts.is_first() else None
    stored = stored_record(options.out) if options.resume else None
    options = options.completed(stored.options if stored else {})
    if stored is not None:
        config, seed = records.inherit(config, stored), stored.seed if seed is None else seed
    seed = parse_argument("seed", whole(0, 2**32 - 1), 0 if seed is None else seed)
    if options.tensorboard:
        tensorboard_module()

    with contextlib.ExitStack() as stack:
        job = stack.enter_context(contextlib.closing(make_job(config, seed)))
        record = records.record_of(job, None if job.labels else seed, parts, options)
        if stored is not None:
            record = records.continued(stored, record, job.config, options.out)
        if job.population and job.population.metric.startswith("eval_") and not options.eval_every:
            raise ValueError(
                f"A population that is ranked by {job.population.metric} needs eval_every."
            )
        if options.eval_every:
            job.open_evaluation(options.eval_env, options.eval_episodes or 1)

        start = _first_start(job, options) if stored is None else None
        hosts.on_first(lambda: _claim(stack, folder, stored, options))
        start = start or _resume(job, folder, options)
        writer = None
        if folder is not None:
            folder.write_record(record)
            writer = RunWriter(folder, start.updates * job.steps_per_update, options)
            stack.callback(writer.close)

        progress = Progress(job, visible=options.progress and hosts.is_first())
        progress.introduce(start.updates if options.resume else None)
        loop = Loop(job, options, writer, progress, start)
        loop.run()
        progress.say(progress.summary(start.history), *([writer.last_saved()] if writer else []))
        return _result(job, loop)


def _claim(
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
        raise ValueError(f"Another process has just changed the run in {folder.path}. Try again.")


def _first_start(job: Job, options: RunOptions) -> Start:
    if (source := options.init_from) is None:
        return Start(job.start)
    if job.kind != "ppo":
        raise ValueError("init_from works only for PPO runs, and not for offline ones.")
    weights = hosts.on_first(lambda: loading.read_weights(source, job.model.config))
    runs = len(job.labels) if job.labels else None
    exported = loading.with_weights(job.export(job.start()), weights, job.model, runs, source)
    return Start(lambda: job.adopt(exported, 0))


def _resume(job: Job, folder: Folder | None, options: RunOptions) -> Start:
    def rewind() -> list[Any] | None:
        assert folder is not None
        checkpoint = folder.checkpoints.load()
        step = checkpoint.step if checkpoint else 0
        if step > (total := job.config.num_updates * job.steps_per_update):
            raise ValueError(
                f"The run in {folder.path} is at step {step:,}, past {total:,}. "
                "Ask for at least that many steps."
            )
        folder.checkpoints.set_aside_after(step)
        columns = MetricHistory.of_rows(rows_until(folder.log, step)).columns()
        return None if checkpoint is None else [step, checkpoint.arrays, columns]

    if (found := hosts.on_first(rewind)) is None:
        return _first_start(job, options)
    step, arrays, columns = found
    updates = step // job.steps_per_update
    if (lines := len(next(iter(columns.values()), ()))) != updates:
        warnings.warn(
            f"The log in {options.out} has {lines:,} lines for the {updates:,} updates so far. "
            "Training continues, but the log will have a gap.",
            stacklevel=4,
        )
    try:
        exported = from_arrays(arrays, job.like)
    except ValueError as error:
        raise ValueError(
            f"The checkpoint in {options.out} does not fit this run: {error}."
        ) from None
    history = MetricHistory(jax.tree.map(np.array, columns))
    return Start(lambda: job.adopt(exported, updates), updates, history)


def _result(job: Job, loop: Loop) -> RunResult:
    metrics = {name: column.T.copy() for name, column in loop.history.columns().items()}
    if (skipped := int(np.sum(metrics.get("skipped_updates", 0)))) and hosts.is_first():
        warnings.warn(
            f"{skipped:,} gradient steps were not finite and were skipped. Look for NaN or "
            "infinity in the rewards and observations, or lower the learning rate.",
            stacklevel=4,
        )
    return RunResult(
        state=job.result(loop.state),
        metrics=metrics,  # type: ignore[arg-type]
        _policy=job.policy(loop.state),
        config=job.config,
        labels=job.final_labels(loop.state),
    )
