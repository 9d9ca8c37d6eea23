"""From a network's outputs to a distribution over an action space, and on to the environment."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jppo.core.distributions import (
    ILLEGAL,
    Categorical,
    Distribution,
    Gaussian,
    TanhGaussian,
    mask_logits,
)
from jppo.core.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.spaces import Box, Discrete, Leaf, MultiBinary, MultiDiscrete

_NEARLY_ONE = 0.999


def output_size(space: Leaf) -> int:
    """How many logits, or means, a network gives for `space`."""
    match space:
        case Discrete():
            return space.n
        case MultiDiscrete():
            return sum(space.sizes)
    return spaces.size(space)


def draw_noise(action_space: PyTree, key: jax.Array) -> PyTree:
    """The randomness for one action."""
    leaves, tree = jax.tree.flatten(action_space)
    keys = [key] if len(leaves) == 1 else jax.random.split(key, len(leaves))

    def draw(space: Leaf, key: jax.Array) -> jax.Array:
        sample = jax.random.normal if isinstance(space, Box) else jax.random.gumbel
        return sample(key, _noise_shape(space), float_dtype())

    return jax.tree.unflatten(tree, map(draw, leaves, keys))


def draw_noises(action_space: PyTree, key: jax.Array | None, batch: int) -> PyTree:
    """The randomness for `batch` actions. No `key` gives zeros, and so the likeliest actions."""
    if key is None:
        return jax.tree.map(lambda s: jnp.zeros((batch, *_noise_shape(s))), action_space)
    return jax.vmap(lambda key: draw_noise(action_space, key))(jax.random.split(key, batch))


@dataclass(frozen=True)
class ActionDistribution:
    """A distribution over a whole action space: its parts are independent given the state.

    `outputs` mirrors `space`, with logits `[..., output_size]` for each discrete part and a pair
    `(mean, log_std)` of that shape for each Box. `masks` mirrors it too, with `[..., output_size]`
    flags for the legal choices, or None. Actions are `[..., *space.shape]`.
    """

    space: PyTree
    outputs: PyTree
    masks: PyTree = None
    squash: bool = False

    def sample(self, noise: PyTree) -> PyTree:
        def sample(space: Leaf, part: Distribution, noise: jax.Array) -> jax.Array:
            flat = part.sample(noise)
            leading = flat.shape if isinstance(space, Discrete) else flat.shape[:-1]
            return flat.reshape(leading + space.shape)

        return jax.tree.map(sample, self.space, self._parts(), noise)

    def log_prob(self, action: PyTree) -> jax.Array:
        def log_prob(space: Leaf, part: Distribution, action: jax.Array) -> jax.Array:
            if not isinstance(space, Discrete):
                leading = action.shape[: action.ndim - len(space.shape)]
                action = action.reshape(*leading, spaces.size(space))
            return part.log_prob(action)

        return self._total(jax.tree.map(log_prob, self.space, self._parts(), action))

    def entropy(self) -> jax.Array:
        return self._total(jax.tree.map(lambda part: part.entropy(), self._parts()))

    def _parts(self) -> PyTree:
        def part(space: Leaf, output: PyTree, legal: jax.Array | None) -> Distribution:
            if isinstance(space, Box):
                return (TanhGaussian if self.squash else Gaussian)(*output)
            return Categorical(_logit_table(space, mask_logits(output, legal)))

        masks = jax.tree.map(lambda _: None, self.space) if self.masks is None else self.masks
        return jax.tree.map(part, self.space, self.outputs, masks)

    def _total(self, per_part: PyTree) -> jax.Array:
        def per_sample(space: Leaf, x: jax.Array) -> jax.Array:
            return x.sum(-1) if isinstance(space, MultiDiscrete | MultiBinary) else x

        return jax.tree.reduce(jnp.add, jax.tree.map(per_sample, self.space, per_part))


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


def _noise_shape(space: Leaf) -> tuple[int, ...]:
    match space:
        case Box():
            return (spaces.size(space),)
        case Discrete():
            return (space.n,)
        case MultiDiscrete():
            return (len(space.sizes), max(space.sizes))
    return (spaces.size(space), 2)


def _logit_table(space: Discrete | MultiDiscrete | MultiBinary, logits: jax.Array) -> jax.Array:
    """Flat logits as one row for each choice to be made, so that one Categorical serves all."""
    if isinstance(space, Discrete):
        return logits
    if isinstance(space, MultiBinary):
        return jnp.stack([jnp.zeros_like(logits), logits], axis=-1)
    sizes = np.array(space.sizes)[:, None]
    choice = np.arange(sizes.max())[None]
    exists = choice < sizes
    table = logits[..., np.where(exists, np.cumsum(sizes)[:, None] - sizes + choice, 0)]
    # Below any masked logit, so that even a row with nothing legal picks a choice that exists.
    return jnp.where(jnp.broadcast_to(exists, table.shape), table, 2 * ILLEGAL)
