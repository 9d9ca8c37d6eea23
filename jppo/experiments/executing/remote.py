"""Other executors: the user's own, submitit's for Slurm, and one for Ray."""

import contextlib
import dataclasses
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.base.optional import require
from jppo.experiments.executing.processes import Context, Died, Process

HERE, LOCAL = "here", "local"
NAMES = (LOCAL, HERE, "slurm", "ray")
# submitit's own default is 5 minutes, after which it would requeue a job three times.
_SLURM_MINUTES, _MOST_REQUEUES = 60, 1000
# How long a job that was told to end waits to be requeued or killed.
_SECONDS_TO_BE_REQUEUED = 10


@dataclasses.dataclass
class Task:
    """What an executor is given. It does its job in a `Process`, and any pickler can send it.

    Attributes:
        cores: By default those that Slurm has given the job, or else one.
    """

    context: Context
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    devices: int = 1
    cores: int | None = None
    _process: Process | None = None

    def __call__(self) -> Any:
        cores = self.cores or int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
        with contextlib.ExitStack() as stack:
            self._process = process = Process(self.context, cores, self.devices, {})
            stack.callback(process.close)
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and callable(before := signal.getsignal(signal.SIGTERM)):
                signal.signal(signal.SIGTERM, functools.partial(_pass_on, process, before))
                stack.callback(signal.signal, signal.SIGTERM, before)
            try:
                return process.call(self.function, *self.arguments)
            except Died as death:
                if death.was_stopped and "SUBMITIT_EXECUTOR" in os.environ:
                    time.sleep(_SECONDS_TO_BE_REQUEUED)
                    raise SystemExit(1) from None  # a result would say that the job is over
                raise RuntimeError(str(death)) from None

    def checkpoint(self) -> Any:
        """submitit calls this at a preemption or the time limit, and requeues what it returns."""
        if self._process is not None:
            self._process.close()
        helpers = require("submitit.helpers", "Slurm", "slurm")
        return helpers.DelayedSubmission(dataclasses.replace(self, _process=None))


def _pass_on(process: Process, handler: Any, *given: Any) -> None:
    process.stop()
    handler(*given)


class RayExecutor(Executor):
    """Each job is a task with these options, in the cluster that `ray.init` has found."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._ray = require("ray", "The executor ray", "ray")
        self._options, self._tasks = {"num_cpus": 1, **options}, list[Any]()
        self._call = self._ray.remote(_call).options(**self._options)

    def submit(self, task: Any, /) -> Future[Any]:  # type: ignore[override]
        cores = max(1, math.floor(self._options["num_cpus"]))
        self._tasks.append(self._call.remote(dataclasses.replace(task, cores=cores)))
        return self._tasks[-1].future()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        for task in self._tasks:
            self._ray.cancel(task)


def _call(task: Task) -> Any:
    return task()


def read_executor(given: Any) -> tuple[str | None, Mapping[str, Any]]:
    """The name and the options of an executor, or no name if it is an object."""
    if callable(getattr(given, "submit", None)):
        return None, {}
    named = {LOCAL if given is None else given: {}} if isinstance(given, str | None) else given
    if not isinstance(named, Mapping) or len(named) != 1:
        raise InputError(
            f"executor must be an object with a method submit, one of {', '.join(NAMES)}, or a "
            f"name with its options, as in {{'slurm': {{'gpus_per_node': 1}}}}; got {given!r}."
        )
    ((name, options),) = named.items()
    if name not in NAMES:
        raise unknown("executor", name, NAMES)
    takes = {HERE: (), LOCAL: ("jobs",)}.get(name)
    if not isinstance(options := options or {}, Mapping):
        raise InputError(f"The options of the executor {name} must be a dict; got {options!r}.")
    if strangers := [key for key in options if takes is not None and key not in takes]:
        raise unknown(f"option of the executor {name}:", strangers[0], takes or ())
    return name, options


def make_remote(name: str, options: Mapping[str, Any], out: Path) -> Any:
    try:
        if name == "ray":
            return RayExecutor(options)
        executor = require("submitit", "The executor slurm", "slurm").AutoExecutor(
            out / "slurm", cluster="slurm", slurm_max_num_timeout=_MOST_REQUEUES
        )
        executor.update_parameters(**{"name": "jppo", "timeout_min": _SLURM_MINUTES, **options})
    except InputError:
        raise
    except (RuntimeError, NameError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"The executor {name} can't be used: {error}") from error
    return executor
