"""Recurrent memory layers. `memories.py` states their contract."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jppo.base.errors import InputError
from jppo.base.types import PyTree, float_dtype
from jppo.compile.kernels import memories
from jppo.math.trees import select, shapes_of
from jppo.policy.networks.initializers import orthogonal
from jppo.policy.networks.layers import Operations, Weights


class Recurrent(nn.Module):
    """An LSTM, a GRU or a minGRU, as `compile/kernels/memories.py` defines them."""

    cell: str
    size: int
    operations: Operations

    @nn.compact
    def __call__(self, carry: PyTree, x: jax.Array, starts: jax.Array) -> tuple[PyTree, jax.Array]:
        cell, size, dtype = self.cell, self.size, float_dtype()
        gates, gain = memories.CELLS[cell] * size, math.sqrt(2) if cell == "mingru" else 2.0
        weights = [*Weights(name="input")((x.shape[2], gates), gates, gain)[::-1]]
        if cell == "gru":
            weights.append(self.param("recurrent_bias", nn.initializers.zeros, (size,), dtype))
        if cell != "mingru":
            weights.append(self.param("recurrent_kernel", orthogonal(), (size, gates), dtype))
        if carry is None:
            zeros = jnp.zeros_like(x, dtype, (x.shape[1], size))
            carry = (zeros, zeros) if cell == "lstm" else zeros
        if not self.operations.can_fuse(x, weights):
            return memories.plain(cell, carry, x, starts, *weights)
        sequences = memories.Sequences(cell=cell, instruction_set=self.operations.instruction_set)
        return memories.fused(sequences, carry, x, starts, *weights)


_CELL_CONTRACT = (
    "memory_cell must map a size to a linen cell, as flax.linen.GRUCell does. The cell needs "
    "initialize_carry(key, input_shape), and __call__(carry, x[B, features]) -> (carry, "
    "y[B, size]) with a carry of unchanging shapes [B, ...]"
)


class CellLayer(nn.Module):
    """A user's cell, with the interface of flax's `RNNCellBase`."""

    make_cell: Callable[[int], Any]
    size: int

    @nn.compact
    def __call__(self, carry: PyTree, x: jax.Array, starts: jax.Array) -> tuple[PyTree, jax.Array]:
        cell = None if isinstance(self.make_cell, nn.Module) else self.make_cell(self.size)
        if not isinstance(cell, nn.Module) or not hasattr(cell, "initialize_carry"):
            raise InputError(f"{_CELL_CONTRACT}; got {self.make_cell!r}.")
        # One row for all, so that an episode starts alike wherever it falls in a minibatch.
        first = cell.initialize_carry(jax.random.key(0), (1, x.shape[2]))
        if any(jnp.shape(leaf)[:1] != (1,) for leaf in jax.tree.leaves(first)):
            raise InputError(f"{_CELL_CONTRACT}; for B = 1 its carry is {shapes_of(first)}.")
        first = jax.tree.map(lambda leaf: jnp.repeat(widen(leaf), x.shape[1], axis=0), first)

        def step(cell: Any, carry: PyTree, now: tuple[jax.Array, jax.Array]) -> PyTree:
            outputs = cell(select(now[1], first, carry), now[0])
            if not (
                isinstance(outputs, tuple)
                and len(outputs) == 2
                and shapes_of(outputs[0]) == shapes_of(first)
                and getattr(outputs[1], "shape", ())[:-1] == now[1].shape
            ):
                raise InputError(
                    f"{_CELL_CONTRACT}; for the carry {shapes_of(first)} it gave "
                    f"{shapes_of(outputs)}."
                )
            return outputs

        carry = first if carry is None else carry
        if self.is_initializing():  # outside a scan, so that any variable it makes is seen
            step(cell, carry, (x[0], starts[0]))
        scan = nn.scan(step, variable_broadcast=True, split_rngs={"params": False})
        return scan(cell, carry, (x, starts))


def widen(x: jax.Array) -> jax.Array:
    """flax's cells start from float32 even in x64 mode, where they go on in float64."""
    return x.astype(float_dtype()) if x.dtype == jnp.float32 else x
