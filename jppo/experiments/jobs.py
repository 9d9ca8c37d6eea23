"""What one job of an experiment does, wherever it runs: check a program, or train its runs."""

import contextlib
import dataclasses
import shutil
import traceback
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jppo.base.errors import InputError
from jppo.checks.hyperparams import check_hyperparams
from jppo.compile import devices, footprint
from jppo.config.config import Config
from jppo.config.fields import FIELDS
from jppo.config.hyperparams import as_dict
from jppo.config.plain import to_plain
from jppo.experiments.manifest import DONE, FAILURE, Batch
from jppo.experiments.specs import ENV, Spec
from jppo.experiments.splitting import split
from jppo.hosted.base import EnvironmentFailure
from jppo.policy.parts import Parts
from jppo.runs.jobs.compiled import CompiledJob
from jppo.runs.jobs.sweep import SweepJob, sweep_job
from jppo.runs.launch import RunResult, launch
from jppo.runs.loop import Diverged
from jppo.runs.options import RunOptions
from jppo.runs.preparing import prepare
from jppo.runs.starting import job_maker
from jppo.runs.storage import files
from jppo.runs.storage.folder import Folder, FolderInUse
from jppo.runs.storage.log import Row
from jppo.sweeps.plans import plan_runs

# What a job comes to, if it is no failure's cause. It is busy while another has its folder.
FINISHED, BUSY, STOPPED = "finished", "busy", "stopped"
# The batches of one program that a process has traced, by their shape. A search meets them again.
Traced = dict[Any, SweepJob]


class Checked(NamedTuple):
    """What a check has shown of a program.

    Attributes:
        held: The bytes of one run's state.
        working: The bytes that it needs beside those.
        can_batch: Whether several runs can be one sweep.
        chosen: The fields that jppo has resolved.
        unused: The hyperparameters that have no effect.
        failure: Why its simulator does not start, if it doesn't.
    """

    held: int = 0
    working: int = 0
    can_batch: bool = False
    chosen: Mapping[str, Any] = {}
    unused: tuple[str, ...] = ()
    env_name: str | None = None
    failure: str | None = None


@dataclass(kw_only=True)
class Work(Batch):
    """The runs that one job trains, in the experiment's folder `out`.

    Attributes:
        is_split: Whether several runs get their own folders at the end.
    """

    out: Path
    is_split: bool = True

    @property
    def is_batch(self) -> bool:
        return len(self.runs) > 1

    @property
    def path(self) -> Path:
        return self.out / self.folder

    def is_done(self) -> bool:
        folders = self.runs if self.is_split else [self.folder]
        return all(is_done(self.out / folder) for folder in folders)

    def note_failure(self, cause: str) -> None:
        with contextlib.suppress(OSError):  # which may be the cause
            files.write_bytes(self.path / FAILURE, cause.encode(errors="replace"))


def is_done(path: Path) -> bool:
    return (path / DONE).exists() and Folder(path).log.exists()


def check(spec: Spec, options: RunOptions, others: list[dict[str, float]]) -> Checked:
    """Raises what `run` would before it writes anything, also for the `others`' values."""
    options = _for(spec, options)
    if spec.is_host and options.env_workers is None and options.env_timeout is None:
        options = dataclasses.replace(options, env_workers=0)
    config = _on_one_device(spec)
    with contextlib.ExitStack() as stack:
        try:
            job = prepare(stack, job_maker(spec.env_params), config, 0, spec.parts, options).job
        except EnvironmentFailure as error:
            return Checked(failure=cause_of(error))
        labels = [values | {"seed": 0} for values in others]
        plan = plan_runs(config, labels, spec.parts.env, spec.parts.algorithm)
        check_hyperparams(job.trainer, plan.hyperparams, len(labels))
    names = FIELDS.keys() - {"num_devices", *spec.values}
    chosen = {x: getattr(job.config, x) for x in names if getattr(job.config, x) != vars(config)[x]}
    unused = tuple(name for name in as_dict(plan.hyperparams) if name in job.trainer.unused)
    found = Checked(chosen=to_plain(chosen), unused=unused, env_name=job.model.env.name)
    if not isinstance(job, CompiledJob):  # Python holds the steps, and the rollout copies them
        obs = footprint.total_bytes(jax.tree.leaves(job.like.collector.obs))
        held = footprint.total_bytes(jax.tree.leaves(job.like))
        return found._replace(held=held, working=3 * config.num_steps * obs)
    is_alone = options.eval_env is not None or options.video_every or job.program.calls_python
    can_batch = spec.has_scalar_params and config.num_devices == 1 and not is_alone
    return found._replace(
        held=job.program.sizes[0], working=job.program.sizes[1], can_batch=can_batch
    )


def train(spec: Spec, options: RunOptions, work: Work, traced: Traced) -> str:
    """What it has come to. A signal raises, once the runs are saved."""
    if work.is_done():
        return FINISHED
    try:
        (work.path / FAILURE).unlink(missing_ok=True)
        options = dataclasses.replace(
            _for(spec, options),
            out=work.path,
            resume=True,
            progress=False,
            callback=options.callback and _each_run(options.callback, work),
            tracked_as=(work.out.name, work.runs),
        )
        return _train(spec.with_values(work.values), options, work, traced)
    except FolderInUse:
        return BUSY
    except Exception as error:
        work.note_failure(cause := cause_of(error))
        return cause


def cause_of(error: BaseException) -> str:
    """Its first line says it briefly."""
    if isinstance(error, InputError | EnvironmentFailure | Diverged):
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    return "".join([f"{type(error).__name__}: {error}\n\n", *traceback.format_exception(error)])


def _train(spec: Spec, options: RunOptions, work: Work, traced: Traced) -> str:
    with contextlib.suppress(Diverged):  # to go on would only give the same again
        if work.is_batch:
            result = _train_batch(spec, options, work, traced)
        else:
            seed, config = work.labels[0]["seed"], _on_one_device(spec)
            result = launch(job_maker(spec.env_params), config, seed, spec.parts, options)
        if result.metrics["learning_rate"].shape[-1] < spec.config.num_updates:
            return STOPPED
    if not (work.is_batch and work.is_split):
        files.write_bytes(work.path / DONE, b"")
        return FINISHED
    with Folder(work.path).locked():
        split(Folder(work.path), [work.out / run for run in work.runs], spec)
        ended = work.path.rename(work.path.with_name(f".ended-{uuid.uuid4().hex}"))
    shutil.rmtree(ended, ignore_errors=True)
    return FINISHED


def _train_batch(spec: Spec, options: RunOptions, work: Work, traced: Traced) -> RunResult:
    of_env = {name: x for name, x in work.values.items() if name.startswith(ENV)}
    labels = [of_env | label for label in work.labels]
    plan = plan_runs(spec.config, labels, spec.parts.env, spec.parts.algorithm)
    shape = len(labels), *labels[0]

    def make_job(config: Config, seed: int, parts: Parts, *_: Any) -> SweepJob:
        if shape not in traced or of_env:  # whose values may decide a dtype
            traced[shape] = sweep_job(config, parts, plan, None)
        return traced[shape].for_plan(config, plan)

    count = min(len(labels), 1 if devices.is_named() else len(devices.of_platform()))
    return launch(make_job, spec.config.replace(num_devices=count), 0, spec.parts, options)


def _for(spec: Spec, options: RunOptions) -> RunOptions:
    """The options for workers concern only the Python environments of an experiment."""
    unused = {} if spec.is_host else dict.fromkeys(("env_workers", "env_timeout"))
    return dataclasses.replace(options, overwrite=False, **unused)  # type: ignore[arg-type]


def _on_one_device(spec: Spec) -> Config:
    """As in a sweep, so that a run does not depend on the job that it falls to."""
    return spec.config.replace(num_devices=spec.config.num_devices or 1)


def _each_run(callback: Any, work: Work) -> Any:
    def call(row: Row) -> bool:
        answers = []
        for i, run in enumerate(work.runs):
            own = {name: x[i] if isinstance(x, list) else x for name, x in row.items()}
            answers.append(callback({"run": str(work.out / run), **own}))
        return any(getattr(x, "dtype", type(x)) == bool and x for x in answers)  # noqa: E721

    return call
