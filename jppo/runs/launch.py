"""From a way to make a job to its result: the folder, the resume or the start, and the loop."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct

from jppo.agent.parts import Parts
from jppo.agent.policy import Policy
from jppo.config.parsers import parse_argument, whole
from jppo.config.plain import PathLike, from_json, to_json
from jppo.core import footprint
from jppo.core.collectives import check_hosts_alike
from jppo.core.errors import InputError
from jppo.evaluation.conditions import Conditions
from jppo.runs import hosts, loading, records
from jppo.runs.jobs.base import Job
from jppo.runs.loop import Loop, Start
from jppo.runs.options import RunOptions
from jppo.runs.policies import as_opponent
from jppo.runs.progress import Progress, say
from jppo.runs.resuming import resume
from jppo.runs.signals import StopSignals, leave
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.record import Record
from jppo.runs.storage.tensorboard import tensorboard_module
from jppo.runs.writer import RunWriter, StorageFailure, last_saved
from jppo.sweeps.summary import summarize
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
    """Run the job to its end. A signal ends it sooner, and raises what it would have anyway."""
    folder = None if options.out is None else Folder(options.out)
    folder = folder if hosts.is_first() else None
    with StopSignals() as signals, contextlib.ExitStack() as stack:
        try:
            with signals.interruptible(with_grace=False):
                plan = _prepare(stack, make_job, config, seed, parts, options)
            result, signal = _carry_out(stack, plan, folder, signals)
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
            warnings.warn(news, stacklevel=3)
    stop = leave(signal)
    stop.add_note(news)
    raise stop


class _Plan(NamedTuple):
    """`start` is None for a resume. `stored` is the record that it goes on from."""

    job: Job
    options: RunOptions
    record: Record
    stored: Record | None
    start: Start | None


def _prepare(
    stack: contextlib.ExitStack,
    make_job: Callable[[Any, int], Job],
    config: Any,
    seed: int | None,
    parts: Parts,
    options: RunOptions,
) -> _Plan:
    """Make the job, which checks all that can be checked. Nothing is written yet."""
    check_hosts_alike()
    stored = stored_record(options.out) if options.resume else None
    options = options.continuing(stored.options if stored else {})
    source = None
    if stored is not None:
        config, seed = records.inherit(config, stored), stored.seed if seed is None else seed
    elif options.init_from is not None and (source := stored_record(options.init_from)):
        config = records.with_conventions_of(config, source)
    seed = parse_argument("seed", whole(0, 2**32 - 1), 0 if seed is None else seed)
    if options.tensorboard:
        tensorboard_module()

    job = stack.enter_context(contextlib.closing(make_job(config, seed)))
    game_length = job.config.actual_timesteps if job.model.env.in_turns else None
    options = options.completed(game_length, job.population.every if job.population else None)
    record = records.record_of(job, None if job.labels else seed, parts, options)
    if stored is not None:
        record = records.continued(stored, record, job.config, options.out)
    else:
        records.warn_of_other_params(record, source, parts.algorithm)
    if job.population and job.population.metric.startswith("eval_") and not options.eval_every:
        raise InputError(
            f"A population that is ranked by {job.population.metric} needs eval_every."
        )
    if options.eval_randomize and "randomize" not in parts.names():
        raise InputError("eval_randomize needs randomize=, or --randomize.")
    if options.eval_every:
        conditions = Conditions(
            randomize=parts.randomize if options.eval_randomize else None,
            opponent=as_opponent(options.eval_opponent, parts=vars(parts)),
        )
        job.open_evaluation(options.eval_env, options.eval_episodes or 1, conditions)
    start = _first_start(job, options) if stored is None else None
    return _Plan(job, options, record, stored, start)


def _carry_out(
    stack: contextlib.ExitStack, plan: _Plan, folder: Folder | None, signals: StopSignals
) -> tuple[RunResult | None, int]:
    """The result, or None and the signal that has ended the run."""
    job, options, writer = plan.job, plan.options, None
    hosts.on_first(lambda: _claim(stack, folder, plan.stored, options))
    start = plan.start or resume(job, folder, lambda: _first_start(job, options))
    if folder is not None:
        writer = RunWriter(folder, plan.record, start.updates * job.steps_per_update, options)
        stack.callback(writer.close)

    progress = Progress(job, visible=options.progress and hosts.is_first())
    progress.introduce(start.updates if options.resume else None)
    loop = Loop(job, options, writer, progress, signals, start)
    if not loop.signal:
        loop.run()
    if loop.signal:
        return None, loop.signal
    progress.say(progress.summary(start.history), *([writer.last_saved()] if writer else []))
    result = _result(job, loop)
    if writer and result.labels:
        writer.summarize(summarize(result, metric=options.eval_metric or "episode_return").to_csv())
    return result, 0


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
        raise InputError(f"Another process has just changed the run in {folder.path}. Try again.")


def _first_start(job: Job, options: RunOptions) -> Start:
    if (source := options.init_from) is None:
        return Start(job.start)
    if job.kind != "ppo":
        raise InputError("init_from works only for PPO runs, and not for offline ones.")
    weights = hosts.on_first(lambda: loading.read_weights(source, job.model.config))
    runs = len(job.labels) if job.labels else None
    exported = loading.with_weights(job.export(job.start()), weights, job.model, runs, source)
    return Start(lambda: job.adopt(exported, 0))


def _result(job: Job, loop: Loop) -> RunResult:
    metrics = {name: column.T.copy() for name, column in loop.history.columns().items()}
    if (skipped := int(np.sum(metrics.get("skipped_updates", 0)))) and hosts.is_first():
        warnings.warn(
            f"{skipped:,} gradient steps were not finite and were skipped. Look for NaN or "
            "infinity in the rewards and observations, or lower the learning rate.",
            stacklevel=5,
        )
    return RunResult(
        state=job.result(loop.state),
        metrics=metrics,  # type: ignore[arg-type]
        _policy=job.policy(loop.state),
        config=job.config,
        labels=job.final_labels(loop.state),
    )
