"""Actions: the randomness that they are sampled with, and their way to the environment."""

import jax
import jax.numpy as jnp

from jppo.core.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.spaces import Box, Discrete, Leaf, MultiDiscrete

_NEARLY_ONE = 0.999


def output_size(space: Leaf) -> int:
    """How many logits, or means, a network gives for `space`."""
    match space:
        case Discrete():
            return space.n
        case MultiDiscrete():
            return sum(space.sizes)
    return spaces.size(space)


def draw_noise(action_space: PyTree, key: jax.Array, batch: tuple[int, ...] = ()) -> PyTree:
    """The randomness for one action, or for a `batch` of them."""
    leaves, tree = jax.tree.flatten(action_space)
    keys = [key] if len(leaves) == 1 else jax.random.split(key, len(leaves))

    def draw(space: Leaf, key: jax.Array) -> jax.Array:
        sample = jax.random.normal if isinstance(space, Box) else jax.random.gumbel
        return sample(key, batch + noise_shape(space), float_dtype())

    return jax.tree.unflatten(tree, map(draw, leaves, keys))


def as_samples(action_space: PyTree, actions: PyTree) -> PyTree:
    """`actions` in the dtypes of the policy's samples."""

    def cast(space: Leaf, x: jax.Array) -> jax.Array:
        return jnp.asarray(x, float_dtype() if isinstance(space, Box) else jnp.int32)

    return jax.tree.map(cast, action_space, actions)


def to_env_action(action_space: PyTree, action: PyTree, squash: bool) -> PyTree:
    """What the environment is given: Box samples are clipped or squashed into its bounds."""

    def convert(space: Leaf, x: jax.Array) -> jax.Array:
        if not isinstance(space, Box):
            return x
        low, high = (jnp.broadcast_to(bound, x.shape) for bound in (space.low, space.high))
        if squash:
            x = low + (high - low) * (jnp.tanh(x) + 1) / 2
        return jnp.clip(x, low, high).astype(space.dtype)

    return jax.tree.map(convert, action_space, action)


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
