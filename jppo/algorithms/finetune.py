"""PPO from a trained actor, after a warm-up in which only the critic learns."""

from __future__ import annotations

import jax
import jax.numpy as jnp

import jppo


def finetune(critic_warmup: float = 0.1) -> jppo.Algorithm:
    """Leave the actor as it is while the critic warms up, and then run PPO.

    Use it with `init_from`. The advantages of a critic that does not fit the actor yet would undo
    what the actor has learned. With `shared_torso`, the critic's steps also move the policy, so a
    KL penalty holds it in place. The optimizer starts afresh after the warm-up, since Adam takes
    far too large steps when gradients begin that have long been 0.

    Args:
        critic_warmup: The part of the run that the warm-up takes. The metric `warming_up` is 1
            during it, and then 0.
    """
    return jppo.Algorithm(
        name="finetune",
        hyperparams={"critic_warmup": critic_warmup},
        ranges={"critic_warmup": (0, 1)},
        init=lambda agent, key: {"was_warming": agent.hyperparams.critic_warmup > 0},
        reset_optimizer=lambda agent: agent.extras["was_warming"] & ~is_warming(agent),
        policy_loss=policy_loss,
        entropy_bonus=lambda agent, _, now: jnp.where(is_warming(agent), 0, now.entropy),
        finish=lambda agent, metrics: {"was_warming": is_warming(agent)},
    )


def is_warming(agent: jppo.Agent) -> jax.Array:
    """Once over, the warm-up stays over, even if a resume makes the run longer."""
    return agent.extras["was_warming"] & (agent.progress < agent.hyperparams.critic_warmup)


def policy_loss(
    agent: jppo.Agent, minibatch: jppo.Minibatch, predictions: jppo.Predictions
) -> tuple[jax.Array, dict[str, jax.Array]]:
    clipped = jppo.algorithms.ppo().policy_loss
    assert clipped is not None
    waiting = jnp.zeros_like(minibatch.log_probs)
    if agent.config.shared_torso:  # the critic's steps move the policy too, so a KL holds it
        log_ratio = predictions.log_probs - minibatch.log_probs
        waiting = jnp.expm1(log_ratio) - log_ratio
    loss = jnp.where(
        is_warming(agent), waiting, jnp.asarray(clipped(agent, minibatch, predictions))
    )
    return loss, {"warming_up": is_warming(agent)}
