"""`WorkerEnvs`: host environments that are spread over workers."""

import contextlib
import itertools
import pickle
import time
import warnings
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.hosted.actors.base import Program
from jppo.hosted.base import EnvironmentFailure, HostEnvs, HostStep, put_rows
from jppo.hosted.make import Recipe
from jppo.hosted.tape import Tape, allocate, nameless_file
from jppo.hosted.workers.choosing import Timing, Work
from jppo.hosted.workers.forking import HURRIED, PATIENT, Forker
from jppo.hosted.workers.handles import Fault, Handle, Request
from jppo.hosted.workers.messages import log_levels
from jppo.hosted.workers.parcels import CannotSend, Parcel, check_settings
from jppo.hosted.workers.patience import Patience
from jppo.hosted.workers.worker import ROLLOUT, STEP, Opened
from jppo.math.trees import take

# A run stops when a worker fails this often without recovering in between. To recover, it has to
# take the first number of steps and finish an episode, or else take the second.
_MOST_FAILURES, _SOUND_STEPS, _MANY_STEPS = 5, 128, 16_384


class WorkerEnvs(HostEnvs):
    """A worker that dies or hangs is replaced, and the step that it was taking is `lost`.

    The workers start at once, and `inspect` waits for them. With a limit on their `memory`, the
    first shows what it takes before the others start.

    Attributes:
        workers: How many there are. `inspect` lowers it if they would not fit into `memory`.
        is_sharing: Whether a worker has changed data that its environments have in common.
    """

    def __init__(
        self,
        forker: Forker,
        recipe: Recipe,
        count: int,
        workers: int,
        timeout: float | None,
        memory: int | None = None,
    ) -> None:
        super().__init__(recipe.name or "", count, recipe.info_keys)
        self.workers, self._memory = workers, memory
        self._parcel = Parcel.of(recipe, recipe.make)
        self._forker, self._recipe, self._patience = forker, recipe, Patience(timeout)
        self._files, self._tapes = (nameless_file(), nameless_file()), dict[int, Tape]()
        self._preparations, self._opened = list[Request](), list[Opened]()
        self._progress, self._seed, self._failures = np.zeros((count, 1), int), 0, 0
        self.is_sharing, self._reported = False, set[str]()
        self._timing: Timing | None = None
        self._handles = [*map(self._start, self._shares()[: None if memory is None else 1])]

    def inspect(self, read_masks: bool) -> None:
        self._wait()
        first = self._opened[0]
        self.spec = pickle.loads(first.spec)
        self.name, self.outline, self.has_games = self.spec.name, first.outline, first.has_games
        check_settings(first.settings)
        if self._memory is not None and self.workers * first.memory > self._memory:
            if not (fitting := self._memory // first.memory):
                raise CannotSend(f"it takes {first.memory / 1e9:.2g} GB there")
            self.workers = fitting
            self._handles.pop().end()
        self._handles += map(self._start, self._shares()[len(self._handles) :])
        self._wait()

    def time_steps(self, work: Work) -> Timing:
        """Those of its one environment."""
        self._ask_all("time", work)
        assert self._timing is not None
        return self._timing

    def reset(self, seed: int) -> PyTree:
        if STEP not in self._tapes:
            self._prepare_steps()
        self._seed, tape = seed, self._tapes[STEP]
        self._ask_all("reset", STEP, 1, seed)
        self._note_absent(tape)
        return jax.tree.map(np.copy, take(tape.obs, 1))

    def step(self, action: PyTree, allows_inf: bool) -> HostStep:
        tape = self._tapes[STEP]
        tape.begin(0, take(tape.obs, 1), self.absent)
        tape.clear()
        put_rows(tape.moves, 0, action)
        self._take(STEP, allows_inf)
        return tape.read(0)

    def prepare_rollouts(self, program: Program, layout: Tape, given: PyTree) -> Tape:
        """The tape that `take_rollout` fills, with that packed `program` as its actor."""
        self._tapes[ROLLOUT], self._given = allocate((layout, given), self._files[ROLLOUT].fileno())
        self._prepare("prepare_rollouts", program, (layout, given))
        return self._tapes[ROLLOUT]

    def take_rollout(self, weights: list[Any], carried: list[Any], *, allows_inf: bool) -> None:
        """The tape has the first observations and the random numbers."""
        jax.tree.map(np.copyto, self._given, [[*map(np.asarray, x)] for x in (weights, carried)])
        self._take(ROLLOUT, allows_inf)

    def close(self) -> None:
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.release()
        for file in self._files:
            file.close()
        if handles:
            seconds = HURRIED if any(handle.requests for handle in handles) else PATIENT
            with contextlib.suppress(EnvironmentFailure):
                self._forker.end([handle.number for handle in handles], seconds)

    def _picture(self) -> None:
        return None

    def _shares(self) -> list[range]:
        ends = [-(-self.num_envs * i // self.workers) for i in range(self.workers + 1)]
        return [range(*pair) for pair in itertools.pairwise(ends)]

    def _start(self, indices: range) -> Handle:
        handle = Handle(self._forker, indices, [file.fileno() for file in self._files])
        handle.ask(self._opening(handle))
        return handle

    def _opening(self, handle: Handle) -> Request:
        weighs = self._memory is not None
        return "open", (self._parcel, handle.indices, self.num_envs, log_levels(), weighs)

    def _prepare_steps(self) -> None:
        """This waits for the first reset, by which `spec` is as the policy sees it."""
        columns = self.num_envs * int(np.prod(self.spec.actors))
        actions = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((columns, *x.shape), spaces.dtype(x)),
            self.spec.action_space,
        )
        layout = (
            jax.ShapeDtypeStruct((self.num_envs, 16), np.dtype(np.int32)),  # a cache line for each
            Tape.layout(self, self.num_envs, 1, actions, None),
        )
        self._progress, self._tapes[STEP] = allocate(layout, self._files[STEP].fileno())
        self._prepare("prepare_steps", cloudpickle.dumps(self.spec), layout)

    def _prepare(self, method: str, *arguments: Any) -> None:
        """A request that each later worker gets too."""
        self._ask_all(method, *arguments)
        self._preparations.append((method, arguments))

    def _take(self, which: int, allows_inf: bool) -> None:
        tape, self._progress[:] = self._tapes[which], 0
        for handle in self._handles:
            handle.progress = 0
        self._ask_all("take", which, allows_inf)
        self._note_absent(tape)

    def _note_absent(self, tape: Tape) -> None:
        self.absent = None if tape.absent is None else tape.absent[-1].copy()

    def _ask_all(self, method: str, *arguments: Any) -> None:
        for handle in self._handles:
            handle.ask((method, arguments))
        self._wait()

    def _wait(self) -> None:
        """Until every request has its answer."""
        tick, before = self._patience.tick, time.monotonic()
        while busy := [handle for handle in self._handles if handle.requests]:
            ready, now = wait([handle.line for handle in busy], tick), time.monotonic()
            # Time for which this process was suspended too is not held against a worker.
            waited, before = min(now - before, 2 * tick), now
            for handle in busy:
                try:
                    if handle.line in ready:
                        self._receive(handle)
                    else:
                        self._watch(handle, waited, is_quiet=not ready)
                except Fault as fault:
                    self._replace(handle, fault)

    def _receive(self, handle: Handle) -> None:
        method, arguments = handle.requests[0]
        try:
            answer = handle.receive()
        except CannotSend:
            if arguments[0].is_whole:
                raise
            self._parcel = Parcel.of(self._recipe, self._recipe.make, is_whole=True)
            handle.end()
            handle.start()
            return handle.ask(self._opening(handle), *[*handle.requests][1:])
        self._patience.note(method, handle.stalled)
        if method == "open":
            self._opened.append(answer)
            if answer.outline != self._opened[0].outline:
                raise InputError(
                    f"Every environment must have the same spaces, and a mask from its reset on or "
                    f"never, but one has {self._opened[0].outline} and another {answer.outline}."
                )
        elif method == "take":
            self.entries.whole &= answer[0]
            self.has_paid_absent |= answer[1]
            self.is_sharing |= answer[2]
            if handle.failures:
                self._note_recovery(handle, self._tapes[arguments[0]])
        elif method == "time":
            self._timing = answer
        handle.requests.popleft()
        return handle.send_next()

    def _note_recovery(self, handle: Handle, tape: Tape) -> None:
        own, first = tape.of_envs(handle.indices, self.num_envs), max(-handle.sound_steps, 0)
        handle.has_finished |= bool(own.game_over[first:].any())
        handle.sound_steps += len(tape.valid)
        if handle.sound_steps >= (_SOUND_STEPS if handle.has_finished else _MANY_STEPS):
            handle.failures = 0

    def _watch(self, handle: Handle, waited: float, *, is_quiet: bool) -> None:
        method, progress = handle.requests[0][0], int(self._progress[handle.indices[0], 0])
        if progress != handle.progress:
            self._patience.note(method, handle.stalled)
            handle.progress, handle.stalled = progress, 0.0
            return
        handle.stalled += waited
        if handle.stalled > (limit := self._patience.limit(method, len(handle.indices))):
            self._patience.note_kill(method)
            raise handle.hung(limit)
        # A simulator's own child may hold the line open.
        if is_quiet and not self._forker.is_alive(handle.number):
            raise handle.died()

    def _replace(self, handle: Handle, fault: Fault) -> None:
        """Start another worker, which goes on with new episodes from the step after."""
        handle.failures, self._failures = handle.failures + 1, self._failures + 1
        handle.sound_steps, handle.has_finished = 0, False
        who = f"A worker of {self.name or 'the environment'}"
        if handle.failures >= _MOST_FAILURES:
            raise EnvironmentFailure(
                f"{who} has failed {handle.failures} times in a row. The last one {fault}"
            )
        if (kind := str(fault).splitlines()[0][:40]) not in self._reported:
            self._reported.add(kind)
            warnings.warn(
                f"{who} {fault}\nIts environments are restarted, and their cut episodes are left "
                "out. The metric env_restarts counts those environments.",
                stacklevel=2,
            )
        first, preparations = handle.indices[0], self._preparations
        # Another seed, since the same one might lead to the same failure.
        seed = int(np.random.SeedSequence([self._seed, self._failures]).generate_state(1)[0] >> 2)
        done = {"open", *(method for method, _ in preparations)}
        left = [request for request in handle.requests if request[0] not in done]
        left = [(x, (*given[:2], seed) if x == "reset" else given) for x, given in left]
        if left and left[0][0] == "take":
            tape = self._tapes[which := left[0][1][0]]
            t = min(self._progress[first, 0], len(tape.valid) - 1)
            tape.of_envs(handle.indices, self.num_envs).write_lost(t)
            self._progress[first], handle.sound_steps = t + 1, -(t + 1)
            left.insert(0, ("reset", (which, t + 1, seed)))
        handle.start()
        handle.ask(self._opening(handle), *preparations, *left)
