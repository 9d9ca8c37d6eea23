"""What runs in a worker: some of the environments, and the answers to a `WorkerEnvs`."""

import contextlib
import faulthandler
import pickle
import signal
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.hosted.actors.base import Program
from jppo.hosted.base import EnvironmentFailure, HostEnvs, failure_of
from jppo.hosted.tape import Tape, allocate, play
from jppo.hosted.workers.choosing import Timing, Work, time_steps
from jppo.hosted.workers.messages import Outbox
from jppo.hosted.workers.parcels import Parcel, modules_of, settings_of
from jppo.hosted.workers.sharing import SharedData
from jppo.math.trees import take

# The two tapes: that of one step whose actions are given, and that of a whole rollout.
STEP, ROLLOUT = 0, 1


class Opened(NamedTuple):
    """A worker's environments: their pickled `spec`, and what else it knows of them.

    Attributes:
        memory: If it was asked, the bytes that it held for itself when it had made one environment.
        settings: By module, what `parcels.check_settings` takes.
    """

    spec: bytes
    outline: str
    has_games: bool
    memory: int
    settings: dict[str, dict[str, str]]


class Failed(NamedTuple):
    error: Exception
    traceback: str


def outline_of(envs: HostEnvs) -> str:
    """All environments of a run must agree in this."""
    return repr(spaces.outline((envs.spec.observation_space, envs.spec.action_space)))


class _Share:
    """Each public method answers a request. `files` hold the two tapes."""

    def __init__(self, files: tuple[int, ...]) -> None:
        self._files, self._tapes, self.envs = files, dict[int, Tape](), list[HostEnvs]()
        self.outbox, self._has_stepped = Outbox(), False
        self._shared: SharedData | None = None

    def open(
        self, parcel: Parcel, indices: range, count: int, levels: dict[str, int], weighs: bool
    ) -> Opened:
        self.outbox.set_levels(levels)
        self._recipe = recipe = parcel.unpack()
        first = recipe.make_one(indices[0])
        memory = _own_memory() if weighs else 0
        self.envs.append(envs := recipe.open(indices, [first]))
        self._indices, self._count = indices, count
        settings = {module: settings_of([module]) for module in modules_of(first)}
        spec = cloudpickle.dumps(envs.spec)
        return Opened(spec, outline_of(envs), envs.has_games, memory, settings)

    def time(self, work: Work) -> Timing | None:
        return time_steps(self.envs[0], work)

    def prepare_steps(self, spec: bytes, layout: PyTree) -> None:
        self.envs[0].spec = pickle.loads(spec)
        progress, tape = allocate(layout, self._files[STEP])
        self._progress = progress[self._indices[0]]
        self._tapes[STEP] = tape.of_envs(self._indices, self._count)

    def prepare_rollouts(self, program: Program, layout: PyTree) -> None:
        tape, self._given = allocate(layout, self._files[ROLLOUT])
        self._actor = program.actor(tape, self._indices, self._count)
        self._tapes[ROLLOUT] = tape.of_envs(self._indices, self._count)

    def reset(self, which: int, t: int, seed: int) -> None:
        """Start new episodes, from which that tape's step `t` is taken."""
        (envs,), first = self.envs, seed + self._indices[0]
        np.random.seed([first, 1])  # every fork starts with the same global generator
        self._tapes[which].begin(t, envs.reset(first), envs.absent)

    def take(self, which: int, allows_inf: bool) -> tuple[set[str], bool, bool]:
        """Fill the rest of that tape. The last flag says that shared data has changed."""
        (envs,), tape = self.envs, self._tapes[which]
        if which == ROLLOUT:
            self._actor.begin(*self._given)
        choose = self._actor if which == ROLLOUT else lambda t: take(tape.moves, t)

        def watching(t: int) -> PyTree:  # from the second step on, since the first may fill a cache
            if self._has_stepped and self._shared is None:
                self._shared = SharedData(self._recipe)
            self._has_stepped = True
            return choose(t)

        play(envs, tape, choose if self._shared else watching, allows_inf, self._progress)
        has_changed = self._shared is not None and self._shared.has_changed()
        return envs.entries.whole, envs.has_paid_absent, has_changed


def serve(line: Connection, log: int, *files: int) -> None:
    """Answer until the end. A crash writes its traceback to `log`, and so does SIGUSR1."""
    share = _Share(files)

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    faulthandler.enable(log, all_threads=False)
    faulthandler.register(signal.SIGUSR1, log, all_threads=False)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, leave)
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                line.send((_answer(share, *line.recv()), share.outbox.messages))
                share.outbox.messages.clear()
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        for envs in share.envs:
            envs.close()


def _own_memory() -> int:
    import psutil  # which would slow every start

    return psutil.Process().memory_full_info().uss


def _answer(share: _Share, method: str, arguments: tuple[Any, ...]) -> Any:
    try:
        return getattr(share, method)(*arguments)
    except (InputError, EnvironmentFailure) as error:
        cause = error.__cause__ or error
        return Failed(type(error)(str(error)), "".join(traceback.format_exception(cause)))
    except Exception as error:
        return Failed(failure_of("The environment", error), traceback.format_exc())
