"""Actions: the randomness that they are sampled with, and their way to the environment."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.types import PyTree, Scalar, float_dtype
from jppo.envs import spaces
from jppo.envs.spaces import Box, Discrete, Leaf, MultiDiscrete
from jppo.math.families import BETA_NOISE

_NEARLY_ONE = 0.999
# Some environments write "unbounded" as the largest float.
UNBOUNDED = 1e30


def output_size(space: Leaf) -> int:
    """How many logits, or means, a network gives for `space`."""
    match space:
        case Discrete():
            return space.n
        case MultiDiscrete():
            return sum(space.sizes)
    return spaces.size(space)


def noise_space(action_space: PyTree, is_beta: bool) -> PyTree:
    """The space whose noise a policy needs, since a beta variable takes several numbers."""

    def widen(space: Leaf) -> Leaf:
        if not (is_beta and isinstance(space, Box)):
            return space
        return dataclasses.replace(space, shape=(*space.shape, BETA_NOISE))

    return jax.tree.map(widen, action_space)


def noise_size(action_space: PyTree) -> int:
    """How many random `uint32` one action takes."""
    return sum(math.prod(noise_shape(space)) for space in jax.tree.leaves(action_space))


def as_noise(action_space: PyTree, bits: jax.Array) -> PyTree:
    """From random `uint32[..., noise_size]` to normal noise for each Box, and otherwise Gumbel."""
    uniform = ((bits >> 9).astype(float_dtype()) + 0.5) * 2.0**-23  # never 0 or 1
    leaves, tree = jax.tree.flatten(action_space)
    noises, end = [], 0
    for space in leaves:
        start, end = end, end + math.prod(noise_shape(space))
        u = uniform[..., start:end].reshape(*bits.shape[:-1], *noise_shape(space))
        is_box = isinstance(space, Box)
        noises.append(
            math.sqrt(2) * jax.lax.erf_inv(2 * u - 1) if is_box else -jnp.log(-jnp.log(u))
        )
    return jax.tree.unflatten(tree, noises)


def draw_noise(action_space: PyTree, key: jax.Array, batch: tuple[int, ...] = ()) -> PyTree:
    """The randomness for one action, or for a `batch` of them."""
    bits = jax.random.bits(key, (*batch, noise_size(action_space)), jnp.uint32)
    return as_noise(action_space, bits)


def as_samples(action_space: PyTree, actions: PyTree) -> PyTree:
    """`actions` in the dtypes of the policy's samples."""

    def cast(space: Leaf, x: jax.Array) -> jax.Array:
        return jnp.asarray(x, float_dtype() if isinstance(space, Box) else jnp.int32)

    return jax.tree.map(cast, action_space, actions)


def to_env_action(action_space: PyTree, action: PyTree, squash: bool, clip: bool = True) -> PyTree:
    """What the environment is given: Box samples are clipped or squashed into its bounds."""

    def convert(space: Leaf, x: jax.Array) -> jax.Array:
        if not isinstance(space, Box):
            return x.astype(getattr(space, "narrow", None) or x.dtype)
        low, high = (jnp.broadcast_to(bound, x.shape) for bound in spaces.inner_bounds(space))
        if squash:
            x = low + (high - low) * (jnp.tanh(x) + 1) / 2
        return (jnp.clip(x, low, high) if clip else x).astype(space.dtype)

    return jax.tree.map(convert, action_space, action)


def part_clipped(action_space: PyTree, actions: PyTree) -> jax.Array:
    """For each of `[T, B]` samples, the part of its Box elements that lie beyond their bounds."""
    given = to_env_action(action_space, actions, squash=False)
    triples = zip(*map(jax.tree.leaves, (action_space, actions, given)), strict=True)
    flags = [a.astype(b.dtype) != b for space, a, b in triples if isinstance(space, Box)]
    flat = [x.reshape(*x.shape[:2], -1) for x in flags]
    return jnp.concatenate(flat, axis=-1).mean(axis=-1, dtype=float_dtype())


def center_and_scale(space: Box) -> tuple[np.ndarray, np.ndarray]:
    """For each element, the middle of its range and half the range's width.

    An element with one bound has the scale 1, and its center at 0, or 1 inside a bound beyond 0.
    """
    low, high = (
        np.broadcast_to(np.asarray(x, float), space.shape) for x in (space.low, space.high)
    )
    has_low, has_high = low.ravel() > -UNBOUNDED, high.ravel() < UNBOUNDED
    low, high = np.where(has_low, low.ravel(), 0), np.where(has_high, high.ravel(), 0)
    inside = np.where(has_low & (low >= 0), low + 1, np.where(has_high & (high <= 0), high - 1, 0))
    center = np.where(has_low & has_high, (low + high) / 2, inside)
    return center, np.where(has_low & has_high & (high > low), (high - low) / 2, 1)


def first_std(space: Box, init_std: Scalar | None, is_scaled: bool) -> jax.Array:
    """Each element's standard deviation at the start. None is the scale of the policy's outputs."""
    scale = center_and_scale(space)[1] if is_scaled else 1
    return jnp.full(output_size(space), scale if init_std is None else init_std, float_dtype())


def needs_scaling(action_space: PyTree) -> bool:
    """Whether a Gaussian around 0 with a spread of 1 would suit some part of it badly."""
    boxes = (center_and_scale(x) for x in jax.tree.leaves(action_space) if isinstance(x, Box))
    return any(
        np.any((np.abs(center) > scale / 4) | (scale < 1 / 4) | (scale > 4))
        for center, scale in boxes
    )


def from_env_action(action_space: PyTree, action: PyTree, squash: bool) -> PyTree:
    """A sample that `to_env_action` turns into `action`, or with `squash` into nearly its bound."""
    if not squash:
        return action

    def convert(space: Leaf, x: jax.Array) -> jax.Array:
        return jnp.arctanh(jnp.clip(x, -_NEARLY_ONE, _NEARLY_ONE)) if isinstance(space, Box) else x

    return jax.tree.map(convert, action_space, to_unit_range(action_space, action))


def to_unit_range(action_space: PyTree, action: PyTree) -> PyTree:
    """`action` with the bounds of each Box moved to -1 and 1."""

    def convert(space: Leaf, x: jax.Array) -> jax.Array:
        if not isinstance(space, Box):
            return x
        low, high = (jnp.broadcast_to(bound, x.shape) for bound in (space.low, space.high))
        return (2 * (x - low) / jnp.where(high > low, high - low, 1) - 1).astype(float_dtype())

    return jax.tree.map(convert, action_space, action)


def noise_shape(space: Leaf) -> tuple[int, ...]:
    match space:
        case Box():
            return (spaces.size(space),)
        case Discrete():
            return (space.n,)
        case MultiDiscrete():
            return (len(space.sizes), max(space.sizes))
    return (spaces.size(space), 2)
