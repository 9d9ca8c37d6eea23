"""PPO's advantages and losses, and `Stages`: each place where a method may differ from it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree, Scalar
from jppo.envs.base import Env
from jppo.math import losses
from jppo.math.advantages import gae
from jppo.policy import acting
from jppo.policy.acting import Decision, History, Predictions
from jppo.policy.view import Metrics, split_metrics
from jppo.ppo.agent import Agent
from jppo.ppo.metrics import join_metrics
from jppo.ppo.minibatches import Minibatch
from jppo.ppo.rollout import Rollout
from jppo.ppo.state import State

Advantages = Callable[[Agent, Rollout], tuple[jax.Array, jax.Array]]
Loss = Callable[[Agent, Minibatch, Predictions], Scalar | tuple[Scalar, Metrics]]


def sample(
    agent: Agent, keys: jax.Array, obs: PyTree, history: History, local: PyTree, noise: PyTree
) -> tuple[Decision, PyTree]:
    """Act as the policy's distribution says."""
    return acting.act(agent._policy, obs, history, noise), local


def advantages(agent: Agent, rollout: Rollout) -> tuple[jax.Array, jax.Array]:
    """Generalized advantage estimates, and the critic's targets."""
    rollout = agent.with_return_flags(rollout)
    estimates = gae(
        rewards=rollout.rewards,
        values=rollout.values,
        next_values=rollout.next_values,
        terminated=rollout.terminated,
        truncated=rollout.truncated,
        gamma=agent.hyperparams.gamma,
        gae_lambda=agent.hyperparams.gae_lambda,
        length=agent.config.gae_length,
    )
    return estimates, rollout.values + estimates


def policy_loss(agent: Agent, minibatch: Minibatch, predictions: Predictions) -> jax.Array:
    """The clipped surrogate objective, negated."""
    return losses.policy_loss(
        predictions.log_probs - minibatch.log_probs,
        minibatch.advantages,
        clip_eps=agent.hyperparams.clip_eps,
        dual_clip=agent.hyperparams.dual_clip,
        dual_clip_positive=agent.config.dual_clip_positive,
    )


def value_loss(agent: Agent, minibatch: Minibatch, predictions: Predictions) -> jax.Array:
    """Half the squared error, clipped if `value_clip` is set."""
    return losses.value_loss(
        predictions.values,
        minibatch.values,
        minibatch.targets,
        clip_eps=agent.hyperparams.value_clip,
        clip_mode=agent.config.value_clip_mode,
    )


def total_loss(
    agent: Agent, minibatch: Minibatch, predictions: Predictions
) -> tuple[jax.Array, Metrics]:
    """The loss of each sample of a minibatch, and the terms that are reported."""
    stages, hp = agent._stages, agent.hyperparams
    policy, policy_terms = split_metrics(stages.policy_loss(agent, minibatch, predictions))
    value, value_terms = split_metrics(stages.value_loss(agent, minibatch, predictions))
    bonus, bonus_terms = split_metrics(stages.entropy_bonus(agent, minibatch, predictions))
    total = policy + hp.value_coef * value - hp.entropy_coef * bonus

    log_ratio = predictions.log_probs - minibatch.log_probs
    terms = {
        "policy_loss": policy,
        "value_loss": value_terms.pop("value_loss", value),
        "entropy": predictions.entropy,
        "approx_kl": losses.approx_kl(log_ratio),
        "clip_fraction": (jnp.abs(jnp.exp(log_ratio) - 1) > hp.clip_eps).astype(total.dtype),
    }
    if stages.extra_loss is not None:
        extra, extra_terms = split_metrics(stages.extra_loss(agent, minibatch, predictions))
        total, terms = total + extra, join_metrics(terms, {"extra_loss": extra}, extra_terms)
    return total, join_metrics(terms, policy_terms, value_terms, bonus_terms)


def estimate(stage: Advantages, agent: Agent, rollout: Rollout) -> Rollout:
    """`rollout` with the `advantages` and `targets` of the stage, which are zeros for padding."""
    found, valid = stage(agent, agent.with_return_flags(rollout)), rollout.valid
    estimates, targets = (x if valid is None else jnp.where(valid, x, 0) for x in found)
    return rollout.replace(advantages=estimates, targets=targets)


_with_gae = functools.partial(estimate, advantages)


@dataclass(frozen=True, kw_only=True, eq=False)
class Stages:
    """The defaults are PPO. `jppo.extending` makes others out of an `Algorithm`.

    Attributes:
        init: `(trainer, state, key) -> state`, before the environments start.
        tracked: `columns -> collector.tracked`, for episodes that have just started.
        env: `(trainer, state, index) -> Env`, as this device's environment `index` resets.
        act: Like `sample`. `keys` are those of the environments' step.
        values: `(agent, predictions) -> values` by reward, in place of the critic's own.
        prepare: `(trainer, state, rollout) -> (state, rollout, metrics)`, before all else.
        estimate: `(agent, rollout) -> rollout`, with its advantages and targets.
        value_loss: If it serves several rewards, its metric `value_loss` is the environment's.
        finish: `(trainer, state, rollout, metrics) -> (state, metrics)`, after the epochs.
        needs: What a rollout keeps only on request: "next_obs" and "distribution".
        endless: The further rewards whose return runs on through the end of an episode.
        in_full: Whether `Predictions` have the features, which only an algorithm reads.
    """

    init: Callable[[Any, State, jax.Array], State] = lambda trainer, state, key: state
    tracked: Callable[[int], dict[str, PyTree]] = lambda columns: {}
    env: Callable[[Any, State, Any], Env] = lambda trainer, state, index: trainer.model.env
    act: Callable[..., tuple[Decision, PyTree]] = sample
    values: Callable[[Agent, Predictions], dict[str, jax.Array]] | None = None
    prepare: Callable[..., tuple[State, Rollout, Metrics]] = lambda _, *given: (*given, {})
    estimate: Callable[[Agent, Rollout], Rollout] = _with_gae
    policy_loss: Loss = policy_loss
    value_loss: Loss = value_loss
    entropy_bonus: Loss = lambda agent, minibatch, predictions: predictions.entropy
    extra_loss: Loss | None = None
    finish: Callable[..., tuple[State, Metrics]] = lambda _, state, __, metrics: (state, metrics)
    needs: frozenset[str] = frozenset()
    endless: frozenset[str] = frozenset()
    in_full: bool = False
