"""Counts, sums over episodes, and moments: masked, pooled over devices, and running."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from jppo.base.types import AxisName, PyTree, as_float, float_dtype
from jppo.math.collectives import axis_size, psum
from jppo.math.scans import small_scan
from jppo.math.trees import align, select, zero_where

_BASE = 2**32


class Counter(struct.PyTreeNode, kw_only=True):
    """An exact count in two uint32 halves. int32 wraps at 2**31, and float32 stalls at 2**24.

    >>> int(Counter.of(2**31 - 64).add(128))
    2147483712
    """

    high: jax.Array
    low: jax.Array

    @classmethod
    def of(cls, value: int) -> "Counter":
        high, low = divmod(value, _BASE)
        return cls(high=jnp.uint32(high), low=jnp.uint32(low))

    def add(self, amount: int | jax.Array) -> "Counter":
        """Count on by `amount`, which is below 2**32."""
        low = self.low + jnp.asarray(amount, jnp.uint32)
        return Counter(high=self.high + (low < self.low).astype(jnp.uint32), low=low)

    def as_float(self) -> jax.Array:
        return self.high.astype(float_dtype()) * float(_BASE) + self.low.astype(float_dtype())

    def __int__(self) -> int:
        return int(self.high) * _BASE + int(self.low)


class Moments(struct.PyTreeNode, kw_only=True):
    """The mean and the biased variance of `count` samples."""

    count: Counter
    mean: jax.Array
    var: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> "Moments":
        """No samples yet. Normalizing by these changes nothing."""
        zeros = jnp.zeros(shape, float_dtype())
        return cls(count=Counter.of(0), mean=zeros, var=zeros + 1)

    def variance(self, ddof: int) -> jax.Array:
        """The sum of squared deviations over `count - ddof`."""
        count = self.count.as_float().astype(self.var.dtype)
        return self.var * count / jnp.maximum(count - ddof, 1)

    def merge(self, batch: "Moments") -> "Moments":
        """The moments of these samples and those of one `batch` together."""
        count = self.count.add(batch.count.low)
        weight = batch.count.as_float() / jnp.maximum(count.as_float(), 1)
        shift = batch.mean - self.mean
        return Moments(
            count=count,
            mean=self.mean + weight * shift,
            var=(1 - weight) * (self.var + weight * shift**2) + weight * batch.var,
        )


def count_samples(
    shape: tuple[int, ...], mask: jax.Array | None, axis_name: AxisName
) -> int | jax.Array:
    """How many samples all devices hold, when each has `shape` of them under `mask`."""
    if mask is None:
        return math.prod(shape) * axis_size(axis_name)
    return psum(mask.sum(), axis_name)


def part_of_mean(
    x: jax.Array, *, axes: tuple[int, ...], mask: jax.Array | None, count: int | jax.Array
) -> jax.Array:
    """This device's part of the mean over `count` samples. The parts add up to that mean."""
    kept = x if mask is None else jnp.where(align(mask, x), x, 0)
    return kept.sum(axes) / jnp.maximum(count, 1).astype(x.dtype)


def moments(
    x: jax.Array,
    *,
    sample_axes: int | None = None,
    mask: jax.Array | None = None,
    axis_name: AxisName = None,
    count: int | jax.Array | None = None,
) -> Moments:
    """The moments of `x` over its first `sample_axes` axes (all by default) and every device.

    The mean is pooled first and the squared deviations from it second, so the result is that of
    all the samples in one array. Samples outside `mask` may hold anything, NaN included. A caller
    that knows the `count` of samples saves the devices an exchange.
    """
    x = as_float(x)
    axes = tuple(range(x.ndim if sample_axes is None else sample_axes))
    count = count_samples(x.shape[: len(axes)], mask, axis_name) if count is None else count
    local_mean = functools.partial(part_of_mean, axes=axes, mask=mask, count=count)
    x = x if mask is None else jnp.where(align(mask, x), x, 0)  # so that XLA stores only this form
    rough_mean = psum(local_mean(x, mask=None), axis_name)
    deviations = x - jnp.expand_dims(rough_mean, axes)
    # `error` is what rounding took from the mean. With it, constant samples have exactly their
    # own value as the mean, and normalize to zeros rather than to amplified rounding noise.
    error, squares = psum((local_mean(deviations), local_mean(deviations**2)), axis_name)
    return Moments(
        count=Counter.of(0).add(count),
        mean=rough_mean + error,
        var=jnp.maximum(squares - error**2, 0),
    )


def sum_episodes(
    start: PyTree,
    steps: PyTree,
    ends: jax.Array,
    *,
    waiting: jax.Array | None = None,
    add: Callable[[PyTree, PyTree], PyTree] = lambda a, b: jax.tree.map(jnp.add, a, b),
) -> tuple[PyTree, PyTree, PyTree]:
    """`add` each of the `[T, B]` `steps` to the `[B]` sums, which start anew after their `ends`.

    It gives the sums to go on from, and those before and after each step. Steps that are `waiting`
    add nothing.

    >>> end, _, after = sum_episodes(jnp.ones(1), jnp.ones((3, 1)), jnp.arange(3)[:, None] == 1)
    >>> end.tolist(), after[:, 0].tolist()
    ([1.0], [2.0, 3.0, 1.0])
    """

    def step(before: PyTree, now: PyTree) -> PyTree:
        added, is_end, is_waiting = now
        after = add(before, added)
        if is_waiting is not None:
            after = select(is_waiting, before, after)
        return zero_where(is_end, after), (before, after)

    end, (before, after) = small_scan(step, start, (steps, ends, waiting))
    return end, before, after
