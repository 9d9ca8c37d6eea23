"""The running statistics of observations and rewards, and how they are applied."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jppo.base.nodes import Node
from jppo.base.types import PyTree, Scalar, as_float, float_dtype
from jppo.envs.sequences import cleared, item_space, map_padded
from jppo.envs.spaces import ACTION_MASK, IS_ITEM, ITEMS, Box, Leaf
from jppo.math.derivatives import safe_sqrt
from jppo.math.statistics import Moments

_OBS_EPS = 1e-8
# How far from the mean a wild reading is at least. The size protects a flag that is rarely set.
_WILD_STDS, _WILD_SIZE = 100, 1000


class Statistics(Node):
    """The running moments of the normalizers. Each is None where its normalizer is off.

    `obs` mirrors the observation. `returns` are those of the discounted return, and `streams` has
    the same for each further reward stream.
    """

    obs: PyTree
    returns: Moments | None = None
    advantages: Moments | None = None
    streams: dict[str, Moments | None] | None = None


def empty_obs_moments(space: PyTree) -> PyTree:
    """Moments for each Box of an observation, and None for its other parts and its mask.

    Those of a padded list are of one item, and hold for every place.
    """
    if isinstance(space, dict) and ACTION_MASK in space:
        rest = empty_obs_moments({k: v for k, v in space.items() if k != ACTION_MASK})
        return rest | {ACTION_MASK: jax.tree.map(lambda _: None, space[ACTION_MASK])}

    def of_leaf(leaf: Leaf) -> Moments | None:
        return Moments.empty(leaf.shape) if isinstance(leaf, Box) else None

    def of_list(padded: PyTree) -> PyTree:
        return {ITEMS: jax.tree.map(lambda x: of_leaf(item_space(x)), padded[ITEMS]), IS_ITEM: None}

    return map_padded(of_list, of_leaf, space)


def can_normalize(observation_space: PyTree) -> bool:
    """Whether the observation has a Box besides its mask."""
    return bool(jax.tree.leaves(jax.eval_shape(lambda: empty_obs_moments(observation_space))))


def normalize_obs(obs: PyTree, obs_moments: PyTree, limit: Scalar | None) -> PyTree:
    """`obs` standardized and clipped to `limit`, if there are moments. Padding becomes zeros."""

    def normalize(x: jax.Array, seen: Moments | None) -> jax.Array:
        if seen is None:
            return x
        mean, var = (jnp.broadcast_to(m, x.shape) for m in (seen.mean, seen.var))
        x = (x.astype(float_dtype()) - mean) * obs_factor(var)
        return x if limit is None else jnp.clip(x, -limit, limit)

    return cleared(obs if obs_moments is None else jax.tree.map(normalize, obs, obs_moments))


def obs_factor(var: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(var + _OBS_EPS)


def without_glitches(
    x: jax.Array, running: Moments, mean_of: Callable[[jax.Array], jax.Array], is_clipped: bool
) -> jax.Array:
    """Observations for the statistics: an infinite or a wild one counts as the running mean.

    One reading of 1e6 would swamp the variance for good. A reading is wild if it is far out by the
    `running` moments, and also by the `mean_of` these samples, so that a true shift is kept. Unless
    the network's input `is_clipped`, it is kept too: a true rare reading would become huge.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    mean, var = (jnp.broadcast_to(m, x.shape) for m in (running.mean, running.var))
    x = jnp.where(jnp.isinf(x), mean, as_float(x))
    if not is_clipped:
        return x
    distance = jax.lax.stop_gradient(jnp.abs(x - mean))
    is_far = (distance > _WILD_SIZE) & (distance**2 > _WILD_STDS**2 * var)
    is_rare = distance > 10 * jnp.broadcast_to(mean_of(distance), x.shape)
    return jnp.where(is_far & is_rare, mean, x)


def reward_scale(returns: Moments | None) -> Scalar:
    """What rewards are divided by: the standard deviation of the discounted return.

    If the return does not vary, its size is used in place of that, and 1 if its size is 0.
    """
    if returns is None:
        return 1.0
    std, size = safe_sqrt(returns.var), jnp.abs(returns.mean)
    scale = jnp.where(std <= 1e-4 * size, size, std)
    return jnp.where(scale == 0, 1, scale)
