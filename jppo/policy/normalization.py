"""The running statistics of observations and rewards, and how they are applied."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.nodes import Node
from jppo.base.types import PyTree, Scalar, as_float, float_dtype
from jppo.config.model import ANCHORED, ModelConfig
from jppo.envs.sequences import cleared, item_space, map_padded
from jppo.envs.spaces import ACTION_MASK, IS_ITEM, ITEMS, Box, Leaf
from jppo.math.derivatives import safe_sqrt
from jppo.math.statistics import Moments
from jppo.policy.networks.architecture import ImageAxes, image_axes

if TYPE_CHECKING:
    from jppo.policy.policy import Policy

OBS_EPS = 1e-8
_SAMPLES_OF_THE_ANCHOR = 4096
_TIMES_FASTER_DOWN = 32
# How far from the mean a wild reading is at least. The size protects a flag that is rarely set.
_WILD_STDS, _WILD_SIZE = 100, 1000


class Statistics(Node):
    """The running moments of the normalizers. Each is None where its normalizer is off.

    `obs` mirrors the observation. `returns` are those of the discounted return, and `streams` has
    the same for each further reward stream. Where sides have `policies`, those hold everything.
    """

    obs: PyTree
    returns: Moments | None = None
    advantages: Moments | None = None
    streams: dict[str, Moments | None] | None = None
    policies: dict[str, "Statistics"] | None = None


def empty_obs_moments(space: PyTree, config: ModelConfig) -> PyTree:
    """Moments for each Box that is normalized, and None for an observation's other parts.

    Those of a padded list are of one item, and hold for every place. An image may have one for
    each channel, with a height and a width of 1.
    """
    if config.normalize_obs is False:
        return None
    if isinstance(space, dict) and ACTION_MASK in space:
        rest = empty_obs_moments({k: v for k, v in space.items() if k != ACTION_MASK}, config)
        return rest | {ACTION_MASK: jax.tree.map(lambda _: None, space[ACTION_MASK])}

    def of_numbers(leaf: Leaf) -> Moments | None:
        return Moments.empty(leaf.shape) if isinstance(leaf, Box) else None

    def of_leaf(leaf: Leaf) -> Moments | None:
        if config.normalize_obs is True or not (sides := _sides_of_image(leaf, config)):
            return of_numbers(leaf)
        assert isinstance(leaf, Box)
        if leaf.dtype == np.uint8 or (np.min(leaf.low), np.max(leaf.high)) == (0, 1):
            return None
        return Moments.empty(tuple(1 if i in sides else n for i, n in enumerate(leaf.shape)))

    def of_list(padded: PyTree) -> PyTree:
        items = jax.tree.map(lambda x: of_numbers(item_space(x)), padded[ITEMS])
        return {ITEMS: items, IS_ITEM: None}

    return map_padded(of_list, of_leaf, space)


def can_normalize(observation_space: PyTree, config: ModelConfig) -> bool:
    """Whether the observation has a part that `config` normalizes."""
    made = jax.eval_shape(lambda: empty_obs_moments(observation_space, config))
    return bool(jax.tree.leaves(made))


def _sides_of_image(leaf: Leaf, config: ModelConfig) -> ImageAxes:
    """An image stays one if it is flattened."""
    return image_axes(leaf, config.replace(encoder="auto") if config.encoder == "mlp" else config)


def normalize_obs(obs: PyTree, policy: "Policy") -> PyTree:
    """`obs` standardized and clipped, if the policy has moments. Padding becomes zeros."""
    known, limit = policy.obs_moments, policy.obs_clip

    def normalize(x: jax.Array, seen: Moments | None) -> jax.Array:
        if seen is None:
            return x
        factor = obs_factor(seen.var, policy.model.config)
        mean, factor = (jnp.broadcast_to(m, x.shape) for m in (seen.mean, factor))
        x = (x.astype(float_dtype()) - mean) * factor
        return x if limit is None else jnp.clip(x, -limit, limit)

    return cleared(obs if known is None else jax.tree.map(normalize, obs, known))


def obs_factor(var: jax.Array, config: ModelConfig) -> jax.Array:
    """An epsilon would hide numbers in small units, so `anchored` has it only for a constant."""
    is_anchored = config.normalize_obs == ANCHORED
    return jax.lax.rsqrt(jnp.where(var > 0, var, OBS_EPS) if is_anchored else var + OBS_EPS)


def with_batch(running: Moments, batch: Moments, is_anchored: bool) -> Moments:
    """The `running` moments of observations, after those of each number in a `batch`.

    A mean that follows the observations moves the policy's set points after them, and so can carry
    it away. An `anchored` one soon stays, and its `var` is then the mean squared distance from it.
    That falls faster than it rises, since random play may go far beyond where a number matters. A
    number that stood still in the batch, such as a rare flag, tells nothing of its scale.
    """
    if not is_anchored:
        return running.merge(batch)
    sides = tuple(np.flatnonzero(np.not_equal(running.mean.shape, batch.mean.shape)).tolist())
    is_settled = running.count.as_float() >= _SAMPLES_OF_THE_ANCHOR
    mean = jnp.where(is_settled, running.mean, batch.mean.mean(sides, keepdims=True))
    var = (batch.var + (batch.mean - mean) ** 2).mean(sides, keepdims=True)
    merged = running.merge(batch.replace(mean=mean, var=var))
    kept = (
        running.count.as_float() / jnp.maximum(merged.count.as_float(), 1)
    ) ** _TIMES_FASTER_DOWN
    falls = is_settled & (var < running.var) & (batch.var > 0).any(sides, keepdims=True)
    return merged.replace(var=jnp.where(falls, kept * running.var + (1 - kept) * var, merged.var))


def without_glitches(
    x: jax.Array,
    running: Moments,
    mean_of: Callable[[jax.Array], jax.Array],
    is_clipped: bool,
    is_anchored: bool = False,
) -> jax.Array:
    """Observations for the statistics: an infinite or a wild one counts as the running mean.

    One reading of 1e6 would swamp the variance for good. A reading is wild if it is far out by the
    `running` moments, and also by the `mean_of` these samples, so that a true shift is kept. Unless
    the network's input `is_clipped`, it is kept too: a true rare reading would become huge.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    least = _WILD_STDS * safe_sqrt(running.var)
    if is_anchored:  # in any unit, nothing is far from a constant, and all is from no samples
        least = jnp.where(running.count.as_float() > 0, jnp.where(least > 0, least, jnp.inf), 0)
    else:
        least = jnp.maximum(least, _WILD_SIZE)
    mean, least = (jnp.broadcast_to(m, x.shape) for m in (running.mean, least))
    x = jnp.where(jnp.isinf(x), mean, as_float(x))
    if not is_clipped:
        return x
    distance = jax.lax.stop_gradient(jnp.abs(x - mean))
    is_rare = distance > 10 * jnp.broadcast_to(mean_of(distance), x.shape)
    return jnp.where((distance > least) & is_rare, mean, x)


def reward_scale(returns: Moments | None) -> Scalar:
    """What rewards are divided by: the standard deviation of the discounted return.

    If the return does not vary, its size is used in place of that, and 1 if its size is 0.
    """
    if returns is None:
        return 1.0
    std, size = safe_sqrt(returns.var), jnp.abs(returns.mean)
    scale = jnp.where(std <= 1e-4 * size, size, std)
    return jnp.where(scale == 0, 1, scale)
