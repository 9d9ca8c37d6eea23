"""PPO's loss on one minibatch."""

import jax
import jax.numpy as jnp
from flax import struct

from jppo.core.losses import approx_kl, policy_loss, value_loss
from jppo.core.moments import count_samples
from jppo.core.trees import merge_leading, split_leading
from jppo.core.types import PyTree
from jppo.networks.base import Inputs
from jppo.ppo.acting import forward
from jppo.ppo.context import Context
from jppo.ppo.minibatches import Minibatch
from jppo.ppo.normalizers import normalize_minibatch, normalize_obs
from jppo.ppo.state import Learner


class Predictions(struct.PyTreeNode, kw_only=True):
    """What the current parameters make of a `Minibatch`. Every array is `[N, ...]`.

    `policy` is the network's raw output: logits, or `(mean, log_std)`. `log_probs` are those of
    the minibatch's actions.
    """

    policy: PyTree
    log_probs: jax.Array
    entropy: jax.Array
    values: jax.Array


def ppo_loss(
    ctx: Context, learner: Learner, carry: PyTree, inputs: Inputs, batch: Minibatch
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """This device's share of the mean loss, and of the mean of each diagnostic.

    Summed over devices, the shares are means over the valid samples of the whole minibatch.
    """
    config, hp = ctx.config, learner.hyperparams
    policy, outputs = forward(ctx, learner, carry, inputs)
    log_probs = policy.log_prob(split_leading(batch.actions, ctx.chunk_length)).ravel()
    entropy, values = policy.entropy().ravel(), outputs.value.ravel()
    advantages = normalize_minibatch(ctx, hp, batch.advantages, batch.valid)

    log_ratio = log_probs - batch.log_probs
    if batch.valid is not None:  # on padding the ratio could overflow, and 0 * inf is NaN
        log_ratio = jnp.where(batch.valid, log_ratio, 0)
    terms = {
        "policy_loss": policy_loss(
            log_ratio,
            advantages,
            clip_eps=hp.clip_eps,
            dual_clip=hp.dual_clip,
            dual_clip_positive=config.dual_clip_positive,
        ),
        "value_loss": value_loss(
            values,
            batch.values,
            batch.targets,
            clip_eps=hp.value_clip,
            clip_mode=config.value_clip_mode,
        ),
        "entropy": entropy,
        "approx_kl": approx_kl(log_ratio),
        "clip_fraction": (jnp.abs(jnp.exp(log_ratio) - 1) > hp.clip_eps).astype(log_ratio.dtype),
    }
    loss = terms["policy_loss"] + hp.value_coef * terms["value_loss"] - hp.entropy_coef * entropy

    if ctx.extra_loss is not None:
        batch = batch.replace(obs=normalize_obs(learner, batch.obs), advantages=advantages)
        predictions = Predictions(
            policy=merge_leading(outputs.policy),
            log_probs=log_probs,
            entropy=entropy,
            values=values,
        )
        terms["extra_loss"] = _per_sample(ctx.extra_loss(learner.params, batch, predictions), loss)
        loss = loss + terms["extra_loss"]

    count = count_samples(loss.shape, batch.valid, ctx.axis_name)

    def share(x: jax.Array) -> jax.Array:
        x = x if batch.valid is None else jnp.where(batch.valid[None], x, 0)
        return x.sum(axis=1) / jnp.maximum(count, 1).astype(x.dtype)

    # One reduction for all that is reported. The loss's own is needed only for its gradient.
    terms |= {"loss": loss, "any_valid": jnp.ones_like(loss)}
    return share(loss[None])[0], dict(zip(terms, share(jnp.stack([*terms.values()])), strict=True))


def _per_sample(extra: PyTree, like: jax.Array) -> jax.Array:
    if getattr(extra, "shape", () if isinstance(extra, float | int) else None) not in (
        (),
        like.shape,
    ):
        raise ValueError(
            f"extra_loss must return one number, or one for each of the {len(like)} samples; "
            f"got {jax.tree.map(jnp.shape, extra)}."
        )
    return jnp.broadcast_to(extra, like.shape).astype(like.dtype)
