"""Whole sequences through an LSTM, a GRU or a minGRU. `plain` defines them.

`x` is `[T, B, features]`, and the carry is `(h, c)` for an LSTM and otherwise `h`. The `weights`
are the input's bias and matrix, then a GRU's recurrent bias, and then any recurrent matrix. Where
`starts` is set, a step begins with a carry of zeros.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree
from jppo.compile.kernels.primitives import Arrays, Operation, Shapes, Work, call
from jppo.math.trees import take, zero_where

# How many gates each has, in the order of the C++ enum.
CELLS = {"lstm": 4, "gru": 3, "mingru": 2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sequences(Operation):
    """From `(weights, x, starts, h, c)` to `(y, the last c)`. Only an LSTM's `c` is not empty."""

    name = "memory"

    cell: str

    def plain(self, *arrays: jax.Array, saves: bool) -> tuple[Arrays, Arrays]:
        weights, x, starts, h, c = arrays
        carry = (h, c) if self.cell == "lstm" else h
        carry, (y, saved) = _run(self.cell, carry, x, starts > 0, self.unpack(weights))
        outputs = [y, carry[1] if self.cell == "lstm" else c]
        return outputs, [jnp.concatenate(saved, axis=-1)] if saves else []

    def sizes(self, *shapes: tuple[int, ...]) -> tuple[Shapes, int]:
        (_, (steps, columns, _), starts, h, c), size = shapes, self._size
        expected = (
            (steps, columns),
            (columns, size),
            (columns, size) if self.cell == "lstm" else (0,),
        )
        if (starts, h, c) != expected:  # the kernel would read beyond them
            raise ValueError(f"starts, h and c have the shapes {starts, h, c}, and not {expected}.")
        saved = CELLS[self.cell] + (self.cell != "mingru")
        return [(steps, columns, size), c], steps * columns * size * saved

    def work(self, *shapes: tuple[int, ...]) -> Work:
        steps, columns, inputs = shapes[1]
        settings = [list(CELLS).index(self.cell), steps, inputs, self._size]
        return Work(columns, columns // 4, steps * columns, settings)  # fewer leave a core waiting

    @property
    def _size(self) -> int:
        return self.shapes[0][0] // CELLS[self.cell]


def plain(
    cell: str, carry: PyTree, x: jax.Array, starts: jax.Array, *weights: jax.Array
) -> tuple[PyTree, jax.Array]:
    """The last carry, and the `[T, B, size]` outputs."""
    carry, (y, _) = _run(cell, carry, x, starts, weights)
    return carry, y


def fused(
    sequences: Sequences, carry: PyTree, x: jax.Array, starts: jax.Array, *weights: jax.Array
) -> tuple[PyTree, jax.Array]:
    """`plain`, by the kernel."""
    is_lstm = sequences.cell == "lstm"
    h, c = carry if is_lstm else (carry, jnp.zeros(0, x.dtype))
    y, c = call(sequences, weights, x, starts.astype(x.dtype), h, c)
    return (y[-1], c) if is_lstm else y[-1], y


def _run(cell: str, carry: PyTree, x: jax.Array, starts: jax.Array, weights: Arrays) -> PyTree:
    """The last carry, and each step's output with what its gradient needs.

    The input's part of the gates is one product over all steps, outside the scan.
    """
    bias, matrix, *recurrent = weights
    from_input = x @ matrix + bias[None, None]
    if cell == "mingru":
        return _mingru(carry, from_input, starts)
    step: PyTree = _lstm if cell == "lstm" else _gru
    return jax.lax.scan(
        lambda carry, now: step(zero_where(now[1], carry), now[0], *recurrent),
        carry,
        (from_input, starts),
    )


def _lstm(carry: PyTree, from_input: jax.Array, matrix: jax.Array) -> PyTree:
    """Gates in the order i, f, g, o, as in torch."""
    h, c = carry
    i, f, g, o = jnp.split(from_input + h @ matrix, 4, axis=-1)
    i, f, g, o = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)
    c = f * c + i * g
    h = o * jnp.tanh(c)
    return (h, c), (h, (i, f, g, o, c))


def _gru(h: jax.Array, from_input: jax.Array, bias: jax.Array, matrix: jax.Array) -> PyTree:
    """Gates in the order r, z, n, with the reset gate applied after the product, as in torch."""
    x_r, x_z, x_n = jnp.split(from_input, 3, axis=-1)
    h_r, h_z, h_n = jnp.split(h @ matrix, 3, axis=-1)
    reset, keep, past = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z), h_n + bias[None]
    candidate = jnp.tanh(x_n + reset * past)
    h = keep * h + (1 - keep) * candidate
    return h, (h, (reset, keep, candidate, past))


def _mingru(h: jax.Array, from_input: jax.Array, starts: jax.Array) -> PyTree:
    """`h = (1 - z) * h + z * candidate` (Feng et al., 2024), in the order z, candidate.

    Both depend on the input alone, so all steps are computed at once, by a parallel scan.
    """
    gate, candidate = jnp.split(from_input, 2, axis=-1)
    gate = jax.nn.sigmoid(gate)
    factors, terms = zero_where(starts, 1 - gate), gate * candidate
    first = _then((h, h), take((factors, terms), 0))[1]
    _, y = jax.lax.associative_scan(_then, (factors, jnp.concatenate([first[None], terms[1:]])))
    return y[-1], (y, (gate, candidate))


def _then(first: PyTree, second: PyTree) -> PyTree:
    """Two maps `h -> factor * h + term` as one. A factor of 0 erases even NaN."""
    (factor, term), (next_factor, next_term) = first, second
    factor, term = zero_where(next_factor == 0, (factor, term))
    return next_factor * factor, next_factor * term + next_term
