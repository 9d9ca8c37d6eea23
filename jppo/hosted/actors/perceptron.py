"""The built-in MLP in NumPy, whose step takes a quarter of the time of a call into JAX."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.spaces import Box, Leaf
from jppo.hosted.actors.base import Actor, Program
from jppo.hosted.tape import Tape

ACTIVATIONS = {"tanh": lambda x: np.tanh(x, x), "relu": lambda x: np.maximum(x, 0, out=x)}


@dataclass(frozen=True)
class Perceptron(Program):
    """Its weights are each layer's matrix and bias, and the head's matrix. The tape's `drawn` is
    what to add to the head's product: its bias, and the noise.

    Attributes:
        inputs: For each leaf of the observation that it sees, its index and its space.
        mask: The index of the leaf that has the legal choices, if there is one.
        is_scaled: Whether the weights begin with the inputs' mean, factor and limit.
        bounds: Those that a Box's samples are clipped to, if they are.
    """

    inputs: tuple[tuple[int, Leaf], ...]
    mask: int | None
    is_scaled: bool
    activation: str
    action_space: Leaf
    bounds: tuple[np.ndarray, np.ndarray] | None

    def actor(self, tape: Tape, indices: range, count: int) -> Actor:
        return _Actor(self, tape.of_envs(indices, count))


class _Actor(Actor):
    """Arrays are `[rows, 1, size]`, so each row is a product of its own, and rounds the same."""

    def __init__(self, program: Perceptron, tape: Tape) -> None:
        self._program, self._activate, self.carried = program, ACTIVATIONS[program.activation], []
        obs = [x.reshape(*x.shape[:2], 1, -1) for x in jax.tree.leaves(tape.obs)]
        self._offsets, (self._actions, self._env_actions, *_) = (
            tape.drawn[0][:, :, None],
            tape.moves,
        )
        ends = np.cumsum([spaces.one_hot_size(space) for _, space in program.inputs])
        self._x = np.zeros((tape.valid.shape[1], 1, ends[-1]), self._offsets.dtype)
        parts = zip(program.inputs, np.split(self._x, ends[:-1], axis=2), strict=True)
        self._inputs = [(obs[i], part, _one_hot(space)) for (i, space), part in parts]
        is_as_given = len(self._inputs) == 1 and self._inputs[0][0].dtype == self._x.dtype
        self._given = self._inputs.pop()[0] if is_as_given else None
        self._is_box = isinstance(program.action_space, Box)
        self._masks = None if program.mask is None else obs[program.mask]

    def begin(self, weights: list[Any], carried: list[Any]) -> None:
        *weights, self._head = map(np.asarray, weights)
        self._scaling = [weights.pop(0) for _ in range(3 * self._program.is_scaled)]
        self._layers = list(zip(weights[::2], weights[1::2], strict=True))

    @np.errstate(all="ignore")  # the step that an observation spoils is dropped
    def __call__(self, t: int) -> PyTree:
        x = self._x if self._given is None else self._given[t]
        for obs, part, one_hot in self._inputs:
            part[...] = obs[t] if one_hot is None else obs[t][..., one_hot[0]] == one_hot[1]
        if self._scaling:
            mean, factor, limit = self._scaling
            x = np.maximum(np.minimum((x - mean) * factor, limit), -limit)
        for matrix, bias in self._layers:
            x = x @ matrix
            x += bias
            self._activate(x)
        x = x @ self._head
        x += self._offsets[t]
        if not self._is_box:
            if self._masks is not None:
                x[self._masks[t] == 0] = -np.inf
            self._actions[t] = actions = x.argmax(2)[:, 0]
            return actions
        self._actions[t] = x = x.reshape(self._actions.shape[1:])
        if bounds := self._program.bounds:
            x = np.minimum(np.maximum(x, bounds[0]), bounds[1])
        self._env_actions[t] = x
        return self._env_actions[t]


def _one_hot(space: Leaf) -> tuple[np.ndarray, np.ndarray] | None:
    """For each input, the element of a choice that it is about, and the option that sets it."""
    if not (sizes := spaces.choices(space)):
        return None
    return np.repeat(np.arange(len(sizes)), sizes), np.concatenate([*map(np.arange, sizes)])
