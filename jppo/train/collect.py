"""Stepping vmapped environments for one rollout."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jppo.agent.acting import act, forward, split_values, values_of
from jppo.agent.history import History, first_history
from jppo.agent.learner import Learner
from jppo.core.collectives import axis_index, axis_size, varying
from jppo.core.keys import as_key
from jppo.core.trees import merge_leading, select, split_leading, take, zero_where
from jppo.core.types import PyTree
from jppo.envs import faults
from jppo.envs.base import Env
from jppo.envs.info import read_info, split_key
from jppo.networks.base import REWARD, Inputs, Values
from jppo.train import final_values
from jppo.train.rollout import Rollout, Totals, add_up, breaks, spoiled_steps, sum_info
from jppo.train.state import Collector, State
from jppo.train.trainer import Trainer

# Up to this many bytes for each step, holding a value for all steps beats handling it in the scan.
_SMALL = 256


def start_envs(trainer: Trainer, learner: Learner, key: jax.Array) -> Collector:
    """This device's environments, freshly reset. Each has a key of its own, made from `key`."""
    model, count = trainer.model, trainer.config.num_envs // axis_size(trainer.axis_name)
    indices = axis_index(trainer.axis_name) * count + jnp.arange(count)
    keys = jax.vmap(jax.random.split)(jax.vmap(jax.random.fold_in, (None, 0))(key, indices))
    env_params = trainer.policy(learner).env_params_in_use
    obs, env_state = jax.vmap(model.env.reset, (0, None))(keys[:, 0], env_params)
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
    )
    return varying(collector, trainer.axis_name)


def collect(trainer: Trainer, state: State) -> tuple[State, Rollout]:
    """Take `num_steps` steps in every environment, resetting those that end or blow up."""
    model, axis_name, start = trainer.model, trainer.axis_name, state.collector
    policy, num_steps = trainer.policy(state.learner), trainer.config.num_steps
    key, (action_keys, step_keys, reset_keys) = split_keys(start.key, num_steps)
    noises, get_noise = _draw(model.draw_noise, action_keys)
    resets, get_reset = _resets(model.env, reset_keys, policy.env_params_in_use)
    keeps_final_obs = not model.has_memory and _is_small(take(start.obs, 0))

    def env_step(carry: PyTree, draws: PyTree) -> PyTree:
        (now, resets_used), (noise, step_key, reset) = carry, draws
        decision = act(policy, now.obs, now.history, get_noise(noise))
        step = jax.vmap(model.env.step, (0, 0, 0, None))(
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
        inputs = Inputs(obs=record["obs"], episode_start=record["truncated"])  # flags are unread
        values = split_leading(forward(policy, (), inputs)[1].values, num_steps)
    if keeps_final_obs:
        finals = final_values.of_rollout(policy, finals, record["truncated"])
    state = state.replace(collector=end.replace(key=key))
    return make_rollout(trainer, state, record, values, finals, histories)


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


def _is_small(tree: PyTree) -> bool:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) <= _SMALL


def split_keys(key_data: jax.Array, num_steps: int) -> tuple[jax.Array, list[jax.Array]]:
    """Each environment's next key, and `[T, B]` keys for its actions, steps and resets."""
    keys = jax.vmap(lambda key: jax.random.split(key, 4), out_axes=1)(as_key(key_data))
    per_step = jax.vmap(lambda key: jax.random.split(key, num_steps), out_axes=1)
    return jax.random.key_data(keys[0]), [*jax.vmap(per_step)(keys[1:])]


def _draw(
    draw: Callable[[jax.Array], PyTree], keys: jax.Array
) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """What to scan over for `draw` of each of `[T, B]` keys, and how to finish one step of it.

    A random draw inside the scan costs many small operations for each step. Outside it, it costs
    memory for every step. The results are the same.
    """
    if not _is_small(jax.eval_shape(draw, keys[0, 0])):
        return keys, jax.vmap(draw)
    return jax.vmap(jax.vmap(draw))(keys), lambda drawn: drawn


def _resets(
    env: Env, keys: jax.Array, env_params: PyTree
) -> tuple[PyTree, Callable[[PyTree, jax.Array], PyTree]]:
    """What to scan over for fresh first states, and how to get those of one step.

    The function takes one step's row of the scanned values, and how many resets each environment
    has used in this rollout. Where resets are costly, each environment has a pool of first states,
    and repeats one only once the pool is used up.
    """

    def reset(key: jax.Array) -> PyTree:
        return env.reset(key, env_params)

    if env.steps_per_reset is None:
        drawn, finish = _draw(reset, keys)
        return drawn, lambda row, used: finish(row)
    size, envs = math.ceil(len(keys) / env.steps_per_reset), keys.shape[1]
    pool = jax.vmap(reset)(keys[:size].ravel())
    return None, lambda row, used: take(pool, used % size * envs + jnp.arange(envs))
