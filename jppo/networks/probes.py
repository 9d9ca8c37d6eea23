"""Trying a function out: made-up arguments, and telling a real difference from rounding."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import subjaxprs
from jax.interpreters.partial_eval import dce_jaxpr

from jppo.core.types import PyTree
from jppo.envs import spaces
from jppo.envs.spaces import Box, Leaf


def reads(function: Callable[..., PyTree], argument: PyTree, *others: PyTree) -> bool:
    """Whether `function(argument, *others)` depends on `argument`. Nothing is computed."""
    jaxpr = jax.make_jaxpr(function)(argument, *others).jaxpr
    _, is_used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return any(is_used[: len(jax.tree.leaves(argument))])


def random_values(space: PyTree, leading: tuple[int, ...], rng: np.random.Generator) -> PyTree:
    """Members of `space`, with `leading` axes in front. Those of a wide Box are of the order 1."""

    def draw(leaf: Leaf) -> np.ndarray:
        shape, dtype = leading + leaf.shape, spaces.dtype(leaf)
        if not isinstance(leaf, Box):
            sizes = np.reshape(spaces.choices(leaf), leaf.shape) if spaces.choices(leaf) else 2
            return rng.integers(sizes, size=shape).astype(dtype)
        if any(isinstance(bound, jax.core.Tracer) for bound in (leaf.low, leaf.high)):
            return rng.random(shape).astype(dtype)
        low, high = (np.asarray(bound, float) for bound in (leaf.low, leaf.high))
        is_float = jnp.issubdtype(dtype, jnp.floating)
        reach = 2 if is_float else 255
        low = np.maximum(low, np.minimum(high, reach) - 2 * reach)
        low = low if is_float or jnp.issubdtype(dtype, jnp.signedinteger) else np.maximum(low, 0)
        x = low + rng.random(shape) * (np.minimum(high, low + 2 * reach) - low)
        return (x if is_float else np.round(x)).astype(dtype)

    return jax.tree.map(draw, space)


def roundoff(jaxpr: Any) -> float:
    """The relative error of one operation of `jaxpr`, in its coarsest type."""

    def errors(jaxpr: Any) -> Iterator[float]:
        for dtype in {
            getattr(var.aval, "dtype", bool) for eqn in jaxpr.eqns for var in eqn.outvars
        }:
            if jnp.issubdtype(dtype, jnp.floating):
                yield float(jnp.finfo(dtype).eps)
        for inner in subjaxprs(jaxpr):
            yield from errors(inner)

    return max([1e-6, *errors(jaxpr)])


def jittered(tree: PyTree, error: float, rng: np.random.Generator) -> PyTree:
    """`tree` with each float off by the relative `error`, which shows what rounding can do."""

    def jitter(x: Any) -> Any:
        if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
            return x
        x = np.asarray(x)
        return (x * np.where(rng.integers(2, size=x.shape), 1 + error, 1 - error)).astype(x.dtype)

    return jax.tree.map(jitter, tree)
