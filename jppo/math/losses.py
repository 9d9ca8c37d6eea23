"""PPO's losses, per sample, so that the caller chooses the mask and the mean."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jppo.base.errors import InputError
from jppo.base.names import CLIP_MODES, unknown
from jppo.base.types import Scalar, as_float
from jppo.math.trees import check_same_shape


def policy_loss(
    log_ratio: ArrayLike,
    advantages: ArrayLike,
    *,
    clip_eps: Scalar,
    dual_clip: Scalar | None = None,
    dual_clip_positive: bool = False,
) -> jax.Array:
    """The clipped surrogate loss (Schulman et al., 2017), with `r = exp(log_ratio)`:

        -S, where S = min(r * A, clip(r, 1 - clip_eps, 1 + clip_eps) * A)

    With `dual_clip` c > 1 (Ye et al., 2020) it is `-max(S, c * A)` where A < 0.
    `dual_clip_positive` applies that bound where A > 0 too, which leaves those samples with no
    gradient. It is there to reproduce code that does so.

    >>> policy_loss([0.0, 9.0], [1.0, -1.0], clip_eps=0.2, dual_clip=5.0).tolist()
    [-1.0, 5.0]
    """
    log_ratio, advantages = as_float(log_ratio), as_float(advantages)
    check_same_shape(log_ratio=log_ratio, advantages=advantages)
    if dual_clip is None and dual_clip_positive:
        raise InputError("dual_clip_positive needs dual_clip: set that to a number above 1.")
    if isinstance(dual_clip, int | float) and not dual_clip > 1:
        raise InputError(f"dual_clip must be above 1, or None for off; got {dual_clip}.")

    ratio = jnp.exp(log_ratio)
    clipped = _clamp(ratio, 1 - clip_eps, 1 + clip_eps)
    surrogate = jnp.minimum(ratio * advantages, clipped * advantages)
    if dual_clip is None:
        return -surrogate
    bounded = jnp.maximum(surrogate, dual_clip * advantages)
    return -jnp.where(dual_clip_positive | (advantages < 0), bounded, surrogate)


def value_loss(
    values: ArrayLike,
    old_values: ArrayLike,
    targets: ArrayLike,
    *,
    clip_eps: Scalar | None = None,
    clip_mode: str = "max",
) -> jax.Array:
    """`(V - R)**2 / 2`, or with `clip_eps` the larger of that and the same for a clipped value:

        V_clipped = V_old + clip(V - V_old, -clip_eps, clip_eps)

    `clip_mode="min"` takes the smaller one, and `"clipped"` always the clipped one. They are there
    to reproduce code that does so.

    >>> value_loss([1.0], [0.0], [1.0], clip_eps=0.5).tolist()
    [0.125]
    """
    values, old_values, targets = as_float(values), as_float(old_values), as_float(targets)
    check_same_shape(values=values, old_values=old_values, targets=targets)
    if clip_mode not in CLIP_MODES:
        raise unknown("clip_mode", clip_mode, CLIP_MODES)

    error = (values - targets) ** 2
    if clip_eps is None:
        return 0.5 * error
    clipped = old_values + _clamp(values - old_values, -clip_eps, clip_eps)
    if clip_mode == "clipped":
        return 0.5 * (clipped - targets) ** 2
    choose = jnp.maximum if clip_mode == "max" else jnp.minimum
    return 0.5 * choose(error, (clipped - targets) ** 2)


def approx_kl(log_ratio: jax.Array) -> jax.Array:
    """`r - 1 - log r`: never negative, and its mean estimates KL(old policy, new policy)."""
    return jnp.expm1(log_ratio) - log_ratio  # `exp - 1` rounds to noise for a ratio near 1


def _clamp(x: jax.Array, low: Scalar, high: Scalar) -> jax.Array:
    """A clip with gradient 1 on the bounds, as in torch. `jnp.clip` has 0.5 there."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))
