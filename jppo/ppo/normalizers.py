"""Running normalization of observations, rewards and advantages."""

import jax
import jax.numpy as jnp

from jppo.core.advantages import follow_moments, standardize
from jppo.core.moments import Moments, moments
from jppo.core.trees import all_finite, select
from jppo.core.types import PyTree, float_dtype
from jppo.envs.spaces import ACTION_MASK, Box
from jppo.ppo.context import Context
from jppo.ppo.hyperparams import Hyperparams
from jppo.ppo.rollout import Rollout, discounted_returns
from jppo.ppo.state import Learner, Statistics

_OBS_EPS = 1e-8


def empty_obs_moments(space: PyTree) -> PyTree:
    """Moments for each Box of an observation, and None for its other parts and its mask."""
    if isinstance(space, dict) and ACTION_MASK in space:
        rest = empty_obs_moments({k: v for k, v in space.items() if k != ACTION_MASK})
        return rest | {ACTION_MASK: jax.tree.map(lambda _: None, space[ACTION_MASK])}
    return jax.tree.map(lambda s: Moments.empty(s.shape) if isinstance(s, Box) else None, space)


def empty_statistics(ctx: Context) -> Statistics:
    config = ctx.config
    return Statistics(
        obs=empty_obs_moments(ctx.env.observation_space) if config.normalize_obs else None,
        returns=Moments.empty() if config.normalize_reward else None,
        advantages=Moments.empty() if config.advantage_norm == "running" else None,
    )


def observe(ctx: Context, learner: Learner, rollout: Rollout) -> Statistics:
    """The learner's statistics, with the rollout's observations and discounted returns added."""

    def add(x: jax.Array, running: Moments | None) -> Moments | None:
        if running is None:
            return None
        # An infinite reading, as of a ray that hits nothing, is clipped for the network. Here it
        # counts as an average one.
        x = jnp.where(jnp.isinf(x), running.mean[None, None], x)
        return running.merge(moments(x, sample_axes=2, mask=rollout.valid, axis_name=ctx.axis_name))

    statistics = learner.statistics
    return statistics.replace(
        obs=None if statistics.obs is None else jax.tree.map(add, rollout.obs, statistics.obs),
        returns=add(discounted_returns(rollout, learner.hyperparams.gamma), statistics.returns),
    )


def accept(is_sound: jax.Array, new: Statistics, old: Statistics) -> Statistics:
    """Each of the `new` moments, if the update `is_sound` and they are finite."""
    return jax.tree.map(
        lambda a, b: select(is_sound & all_finite(a), a, b),
        new,
        old,
        is_leaf=lambda x: isinstance(x, Moments),
    )


def normalize_obs(learner: Learner, obs: PyTree) -> PyTree:
    """`obs` as the network sees it."""
    limit = learner.hyperparams.obs_clip

    def normalize(x: jax.Array, seen: Moments | None) -> jax.Array:
        if seen is None:
            return x
        mean, var = (jnp.broadcast_to(m, x.shape) for m in (seen.mean, seen.var))
        x = (x.astype(float_dtype()) - mean) * jax.lax.rsqrt(var + _OBS_EPS)
        return x if limit is None else jnp.clip(x, -limit, limit)

    if learner.statistics.obs is None:
        return obs
    return jax.tree.map(normalize, obs, learner.statistics.obs)


def reward_scale(statistics: Statistics) -> jax.Array | float:
    """What rewards are divided by: the standard deviation of the discounted return.

    Returns that don't vary have none to speak of. Their size stands in for it, and 1 for that.
    """
    if statistics.returns is None:
        return 1.0
    std, size = jnp.sqrt(statistics.returns.var), jnp.abs(statistics.returns.mean)
    scale = jnp.where(std <= 1e-4 * size, size, std)
    return jnp.where(scale == 0, 1, scale)


def normalize_once(
    ctx: Context, hp: Hyperparams, running: Moments | None, raw: jax.Array, valid: jax.Array | None
) -> tuple[Moments | None, jax.Array]:
    """The new running moments and a rollout's advantages, as they stand before the epochs."""
    mode = ctx.config.advantage_norm
    if mode == "minibatch":
        return None, raw
    if mode == "none":
        return None, _clip(hp, raw)
    pooled = moments(raw, mask=valid, axis_name=ctx.axis_name)
    if running is not None:
        assert hp.advantage_momentum is not None
        moved = follow_moments(running, pooled, hp.advantage_momentum)
        running = select(pooled.count.low > 1, moved, running)
        pooled = pooled.replace(mean=moved.mean, var=moved.var)
    return running, _normalize(ctx, hp, pooled, raw, valid)


def normalize_minibatch(
    ctx: Context, hp: Hyperparams, advantages: jax.Array, valid: jax.Array | None
) -> jax.Array:
    """A minibatch's advantages, as the loss takes them."""
    if ctx.config.advantage_norm != "minibatch":
        return advantages
    pooled = moments(advantages, mask=valid, axis_name=ctx.axis_name)
    return _normalize(ctx, hp, pooled, advantages, valid)


def _normalize(
    ctx: Context, hp: Hyperparams, by: Moments, advantages: jax.Array, valid: jax.Array | None
) -> jax.Array:
    assert hp.advantage_eps is not None
    var, eps = by.variance(ctx.config.advantage_ddof), hp.advantage_eps
    std = jnp.sqrt(var + eps) if ctx.config.advantage_eps_mode == "var" else jnp.sqrt(var) + eps
    normalized = standardize(advantages, by.mean, std, valid)
    if valid is not None:  # a mask may leave a single sample, which would become 0
        normalized = jnp.where(by.count.low > 1, normalized, advantages)
    return _clip(hp, normalized)


def _clip(hp: Hyperparams, advantages: jax.Array) -> jax.Array:
    if hp.advantage_clip is None:
        return advantages
    return jnp.clip(advantages, -hp.advantage_clip, hp.advantage_clip)
