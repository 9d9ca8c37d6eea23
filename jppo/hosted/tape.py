"""`Tape`: the arrays that the steps of host environments are written into, by any process."""

import dataclasses
import functools
import mmap
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import jax
import numpy as np

from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.hosted.base import HostEnvs, HostStep, put_rows
from jppo.math.trees import take

# XLA reads an array where it is, without a copy, if it starts at a multiple of this many bytes.
_ALIGNMENT = 64
_FLAGS = ("terminated", "truncated", "valid", "faulty", "game_over", "lost")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, slots=True)
class Tape:
    """The fields of `HostStep` for T steps, as `[T, columns, ...]`.

    Attributes:
        obs: What each step was taken from, and in one more row what is acted on next.
        absent: Likewise, a team's `HostEnvs.absent`.
        final_obs: It is written only where an episode has ended.
        moves: What was decided at each step.
        drawn: The random numbers for that. Only the first of them has columns.
    """

    obs: PyTree
    absent: Any
    final_obs: PyTree
    reward: Any
    score: Any
    terminated: Any
    truncated: Any
    valid: Any
    faulty: Any
    game_over: Any
    lost: Any
    is_out: Any
    info: dict[str, Any]
    moves: PyTree
    drawn: PyTree

    @staticmethod
    def layout(envs: HostEnvs, count: int, steps: int, moves: PyTree, drawn: PyTree) -> "Tape":
        """Its shapes for `count` environments like `envs`. The last two are one step's."""
        spec = envs.spec
        columns, seats = count * int(np.prod(spec.actors)), (spec.players,) * spec.in_turns

        def like(shape: tuple[int, ...], dtype: Any, rows: int = steps) -> Any:
            return jax.ShapeDtypeStruct((rows, columns, *shape), np.dtype(dtype))

        def observations(rows: int) -> PyTree:
            space = spec.observation_space
            return jax.tree.map(lambda x: like(x.shape, spaces.dtype(x), rows), space)

        def each_step(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct((steps, *x.shape), x.dtype), tree)

        entries = {name: spec.raw_info.get(name, np.zeros(())) for name in envs.entries.names}
        return Tape(
            obs=observations(steps + 1),
            absent=like((), bool, steps + 1) if spec.team else None,
            final_obs=observations(steps),
            **dict.fromkeys(("reward", "score"), like(seats, float)),
            **dict.fromkeys(_FLAGS, like((), bool)),
            is_out=like(seats, bool) if seats else None,
            info={name: like(x.shape, x.dtype) for name, x in entries.items()},
            moves=each_step(moves),
            drawn=each_step(drawn),
        )

    def of_envs(self, indices: range, count: int) -> "Tape":
        """The columns of some of its `count` environments."""
        each = self.valid.shape[1] // count
        columns = slice(None), slice(indices.start * each, indices.stop * each)
        own = take(dataclasses.replace(self, drawn=None), columns)
        return dataclasses.replace(own, drawn=self.drawn and take(self.drawn[:1], columns))

    def clear(self) -> None:
        """Give the flags those values that most steps have, and that so need not be written."""
        for name in _FLAGS:
            getattr(self, name).fill(name == "valid")

    def begin(self, t: int, obs: PyTree, absent: np.ndarray | None) -> None:
        """What step `t` is taken from."""
        put_rows(self.obs, t, obs)
        if absent is not None:
            self.absent[t] = absent

    def write(self, t: int, step: HostStep, absent: np.ndarray | None) -> None:
        self.begin(t + 1, step.obs, absent)
        self.reward[t], self.score[t], self.game_over[t] = step.reward, step.score, step.game_over
        self.terminated[t], self.truncated[t] = step.terminated, step.truncated
        self.valid[t], self.faulty[t] = step.valid, step.faulty
        if step.lost is not None:
            self.lost[t] = step.lost
        if step.is_out is not None:
            self.is_out[t] = step.is_out
        if np.count_nonzero(step.terminated) or np.count_nonzero(step.truncated):
            put_rows(self.final_obs, t, step.final_obs)
        for name, x in step.info.items():
            self.info[name][t] = x

    def write_lost(self, t: int) -> None:
        """Step `t` never came back, so it cuts every episode short."""
        present = True if self.absent is None else ~self.absent[t]
        self.valid[t] = self.truncated[t] = self.faulty[t] = present
        self.lost[t] = self.game_over[t] = True
        unknown = self.reward, self.score, self.terminated, self.is_out, self.info, self.moves
        for x in jax.tree.leaves(unknown):
            x[t] = 0
        put_rows(self.final_obs, t, take(self.obs, t))

    def read(self, t: int) -> HostStep:
        """A copy of that step."""
        row: Any = functools.partial(jax.tree.map, lambda x, t=t: x[t].copy())
        obs = final_obs = jax.tree.map(lambda x: x[t + 1].copy(), self.obs)
        if (ended := self.terminated[t] | self.truncated[t]).any():
            final_obs = jax.tree.map(np.copy, obs)
            put_rows(final_obs, ended, take(self.final_obs, (t, ended)))
        fields = {name: getattr(self, name) for name in (*_FLAGS, "reward", "score", "is_out")}
        return HostStep(obs=obs, final_obs=final_obs, info=row(self.info), **row(fields))


def play(
    envs: HostEnvs,
    tape: Tape,
    choose: Callable[[int], PyTree],
    allows_inf: bool,
    progress: np.ndarray,
) -> None:
    """Take the steps from `progress[0]` to the tape's end, and count each there once it is written.

    `choose` gives the environments' actions for a step.
    """
    for t in range(progress[0], len(tape.valid)):
        envs.record(tape, t, choose(t), allows_inf)
        progress[0] = t + 1


def nameless_file() -> IO[bytes]:
    """It is gone once no process has it open, however they end. On Linux it is only memory."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("jppo"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def allocate(layout: PyTree, file: int | None = None) -> PyTree:
    """Arrays of zeros in these shapes. Processes that give the same `file` get the same memory."""
    leaves, tree = jax.tree.flatten(layout)
    sizes = [-(-x.size * x.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for x in leaves]
    if file is not None:
        os.ftruncate(file, sum(sizes))
    memory, starts = mmap.mmap(-1 if file is None else file, sum(sizes)), np.cumsum([0, *sizes])
    each = zip(leaves, starts, strict=False)
    return jax.tree.unflatten(tree, [np.ndarray(x.shape, x.dtype, memory, at) for x, at in each])
