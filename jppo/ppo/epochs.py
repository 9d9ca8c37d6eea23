"""The gradient steps of one update."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jppo.core.collectives import psum, varying
from jppo.core.trees import select
from jppo.core.types import PyTree, float_dtype
from jppo.ppo.context import Context
from jppo.ppo.loss import ppo_loss
from jppo.ppo.minibatches import Gather
from jppo.ppo.optimizer import clip_by_global_norm
from jppo.ppo.state import Learner

# `target_kl` is what an update aims for. As in Stable-Baselines3, it stops at this multiple.
_KL_MARGIN = 1.5


def run_epochs(
    ctx: Context, learner: Learner, gather: Gather, order: jax.Array, rate: jax.Array
) -> tuple[Learner, dict[str, jax.Array]]:
    """One step for each row of `order`. The metrics are means over the minibatches evaluated."""
    hp = learner.hyperparams
    names = ["policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "grad_norm"]
    names += [] if ctx.extra_loss is None else ["extra_loss"]
    packed, unpack = ctx.optimizer.pack(learner.params)

    def step(carry: PyTree, chunks: jax.Array) -> tuple[PyTree, jax.Array]:
        packed, opt_state, stopped = carry
        minibatch = gather(chunks)

        def loss_of(packed: PyTree) -> tuple[jax.Array, dict[str, jax.Array]]:
            return ppo_loss(ctx, learner.replace(params=unpack(packed)), *minibatch)

        def evaluate(packed: PyTree) -> PyTree:
            shares = jax.grad(loss_of, has_aux=True)(varying(packed, ctx.axis_name))
            return psum(shares, ctx.axis_name)

        grads, report = evaluate(packed)
        loss = report["loss"]
        grads, report["grad_norm"] = clip_by_global_norm(grads, hp.max_grad_norm)

        # Every decision is made from sums over all devices, so all of them make the same one.
        finite = jnp.isfinite(loss) & jnp.isfinite(report["grad_norm"])
        counts = finite & (report["any_valid"] > 0)
        if hp.target_kl is not None:
            stopped = counts & (report["approx_kl"] > _KL_MARGIN * hp.target_kl)
        extra = {"value": loss, "value_fn": functools.partial(_pooled_loss, evaluate)}
        stepped = ctx.optimizer.step(packed, opt_state, grads, rate, hp, **extra)
        packed, opt_state = select(counts & ~stopped, stepped, (packed, opt_state))

        row = [*(jnp.where(counts, report[name], 0) for name in names), counts, ~finite]
        return (packed, opt_state, stopped), jnp.stack([x.astype(float_dtype()) for x in row])

    def step_unless_stopped(carry: PyTree, chunks: jax.Array) -> tuple[PyTree, jax.Array]:
        idle = (carry, jnp.zeros(len(names) + 2, float_dtype()))
        return jax.lax.cond(carry[2], lambda: idle, lambda: step(carry, chunks))

    (packed, opt_state, _), rows = jax.lax.scan(
        step if hp.target_kl is None else step_unless_stopped,
        (packed, learner.opt_state, jnp.array(False)),
        order,
    )
    *sums, counted, skipped = rows.sum(axis=0)
    metrics = {name: total / counted for name, total in zip(names, sums, strict=True)}
    metrics["skipped_updates"] = skipped.astype(jnp.int32)
    return learner.replace(params=unpack(packed), opt_state=opt_state), metrics


def _pooled_loss(evaluate: Callable[[PyTree], PyTree], packed: PyTree) -> jax.Array:
    """For line searches: the loss over all devices, whose gradient is that over all devices."""
    fixed = jax.lax.stop_gradient(packed)
    grads, report = evaluate(fixed)
    return report["loss"] + optax.tree.vdot(grads, optax.tree.sub(packed, fixed))
