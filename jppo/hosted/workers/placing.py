"""`Placement`: whether a run's environments are in this process or in workers."""

import contextlib
import dataclasses
import os
import time

import psutil

from jppo.base.errors import InputError
from jppo.compile import devices, footprint
from jppo.config.limits import MOST_WORKERS
from jppo.config.parsers import parse_argument, whole
from jppo.hosted.base import EnvironmentFailure, HostEnvs
from jppo.hosted.make import Recipe
from jppo.hosted.workers.choosing import Trial, Work, best_count, try_out
from jppo.hosted.workers.forking import Forker
from jppo.hosted.workers.parcels import CannotSend, shared_state
from jppo.hosted.workers.pool import WorkerEnvs
from jppo.hosted.workers.worker import outline_of

# Looking for changes to what the workers have copies of takes at most this part of the time.
_WATCHING = 0.03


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
        self._first_state: int | None = None
        trial, self._next_look, self.reason = Trial(), 0.0, ""
        if workers is None:
            trial = try_out(recipe, work) if hasattr(os, "fork") else trial
            best = best_count(trial.timing, work, devices.usable_cores()) if trial.timing else 0
            workers, self.reason = max(best, timeout is not None), trial.reason
        try:
            self._envs = self._started(workers, trial) or self._here(trial.made)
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

    def open_more(self, count: int, *, may_move: bool) -> HostEnvs:
        """Further environments, as for evaluations. They stay here if the others `may_move`."""
        assert self._recipe.seed is not None
        recipe = dataclasses.replace(self._recipe, seed=self._recipe.seed + 2**32)
        if not self.workers or (may_move and self._is_chosen):
            return recipe.open(range(count))
        envs = self._in_workers(recipe, count, self.workers)
        try:
            envs.inspect(recipe.read_masks)
        except CannotSend:  # for want of memory
            envs.close()
            return recipe.open(range(count))
        return envs

    def is_outdated(self) -> bool:
        """Whether what the workers have copies of has changed here, since the first call."""
        if not self.workers or (start := time.monotonic()) < self._next_look:
            return False
        state = shared_state(self._recipe)
        if self._first_state is None:
            self._first_state = state
            return False
        self._next_look = start + (time.monotonic() - start) / _WATCHING
        if state != self._first_state:
            self._give_up(CannotSend("the callback changes data that it reads"))
        return state != self._first_state

    def move_here(self) -> HostEnvs:
        """New environments in this process, in place of those in workers."""
        self.close()
        self._envs = self._here()
        self._envs.spec, self.like = self.like.spec, self._envs
        return self._envs

    def close(self) -> None:
        self._stack.close()

    def _started(self, workers: int, trial: Trial) -> HostEnvs | None:
        if not workers:
            return None
        if not hasattr(os, "fork"):
            raise InputError("Workers need Linux or macOS. Set env_workers=0.")
        parse_argument("env_workers", whole(1, MOST_WORKERS), min(workers, self._count))
        self._forker = self._stack.enter_context(contextlib.closing(Forker()))
        try:
            envs = self._in_workers(self._recipe, self._count, workers)
            if trial.tried is None:
                envs.inspect(self._recipe.read_masks)
            else:
                self._outline = outline_of(trial.tried)
        except CannotSend as error:
            self._give_up(error)
            self.close()
            return None
        return envs

    def _in_workers(self, recipe: Recipe, count: int, workers: int) -> WorkerEnvs:
        memory = _spare_memory() if self._is_chosen else None
        envs = WorkerEnvs(self._forker, recipe, count, min(workers, count), self._timeout, memory)
        return self._stack.enter_context(contextlib.closing(envs))

    def _here(self, made: tuple[object, ...] = ()) -> HostEnvs:
        envs = self._recipe.open(range(self._count), made)
        return self._stack.enter_context(contextlib.closing(envs))

    def _give_up(self, error: Exception) -> None:
        """Note why there can be no workers, or raise if the user has asked for them."""
        if self._is_chosen:
            self.reason = f"a worker can't have it: {str(error).splitlines()[0]}"
        elif isinstance(error, CannotSend):
            raise InputError(
                f"The environment can't run in a worker, since {error}. Set env_workers=0."
            ) from error.__cause__
        else:
            raise error


def _spare_memory() -> int:
    """Half of what is free, within any limit of this process's container or job."""
    total = footprint.main_memory_bytes() or psutil.virtual_memory().total
    unheld = total - psutil.Process().memory_info().rss
    return max(0, min(psutil.virtual_memory().available, unheld) // 2)
