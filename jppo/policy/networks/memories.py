"""Memories: the part of a network that summarizes an episode so far.

Every layer maps `(carry, x[T, B, features], episode_start[T, B])` to `(carry, y[T, B, size])`.
A carry has leaves `[B, ...]`, and None is an empty one. T steps at once give what T calls of one
step give, and nothing from before an episode's start reaches a step after it.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jppo.base.types import PyTree
from jppo.config.model import ModelConfig
from jppo.policy.networks.layers import Operations, dense
from jppo.policy.networks.recurrent import CellLayer, Recurrent
from jppo.policy.networks.windows import AttentionBlock, stack_frames


class StackLayer(nn.Module):
    """A further layer of a stack: the last `window` outputs of a dense layer."""

    size: int
    window: int
    activation: str

    @nn.compact
    def __call__(self, carry: PyTree, x: jax.Array, starts: jax.Array) -> tuple[PyTree, jax.Array]:
        x = getattr(jax.nn, self.activation)(dense(self.size, "dense")(x))
        return stack_frames(carry, x, starts, self.window)


class Memory(nn.Module):
    """All the layers of one memory. A stack's first has already run, before the encoder.

    `cell` makes the layers of a "custom" one.
    """

    config: ModelConfig
    cell: Callable[[int], Any] | None
    operations: Operations = Operations()

    @nn.compact
    def __call__(self, carry: PyTree, x: jax.Array, starts: jax.Array) -> tuple[PyTree, jax.Array]:
        config = self.config
        if config.memory == "transformer":
            # A random bias lets the layer norms tell a small input from a large one.
            x = dense(config.memory_size, "embed", bias_std=0.5)(x)
        new_carry = {}
        for i in range(1 if config.memory == "stack" else 0, config.memory_layers):
            name = f"layer_{i}"
            new_carry[name], x = self._layer(name)((carry or {}).get(name), x, starts)
        return new_carry, x

    def _layer(self, name: str) -> nn.Module:
        config, size = self.config, self.config.memory_size
        if self.cell is not None:
            return CellLayer(self.cell, size, name=name)
        if config.memory == "stack":
            return StackLayer(size, config.memory_window, config.activation, name=name)
        if config.memory == "transformer":
            return AttentionBlock(config.memory_window, config.memory_heads, name=name)
        return Recurrent(config.memory, size, self.operations, name=name)
