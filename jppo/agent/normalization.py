"""The running statistics of observations and rewards, and how they are applied."""

import jax
import jax.numpy as jnp

from jppo.core.derivatives import safe_sqrt
from jppo.core.moments import Moments
from jppo.core.nodes import Node
from jppo.core.types import PyTree, Scalar, float_dtype
from jppo.envs.spaces import ACTION_MASK, Box

_OBS_EPS = 1e-8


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
    """Moments for each Box of an observation, and None for its other parts and its mask."""
    if isinstance(space, dict) and ACTION_MASK in space:
        rest = empty_obs_moments({k: v for k, v in space.items() if k != ACTION_MASK})
        return rest | {ACTION_MASK: jax.tree.map(lambda _: None, space[ACTION_MASK])}
    return jax.tree.map(lambda s: Moments.empty(s.shape) if isinstance(s, Box) else None, space)


def can_normalize(observation_space: PyTree) -> bool:
    """Whether the observation has a Box besides its mask."""
    return bool(jax.tree.leaves(jax.eval_shape(lambda: empty_obs_moments(observation_space))))


def normalize_obs(obs: PyTree, obs_moments: PyTree, limit: Scalar | None) -> PyTree:
    """`obs` standardized and clipped to `limit`, or as it is if there are no moments."""

    def normalize(x: jax.Array, seen: Moments | None) -> jax.Array:
        if seen is None:
            return x
        mean, var = (jnp.broadcast_to(m, x.shape) for m in (seen.mean, seen.var))
        x = (x.astype(float_dtype()) - mean) * jax.lax.rsqrt(var + _OBS_EPS)
        return x if limit is None else jnp.clip(x, -limit, limit)

    return obs if obs_moments is None else jax.tree.map(normalize, obs, obs_moments)


def reward_scale(returns: Moments | None) -> Scalar:
    """What rewards are divided by: the standard deviation of the discounted return.

    If the return does not vary, its size is used in place of that, and 1 if its size is 0.
    """
    if returns is None:
        return 1.0
    std, size = safe_sqrt(returns.var), jnp.abs(returns.mean)
    scale = jnp.where(std <= 1e-4 * size, size, std)
    return jnp.where(scale == 0, 1, scale)
