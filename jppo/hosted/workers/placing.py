"""`Placement`: whether a run's environments are in this process or in workers."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import Any, cast

import psutil

from jppo.base.errors import InputError
from jppo.compile import devices, footprint
from jppo.config.limits import MOST_WORKERS
from jppo.config.parsers import parse_argument, whole
from jppo.hosted.base import EnvironmentFailure, HostEnvs
from jppo.hosted.make import Recipe
from jppo.hosted.workers.choosing import SHARING, Trial, Work, best_count, try_out
from jppo.hosted.workers.forking import Forker
from jppo.hosted.workers.parcels import CannotSend
from jppo.hosted.workers.pool import WorkerEnvs
from jppo.hosted.workers.sharing import SharedData
from jppo.hosted.workers.worker import outline_of


class Placement:
    """With `workers=None` it chooses, and stays in this process wherever workers would differ.

    A `timeout` asks for at least one worker.

    Attributes:
        like: Environments with the spaces of those that `settle` gives, before those are ready.
        reason: Why there are no workers, if it has chosen that.
    """

    def __init__(
        self, recipe: Recipe, work: Work, workers: int | None, timeout: float | None
    ) -> None:
        self._recipe, self._count, self._timeout = recipe, work.envs, timeout
        self._is_chosen, self._stack = workers is None and timeout is None, contextlib.ExitStack()
        self._stop_workers = self._stack.enter_context(contextlib.ExitStack())
        self._shared: SharedData | None = None
        trial, self._has_warned = Trial(), False
        if self._is_chosen and hasattr(os, "fork"):
            trial = try_out(recipe, work)
            workers = trial.timing and best_count(trial.timing, work, devices.usable_cores())
        self.reason = trial.reason
        try:
            self._envs = self._started(work, workers, trial) or self._here(trial.made)
        except BaseException:
            self.close()
            raise
        self.like = trial.tried if trial.tried and self.workers else self._envs

    @property
    def workers(self) -> int:
        return self._envs.workers if isinstance(self._envs, WorkerEnvs) else 0

    @property
    def is_starting(self) -> bool:
        return self.like is not self._envs

    def settle(self) -> HostEnvs:
        """The environments, once they are ready. They take the `spec` of `like`."""
        if self.is_starting and isinstance(envs := self._envs, WorkerEnvs):
            try:
                envs.inspect(self._recipe.read_masks)
                if envs.outline != self._outline:
                    raise CannotSend(f"its spaces would be {envs.outline} there")
            except (InputError, EnvironmentFailure) as error:
                self._give_up(error)
                return self.move_here()
            envs.spec, self.like = self.like.spec, envs
        return self._envs

    def open_more(self, count: int) -> HostEnvs:
        """Further environments, as for evaluations. They are wherever the others are."""
        assert self._recipe.seed is not None
        recipe = dataclasses.replace(self._recipe, seed=self._recipe.seed + 2**32)
        if self.workers:
            envs = self._in_workers(recipe, count, self.workers)
            with contextlib.suppress(CannotSend):  # for want of memory
                envs.inspect(recipe.read_masks)
                return cast(HostEnvs, _Following(self, envs, lambda: recipe.open(range(count))))
            envs.close()
        return recipe.open(range(count))

    def has_lost_touch(self) -> bool:
        """Whether what the workers have copies of has changed here, since the first call."""
        if not self.workers:
            return False
        if self._shared is None:
            self._shared = SharedData(self._recipe)
        elif self._shared.has_changed():
            self._give_up(CannotSend("the callback changes data that it reads"))
            return True
        return False

    def has_split_data(self) -> bool:
        """Whether workers that the user has not asked for have changed their copies of data."""
        if not (isinstance(self._envs, WorkerEnvs) and self._envs.is_sharing):
            return False
        self.reason = SHARING
        if not (self._is_chosen or self._has_warned or self.workers == 1):
            self._has_warned = True
            warnings.warn(
                "The environments change data that they share, such as a counter, a list or a "
                "generator. Each worker has its own copy, so a generator gives them all the same "
                "numbers. Draw from self.np_random, or set env_workers to 0 or 1.",
                stacklevel=2,
            )
        return self._is_chosen

    def move_here(self) -> HostEnvs:
        """New environments in this process, in place of those in workers."""
        self._stop_workers.close()
        self._envs = self._here()
        self._envs.spec, self.like = self.like.spec, self._envs
        return self._envs

    def close(self) -> None:
        self._stack.close()

    def _started(self, work: Work, workers: int | None, trial: Trial) -> HostEnvs | None:
        if not workers and self._timeout is None:
            return None
        if not hasattr(os, "fork"):
            raise InputError("Workers need Linux or macOS. Set env_workers=0.")
        parse_argument("env_workers", whole(1, MOST_WORKERS), min(workers or 1, self._count))
        self._forker = self._stop_workers.enter_context(contextlib.closing(Forker()))
        try:
            envs = self._in_workers(self._recipe, self._count, workers or self._timed_count(work))
            if trial.tried is None:
                envs.inspect(self._recipe.read_masks)
            else:
                self._outline = outline_of(trial.tried)
        except CannotSend as error:
            self._give_up(error)
            self._stop_workers.close()
            return None
        return envs

    def _timed_count(self, work: Work) -> int:
        """By a trial in a worker, where the time limit holds."""
        if work.envs == 1:
            return 1
        with contextlib.closing(self._in_workers(self._recipe, 1, 1)) as one:
            one.inspect(self._recipe.read_masks)
            return max(1, best_count(one.time_steps(work), work, devices.usable_cores()))

    def _in_workers(self, recipe: Recipe, count: int, workers: int) -> WorkerEnvs:
        memory = _memory_limit(workers) if self._is_chosen else None
        envs = WorkerEnvs(self._forker, recipe, count, min(workers, count), self._timeout, memory)
        return self._stop_workers.enter_context(contextlib.closing(envs))

    def _here(self, made: tuple[object, ...] = ()) -> HostEnvs:
        envs = self._recipe.open(range(self._count), made)
        return self._stack.enter_context(contextlib.closing(envs))

    def _give_up(self, error: Exception) -> None:
        """Note why there can be no workers, or raise if the user has asked for them."""
        if self._is_chosen:
            self.reason = f"a worker can't have it: {str(error).splitlines()[0]}"
        elif isinstance(error, CannotSend):
            raise InputError(
                f"The environment can't run in a worker, since {error}. To do without workers, set "
                "env_workers=0."
            ) from error.__cause__
        else:
            raise error


class _Following:
    """Environments in workers, until a reset finds that the `placement` has none any more."""

    def __init__(self, placement: Placement, envs: HostEnvs, here: Callable[[], HostEnvs]) -> None:
        self._placement, self._envs, self._here = placement, envs, here

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def reset(self, seed: int) -> Any:
        if isinstance(self._envs, WorkerEnvs) and not self._placement.workers:
            spec, self._envs = self._envs.spec, self._here()
            self._envs.spec = spec
        return self._envs.reset(seed)


def _memory_limit(workers: int) -> int | None:
    """Half of what is free in this container or job, or None if the `workers` are sure to fit.

    This process has made an environment too, so no worker needs more than it has ever held.
    """
    import resource  # which Windows lacks

    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    total = footprint.main_memory_bytes() or psutil.virtual_memory().total
    unheld = total - psutil.Process().memory_info().rss
    spare = max(0, min(psutil.virtual_memory().available, unheld) // 2)
    return None if workers * most <= spare else spare
