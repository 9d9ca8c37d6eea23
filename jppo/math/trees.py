"""Small operations on pytrees whose leaves share their leading axes."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree


def align(flags: jax.Array, x: jax.Array) -> jax.Array:
    """`flags` with trailing axes added, so that it broadcasts over the leading axes of `x`."""
    return jnp.reshape(flags, jnp.shape(flags) + (1,) * (jnp.ndim(x) - jnp.ndim(flags)))


def select(flags: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """`where` on every leaf, with `flags` over the leading axes."""
    return jax.tree.map(lambda x, y: jnp.where(align(flags, y), x, y), if_true, if_false)


def zero_where(flags: jax.Array, tree: PyTree) -> PyTree:
    """`tree` with zeros where `flags` is set. Unlike a product, this also erases NaN."""

    def zero(x: jax.Array) -> jax.Array:
        if jnp.result_type(x) == jnp.bool_:  # ONNX Runtime can't select among flags
            return jnp.logical_and(x, jnp.logical_not(align(flags, x)))
        return jnp.where(align(flags, x), jnp.zeros_like(x), x)

    return jax.tree.map(zero, tree)


def take(tree: PyTree, index: object) -> PyTree:
    """`leaf[index]` for every leaf."""
    return jax.tree.map(lambda x: x[index], tree)


def merge_leading(tree: PyTree) -> PyTree:
    """`[A, B, ...]` to `[A * B, ...]`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def split_leading(tree: PyTree, parts: int) -> PyTree:
    """`[parts * B, ...]` to `[parts, B, ...]`."""
    return jax.tree.map(lambda x: x.reshape(parts, x.shape[0] // parts, *x.shape[1:]), tree)


def overlaid(over: PyTree, under: PyTree) -> PyTree:
    """`over`, with the subtree of `under` wherever it has None.

    >>> overlaid({"a": None, "b": {"c": 1}}, {"a": {"d": 2}, "b": None})
    {'a': {'d': 2}, 'b': {'c': 1}}
    """
    if over is None or under is None or hasattr(over, "shape"):
        return under if over is None else over
    return jax.tree.map(overlaid, over, under, is_leaf=lambda x: x is not over)


def all_finite(tree: PyTree) -> jax.Array:
    """Whether no leaf holds NaN or an infinity."""
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)], bool).all()


def stays_finite(before: PyTree, after: PyTree) -> jax.Array:
    """Whether each number that was finite `before` still is."""
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    floats = ((x, y) for x, y in pairs if jnp.issubdtype(jnp.result_type(x), jnp.inexact))
    return all_finite([jnp.where(jnp.isfinite(x), y, 0) for x, y in floats])


def checksum(tree: PyTree) -> int:
    """The CRC-32 of all its arrays."""
    crc = 0
    for x in jax.tree.leaves(tree):
        crc = zlib.crc32(np.ascontiguousarray(x).data, crc)
    return crc


def check_same_shape(**arrays: jax.Array) -> None:
    """Broadcasting `[N]` with `[N, 1]` would give a wrong result without a word."""
    if len({x.shape for x in arrays.values()}) > 1:
        raise InputError(
            f"These arrays must be alike, but have different shapes: {shapes_of(arrays)}."
        )


def shapes_of(tree: PyTree) -> PyTree:
    """For messages: the shape of each array in `tree`, and the type of anything else."""
    return jax.tree.map(lambda x: list(x.shape) if hasattr(x, "shape") else type(x).__name__, tree)
