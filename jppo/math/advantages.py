"""Generalized advantage estimation, and the normalization of advantages."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jppo.base.names import unknown
from jppo.base.types import AxisName, Scalar, as_float
from jppo.math.derivatives import safe_sqrt
from jppo.math.scans import small_scan
from jppo.math.statistics import Moments
from jppo.math.statistics import moments as moments_of
from jppo.math.trees import check_same_shape


def gae(
    *,
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: Scalar,
    gae_lambda: Scalar,
    length: int | None = None,
) -> jax.Array:
    """Generalized advantage estimates (Schulman et al., 2016). All arrays are `[T, ...]`.

        delta[t] = rewards[t] + gamma * (1 - terminated[t]) * next_values[t] - values[t]
        A[t] = delta[t] + gamma * gae_lambda * (1 - ended[t]) * A[t + 1]

    where `ended` is `terminated` or `truncated`. `next_values[t]` is the value of the observation
    that step t really led to: at the end of an episode the final one, never the reset one. With a
    `length`, the sum also ends after every that many steps.

    >>> gae(rewards=[1, 2], values=[0, 0], next_values=[0, 8], terminated=[0, 0],
    ...     truncated=[0, 1], gamma=0.5, gae_lambda=1.0).tolist()
    [4.0, 6.0]
    """
    rewards, values, next_values = as_float(rewards), as_float(values), as_float(next_values)
    terminated, truncated = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
    check_same_shape(
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
    )
    if length is not None:
        truncated = truncated.at[length - 1 :: length].set(True)
    deltas = rewards + gamma * jnp.where(terminated, 0, next_values) - values

    def step(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        delta, ended = now
        advantage = delta + jnp.where(ended, 0, gamma * gae_lambda * later).astype(delta.dtype)
        return advantage, advantage

    steps = (deltas, terminated | truncated)
    return small_scan(step, jnp.zeros_like(deltas[0]), steps, reverse=True)[1]


def normalize_advantages(
    advantages: ArrayLike,
    *,
    axis_name: AxisName = None,
    mask: ArrayLike | None = None,
    ddof: int = 0,
    eps: Scalar = 1e-8,
    eps_mode: str = "var",
    count: int | jax.Array | None = None,
    moments: Moments | None = None,
) -> jax.Array:
    """`(A - mean) / sqrt(var + eps)`, over all elements and every device of `axis_name`.

    Args:
        advantages: This device's, of any shape.
        axis_name: The axis of a `shard_map` or `vmap` to pool over.
        mask: Elements outside it enter no statistic, and come back as zeros.
        ddof: The variance divides by the count less this.
        eps: Keeps it from dividing by zero.
        eps_mode: "std" adds `eps` to the standard deviation, and not to the variance.
        count: The elements within `mask` on all devices. If it is known, it saves an exchange.
        moments: Running statistics with a `mean` and a `var`, to use in place of their own.

    >>> normalize_advantages([0, 2, 99], mask=[True, True, False]).tolist()
    [-1.0, 1.0, 0.0]
    """
    advantages = as_float(advantages)
    if eps_mode not in ("var", "std"):
        raise unknown("eps_mode", eps_mode, ("var", "std"))
    if mask is not None:
        mask = jnp.asarray(mask, bool)
        check_same_shape(advantages=advantages, mask=mask)
    by = moments or moments_of(advantages, mask=mask, axis_name=axis_name, count=count)
    var = by.variance(ddof) if ddof else by.var
    std = safe_sqrt(var + eps) if eps_mode == "var" else safe_sqrt(var) + eps
    result = (advantages - by.mean) / jnp.where(std == 0, 1, std)
    return result if mask is None else jnp.where(mask, result, 0)


def follow_moments(running: Moments, rollout: Moments, momentum: Scalar) -> Moments:
    """Move `running` toward one rollout's mean and unbiased variance.

    `running.count` counts rollouts. After k of them the weight of the next is
    `max(1 / (k + 1), momentum)`: a plain average at first, and then an exponential one.
    """
    count = running.count.add(1)
    weight = jnp.maximum(1 / count.as_float(), momentum)
    return Moments(
        count=count,
        mean=(1 - weight) * running.mean + weight * rollout.mean,
        var=(1 - weight) * running.var + weight * rollout.variance(ddof=1),
    )
