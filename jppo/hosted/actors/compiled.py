"""Any policy's step as a program of XLA's, which a worker gets as machine code."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from jppo.base.types import PyTree
from jppo.hosted.actors.base import Actor, Program
from jppo.hosted.tape import Tape
from jppo.math.collectives import fetch
from jppo.math.trees import take


@dataclass(frozen=True)
class Compiled(Program):
    """`call` maps `(carried, weights, span, obs, last, drawn)` to `(moves, carried)`.

    It is given all the columns, and computes the blocks from `span[0]` to `span[1]`. `span[2]` says
    whether it is a rollout's first step, and otherwise `last` is what the step before led to.

    Attributes:
        call: If it is packed, what `serialize` made of it.
        device: Where it runs. None is the default one.
        block: How many environments it computes together.
        has_feedback: Whether it reads the last reward.
    """

    call: Any
    device: Any
    block: int
    has_feedback: bool

    def actor(self, tape: Tape, indices: range, count: int) -> Actor:
        if callable(self.call):
            return _Actor(self, tape, indices, count)
        (data, *trees), device = self.call, jax.devices()[0]
        call = serialize_executable.deserialize_and_load(data, trees[0], trees[1], None, [device])
        return _Actor(dataclasses.replace(self, call=call), tape, indices, count)

    def packed(self) -> Program | None:
        if "custom-call" in self.call.as_text():
            return None
        call = serialize_executable.serialize(self.call)
        return dataclasses.replace(self, call=call, device=None)


def last_step(tape: Tape, has_feedback: bool) -> tuple[Any, ...]:
    """What `replay.follow` takes."""
    reward = tape.reward if has_feedback else None
    return tape.terminated, tape.truncated, tape.valid, tape.faulty, reward


class _Actor(Actor):
    def __init__(self, program: Compiled, tape: Tape, indices: range, count: int) -> None:
        each, block, self._program = tape.valid.shape[1] // count, program.block, program
        self._columns = slice(indices.start * each, indices.stop * each)
        blocks = indices.start // block, -(-indices.stop // block)
        self._spans = [self._placed(np.array([*blocks, first], np.int32)) for first in (0, 1)]
        # Making these views takes a tenth of a cheap step, so it is done once.
        last, moves = last_step(tape, program.has_feedback), tape.of_envs(indices, count).moves
        self._rows = [
            (take((tape.obs, tape.drawn), t), take(last, t - 1), take(moves, t))
            for t in range(len(tape.valid))
        ]
        self._written = [jax.tree.leaves(moves) for *_, moves in self._rows]

    def begin(self, weights: list[Any], carried: list[Any]) -> None:
        self._weights = self._placed(weights)
        self.carried = self._placed([x.copy() for x in carried])  # since acting uses it up

    def __call__(self, t: int) -> PyTree:
        (obs, drawn), last, (action, env_action, *_) = self._rows[t]
        carried, span, columns = self.carried, self._spans[t == 0], self._columns
        moves, self.carried = self._program.call(
            carried, self._weights, span, obs, last if carried else None, drawn
        )
        for row, x in zip(self._written[t], jax.tree.leaves(moves), strict=True):
            row[:] = np.asarray(x)[columns]
        return action if env_action is None else env_action

    def _placed(self, arrays: PyTree) -> PyTree:
        device = self._program.device
        return jax.device_put(arrays if device is None else fetch(arrays), device)
