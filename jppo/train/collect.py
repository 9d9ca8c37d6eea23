"""Stepping vmapped environments for one rollout."""

import math

import jax
import jax.numpy as jnp

from jppo.agent.acting import act, forward, split_values, values_of
from jppo.agent.history import History, first_history
from jppo.agent.learner import Learner
from jppo.agent.policy import Policy
from jppo.core.collectives import axis_index, axis_size, varying
from jppo.core.trees import merge_leading, select, split_leading, take, zero_where
from jppo.core.types import PyTree
from jppo.envs import faults
from jppo.envs.info import read_info, split_key
from jppo.networks.base import REWARD, Inputs, Values
from jppo.train import final_values
from jppo.train.conditions import check_drawn, training_env
from jppo.train.draws import draw_resets, draw_rollout, is_small
from jppo.train.references import first_histories
from jppo.train.rollout import Rollout, Totals, add_up, breaks, spoiled_steps, sum_info
from jppo.train.state import Collector, State
from jppo.train.trainer import Trainer, at_its_precision

_LARGE = 4096  # samples on one device


def start_envs(trainer: Trainer, learner: Learner, keys: jax.Array) -> Collector:
    """This device's environments, freshly reset. Each of all the envs has two of the `keys`."""
    model, count = trainer.model, trainer.config.num_envs // axis_size(trainer.axis_name)
    keys = keys.reshape(-1, count, 2)[axis_index(trainer.axis_name)]
    env, env_params = training_env(trainer, learner), trainer.policy(learner).env_params_in_use
    obs, env_state = jax.vmap(env.reset, (0, None))(keys[:, 0], env_params)
    check_drawn(model.env, env_state)
    history = first_history(model, count)
    totals = Totals.zeros(history.episode_start)
    summed = [key for key in trainer.info_keys if split_key(key)[1] == "sum"]
    collector = Collector(
        env_state=env_state,
        obs=obs,
        history=history,
        totals=totals,
        key=jax.random.key_data(keys[:, 1]),
        stream_totals=dict.fromkeys(trainer.algorithm.streams, totals) or None,
        info_sums=dict.fromkeys(summed, totals.episode_return) or None,
        reference_histories=first_histories(trainer.algorithm.references, count),
    )
    return varying(collector, trainer.axis_name)


@at_its_precision
def collect(trainer: Trainer, state: State) -> tuple[State, Rollout]:
    """Take `num_steps` steps in every environment, resetting those that end or blow up."""
    model, axis_name, start = trainer.model, trainer.axis_name, state.collector
    policy, num_steps = trainer.policy(state.learner)._tuned(), trainer.config.num_steps
    key, step_keys, reset_keys, noises, get_noise = draw_rollout(model, start.key, num_steps)
    env = training_env(trainer, state.learner)
    resets, get_reset = draw_resets(env, reset_keys, policy.env_params_in_use)
    keeps_final_obs = not model.has_memory and is_small(take(start.obs, 0))

    def env_step(carry: PyTree, draws: PyTree) -> PyTree:
        (now, resets_used), (noise, step_key, reset) = carry, draws
        decision = act(policy, now.obs, now.history, get_noise(noise))
        step = jax.vmap(env.step, (0, 0, 0, None))(
            step_key, now.env_state, decision.env_action, policy.env_params_in_use
        )
        faulty = faults.is_faulty(now.obs, step.reward, step.terminated, step.obs, model.allows_inf)
        step = step.replace(
            reward=zero_where(faulty, step.reward), truncated=step.truncated | faulty
        )
        ended, fresh = step.terminated | step.truncated, get_reset(reset, resets_used)
        if step.reset_obs is None:
            obs, env_state = select(ended, fresh, (step.obs, step.state))
        else:
            obs, env_state = select(faulty, fresh, (step.reset_obs, step.state))
        history = decision.history.observe(reward=step.reward, ended=ended)
        history = history.replace(carry=zero_where(faulty, history.carry))

        record = {
            "obs": now.obs,
            "actions": decision.action,
            "log_probs": decision.log_prob,
            "rewards": step.reward,
            "flags": step.terminated + 2 * step.truncated + 4 * faulty,  # one store, and not three
            "info": read_info(step.info, trainer.info_keys),
            "next_obs": step.obs if "next_obs" in trainer.algorithm.needs else None,
        }
        # A critic without memory runs after the scan, once over the whole rollout.
        values = {REWARD: decision.value, **decision.stream_values} if model.has_memory else None
        final = step.obs
        if not keeps_final_obs:
            final = final_values.of_one_step(policy, final, history, step.truncated, axis_name)
        after = now.replace(env_state=env_state, obs=obs, history=history)
        return varying((after, resets_used + ended), axis_name), (record, values, final)

    def chunk(carry: PyTree, draws: PyTree) -> PyTree:
        after, steps = jax.lax.scan(env_step, carry, draws)
        return after, (steps, carry[0].history if model.has_memory else None)

    chunks = num_steps // trainer.chunk_length if model.has_memory else 1
    draws = split_leading((noises, step_keys, resets), chunks)
    first = varying((start, jnp.zeros_like(start.totals.episode_length)), axis_name)
    (end, _), (steps, histories) = jax.lax.scan(chunk, first, draws)
    record, values, finals = merge_leading(steps)
    flags = record.pop("flags")
    record |= {"terminated": flags & 1 > 0, "truncated": flags & 2 > 0, "faulty": flags & 4 > 0}

    if not model.has_memory:
        values = _critic_values(trainer, policy, record["obs"])
    if keeps_final_obs:
        finals = final_values.of_rollout(policy, finals, record["truncated"])
    state = state.replace(collector=end.replace(key=key))
    return make_rollout(trainer, state, record, values, finals, histories)


def _critic_values(trainer: Trainer, policy: Policy, obs: PyTree) -> Values:
    """Without memory: the values of `[T, B]` observations.

    A large rollout is done in parts no smaller than a minibatch, which saves memory and stays in
    the cache.
    """
    steps, envs = jax.tree.leaves(obs)[0].shape[:2]
    parts = math.gcd(steps, trainer.config.num_minibatches) if steps * envs >= _LARGE else 1

    def values(obs: PyTree) -> Values:
        unread = jnp.zeros((steps // parts, envs), bool)
        found = forward(policy, (), Inputs(obs=obs, episode_start=unread))[1].values
        return split_leading(found, len(unread))

    return (
        values(obs) if parts == 1 else merge_leading(jax.lax.map(values, split_leading(obs, parts)))
    )


def make_rollout(
    trainer: Trainer,
    state: State,
    record: dict[str, PyTree],
    values: Values,
    finals: Values,
    history: History | None,
) -> tuple[State, Rollout]:
    """The rollout of the steps in `record`, which led to `state`, and the state with their totals.

    `finals` are the values of the final observations, and need be right only where truncated.
    Besides the rollout's fields, `record` says which steps were `faulty`.
    """
    record = dict(record)
    faulty, ended = record.pop("faulty"), record["terminated"] | record["truncated"]
    if record.get("next_obs") is not None:  # after a termination it may be anything
        record["next_obs"] = jax.tree.map(_or_if_nan, record["next_obs"], record["obs"])
    agent, end, streams = trainer.agent(state.learner), state.collector, trainer.algorithm.streams
    last, next_values = values_of(agent._policy, end.obs, end.history), {}
    for name, value in values.items():
        following = jnp.concatenate([value[1:], last[name][None]])
        if name == REWARD or streams[name].episodic:
            bootstrap = jnp.where(record["truncated"], finals[name], following)
            following = jnp.where(record["terminated"], 0, bootstrap)
        else:
            if (valid := record.get("valid")) is not None:  # skip a step that only resets
                later = jnp.where(valid[1:], following[:-1], following[1:])
                following = following.at[:-1].set(later)
            following = _or_if_nan(following, value)  # a reset may give NaN
        next_values[name] = following

    values_now, stream_values = split_values(values)
    values_next, stream_next_values = split_values(next_values)
    rollout = Rollout(
        **record,
        values=values_now,
        next_values=values_next,
        stream_values=stream_values,
        stream_next_values=stream_next_values,
        history=history,
        dropped=spoiled_steps(faulty, ended),
    )
    totals, each = add_up(end.totals, rollout.rewards, breaks(rollout), agent.hyperparams.gamma)
    if end.info_sums is not None:
        sums, running = sum_info(end.info_sums, rollout)
        end, rollout = end.replace(info_sums=sums), rollout.replace(info=rollout.info | running)
    if "distribution" in trainer.algorithm.needs and not trainer.model.network.has_own_distribution:
        rollout = rollout.replace(distribution=agent.predict(agent.params, rollout).distribution)
    return state.replace(collector=end.replace(totals=totals)), rollout.replace(totals=each)


def _or_if_nan(x: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x), other, x) if jnp.issubdtype(x.dtype, jnp.floating) else x
