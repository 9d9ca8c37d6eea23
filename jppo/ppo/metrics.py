"""The metrics that describe a rollout, each one number over all devices."""

import jax
import jax.numpy as jnp

from jppo.core.collectives import psum
from jppo.core.moments import moments
from jppo.core.types import Scalar, float_dtype
from jppo.ppo.context import Context
from jppo.ppo.rollout import Rollout


def rollout_metrics(
    ctx: Context, rollout: Rollout, targets: jax.Array, value_scale: Scalar
) -> dict[str, jax.Array]:
    """`value_scale` takes the critic's values back to the units of the raw rewards."""
    assert rollout.totals is not None
    ended = rollout.ended
    at_ends = (rollout.totals.episode_return, rollout.totals.episode_length, 1)
    sums = [jnp.where(ended, x, 0).astype(float_dtype()).sum() for x in at_ends]
    returns, lengths, episodes = psum(sums, ctx.axis_name)

    columns = [rollout.values, targets - rollout.values, targets, *rollout.info.values()]
    pooled = moments(
        jnp.stack(columns, axis=-1), sample_axes=2, mask=rollout.valid, axis_name=ctx.axis_name
    )
    unexplained, total = pooled.var[1], pooled.var[2]
    return {
        "episode_return": returns / episodes,
        "episode_length": lengths / episodes,
        "episodes": episodes.astype(jnp.int32),
        "value_mean": pooled.mean[0] * value_scale,
        "explained_variance": jnp.where(total > 0, 1 - unexplained / total, jnp.nan),
        **{f"info/{name}": pooled.mean[3 + i] for i, name in enumerate(rollout.info)},
    }
