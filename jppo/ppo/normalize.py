"""Normalizing a rollout's rewards and advantages, and updating the running statistics from it."""

import dataclasses

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree, Scalar
from jppo.config.model import ANCHORED
from jppo.envs.sequences import item_flags
from jppo.math.advantages import follow_moments, normalize_advantages
from jppo.math.statistics import Moments
from jppo.math.trees import all_finite, select, take
from jppo.policy.normalization import (
    Statistics,
    empty_obs_moments,
    reward_scale,
    with_batch,
    without_glitches,
)
from jppo.ppo.agent import Agent
from jppo.ppo.minibatches import Minibatch
from jppo.ppo.rollout import Rollout, Totals, add_up, breaks
from jppo.ppo.state import State, with_collector, with_learner
from jppo.ppo.trainer import Trainer


def empty_statistics(trainer: Trainer) -> Statistics:
    config, model = trainer.config, trainer.model
    return Statistics(
        obs=empty_obs_moments(model.env.observation_space, model.config),
        returns=Moments.empty() if config.normalize_reward else None,
        advantages=Moments.empty() if config.advantage_norm == "running" else None,
    )


def of_rollout(
    agent: Agent, running: Moments | None, rollout: Rollout
) -> tuple[Moments | None, Rollout]:
    """The next `running` moments, and `rollout` with its advantages as the epochs take them."""
    mode, advantages = agent.config.advantage_norm, rollout.advantages
    assert advantages is not None
    if mode == "minibatch":
        return running, rollout
    by = None
    if running is not None:
        assert agent.hyperparams.advantage_momentum is not None
        pooled = agent._moments(advantages)
        by = follow_moments(running, pooled, agent.hyperparams.advantage_momentum)
        running = select(pooled.count.low > 1, by, running)
    return running, rollout.replace(advantages=_normalized(agent, advantages, by))


def of_minibatch(agent: Agent, minibatch: Minibatch) -> Minibatch:
    if agent.config.advantage_norm != "minibatch":
        return minibatch
    return minibatch.replace(advantages=_normalized(agent, minibatch.advantages))


def _normalized(agent: Agent, advantages: jax.Array, by: Moments | None = None) -> jax.Array:
    config, hp = agent.config, agent.hyperparams
    if hp.advantage_eps is not None:  # which is None under advantage_norm="none"
        normalized = normalize_advantages(
            advantages,
            axis_name=agent._axis_name,
            mask=agent._valid,
            count=agent._count,
            moments=by,
            ddof=config.advantage_ddof,
            eps=hp.advantage_eps,
            eps_mode=config.advantage_eps_mode,
        )
        # A mask may leave a single sample, which would become 0.
        advantages = jnp.where(agent._count > 1, normalized, advantages)
    limit = hp.advantage_clip
    return advantages if limit is None else jnp.clip(advantages, -limit, limit)


def scale_rewards(
    agent: Agent, state: State, raw: Rollout, rollout: Rollout
) -> tuple[Agent, State, Rollout]:
    """Divide the rewards by the running spread of their discounted return, this rollout included.

    They are then multiplied by `reward_scale`, and clipped at `reward_clip`. The returns are summed
    from the rewards as they are now, since a user may have changed them, over the episodes of the
    `raw` rollout. If that continues the collector's, the collector takes the sums on.
    """
    assert rollout.totals is not None
    hp, statistics, ends = agent.hyperparams, state.learner.statistics, breaks(raw)
    first, last = take(rollout.totals, 0), take(rollout.totals, -1)
    rewards, returns, end = divide_by_spread(
        agent, rollout.rewards, statistics.returns, first, ends, hp.gamma, raw._waiting
    )
    if hp.reward_scale is not None:
        rewards = hp.reward_scale * rewards
    if hp.reward_clip is not None:
        rewards = jnp.clip(rewards, -hp.reward_clip, hp.reward_clip)
    if raw._continues and returns is not None:
        totals = state.collector.totals
        is_latest = totals.episode_length == jnp.where(ends[-1], 0, last.episode_length)
        discounted = jnp.where(is_latest, end.discounted, totals.discounted)
        state = with_collector(state, totals=totals.replace(discounted=discounted))
    state = with_learner(state, statistics=statistics.replace(returns=returns))
    return dataclasses.replace(agent, _returns=returns), state, rollout.replace(rewards=rewards)


def divide_by_spread(
    agent: Agent,
    rewards: jax.Array,
    returns: Moments | None,
    start: Totals,
    ends: jax.Array,
    gamma: Scalar,
    waiting: jax.Array | None,
) -> tuple[jax.Array, Moments | None, Totals]:
    """The scaled rewards, the new moments of the `returns`, and the totals to go on from."""
    end, so_far = add_up(start, rewards, ends, gamma, waiting)
    returns = returns and returns.merge(agent._moments(gamma * so_far.discounted + rewards))
    return rewards / reward_scale(returns), returns, end


def add_observations(agent: Agent, statistics: Statistics, obs: PyTree) -> Statistics:
    is_anchored = agent.config.normalize_obs == ANCHORED

    def add(x: jax.Array, seen: Moments | None, is_item: jax.Array | None) -> Moments | None:
        is_clipped, pool = agent.hyperparams.obs_clip is not None, agent._over_items(is_item)
        if seen is None:
            return None
        x = without_glitches(x, seen, pool.mean, is_clipped, is_anchored)
        return with_batch(seen, pool._moments(x), is_anchored)

    if statistics.obs is None:
        return statistics
    return statistics.replace(obs=jax.tree.map(add, obs, statistics.obs, item_flags(obs)))


def accept(is_sound: jax.Array, new: Statistics, old: Statistics) -> Statistics:
    """Each of the `new` moments, if the update `is_sound` and they are finite."""
    return jax.tree.map(
        lambda a, b: select(is_sound & all_finite(a), a, b),
        new,
        old,
        is_leaf=lambda x: isinstance(x, Moments),
    )
