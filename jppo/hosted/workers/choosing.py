"""How many workers are worth their cost, by a trial of one environment in this process."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jppo.base.errors import InputError
from jppo.hosted.base import EnvironmentFailure, HostEnvs, some_legal
from jppo.hosted.make import Recipe
from jppo.hosted.workers.sharing import SharedData

# A trial ends after this many steps or seconds, or after the first few if the run is too short.
_MOST_STEPS, _MOST_SECONDS, _FEW_STEPS = 256, 0.1, 8
# The seconds that jppo spends on a step of any number of environments, and on asking a worker.
_PER_STEP, _PER_REQUEST = 25e-6, 100e-6
# What starting workers adds to a run. Most of it goes on while the update compiles.
_TO_START = 0.75
# A run that steps for this long gets a worker that outlives a crash, even if it gains no time.
_LONG = 60.0
# A step that leaves the processor idle for more than this part of its time is one that waits.
# Such steps get this many times the workers that would fill the cores, since waits come unevenly.
_IDLE, _SPARE = 0.3, 3
_MOST_CHOSEN = 256
SHARING = "they change data that they share"


@dataclass(frozen=True)
class Work:
    """A run's `steps` in `envs` environments. Each worker is asked once for `per_request` steps."""

    steps: int
    envs: int
    per_request: int


class Timing(NamedTuple):
    """One step's `seconds`, and those for which it kept a processor `busy`."""

    seconds: float
    busy: float


class Trial(NamedTuple):
    """What it has shown. Without a `timing`, the environments must stay in this process.

    Attributes:
        made: The first of the run's environments, where no others can take their place.
        tried: The one that was stepped, which is closed.
    """

    made: tuple[Any, ...] = ()
    tried: HostEnvs | None = None
    timing: Timing | None = None
    reason: str = ""


def try_out(recipe: Recipe, work: Work) -> Trial:
    """Environments that share a counter, a list or a generator would each have their own copy.

    What only the first one or the first step changes is taken to be a cache.
    """
    if work.envs == 1:  # which may be a robot, or an object that can't be made again
        return Trial()
    made, shared = list[Any](), SharedData(recipe)
    states = [shared.checksum()]
    while len(made) < 2:
        made.append(recipe.make_one(len(made)))
        states.append(shared.checksum())
        if states[-1] == states[-2]:
            break
    else:
        return Trial(tuple(made), reason=SHARING)
    if made[1:]:
        made.pop().close()
    try:
        with contextlib.closing(recipe.open(range(1), made)) as envs:
            timing = time_steps(envs, work, shared.checksum)
    except (InputError, EnvironmentFailure):  # the run itself will meet that, and report it
        return Trial(reason="a trial of one has failed")
    return Trial(tried=envs, timing=timing, reason="workers would not pay" if timing else SHARING)


def time_steps(envs: HostEnvs, work: Work, checksum: Callable[[], int] = int) -> Timing | None:
    """Those of one environment, or None if they change the `checksum`."""
    obs, times = envs.reset(0), list[Timing]()
    rng = np.random.default_rng(0)
    obs, before = envs.step(some_legal(envs.spec, obs, rng), allows_inf=True).obs, checksum()
    while len(times) < 2 or (len(times) < _MOST_STEPS and sum(x for x, _ in times) < _MOST_SECONDS):
        action, start = some_legal(envs.spec, obs, rng), _clocks()
        obs = envs.step(action, allows_inf=True).obs
        seconds, busy, waits, displaced = np.subtract(_clocks(), start)
        times.append(Timing(min(seconds, busy) if displaced and not waits else seconds, busy))
        if len(times) == 1 and checksum() != before:  # so a counter gets the same steps each time
            return None
        if len(times) == _FEW_STEPS and _typical(times).seconds * work.steps < _TO_START / 2:
            break
    envs.reset(1)
    return _typical(times) if checksum() == before else None


def _clocks() -> tuple[float, ...]:
    """The two times, how often this process has waited, and how often others displaced it."""
    import resource  # which Windows lacks

    used = resource.getrusage(resource.RUSAGE_SELF)
    return time.perf_counter(), time.process_time(), used.ru_nvcsw, used.ru_nivcsw


def _typical(times: list[Timing]) -> Timing:
    """The mean of the later steps, without the busiest, which may have collected garbage."""
    kept = sorted(times[len(times) // 4 :], key=lambda x: x.busy)[:-1]
    return Timing(*(max(sum(x) / len(x) - _PER_STEP, 1e-6) for x in zip(*kept, strict=True)))


def best_count(timing: Timing, work: Work, cores: int) -> int:
    """As many workers as keep the `cores` busy, or none if they would cost more than they give."""
    seconds, busy = timing
    at_once = cores * seconds / busy
    wanted = math.ceil(_SPARE * at_once) if busy < (1 - _IDLE) * seconds else cores
    each = math.ceil(work.envs / min(wanted, _MOST_CHOSEN))
    count, alone = math.ceil(work.envs / each), work.steps * seconds
    requests = work.steps / work.envs / work.per_request * count * _PER_REQUEST
    gain = alone * (1 - 1 / min(work.envs / each, at_once)) - requests - _TO_START
    return count if gain > 0 or (alone > _LONG and gain > -0.05 * alone) else 0
