"""The rollout: stepping vmapped environments under the policy."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree
from jppo.envs.info import read_info, split_key
from jppo.math.collectives import varying
from jppo.math.statistics import sum_episodes
from jppo.math.trees import merge_leading, split_leading, take
from jppo.policy.acting import History, first_history, split_values, values_of
from jppo.policy.networks.base import REWARD, Values
from jppo.policy.stepping import Stepper
from jppo.ppo import values as critic
from jppo.ppo.draws import draw_resets, draw_rollout, is_small
from jppo.ppo.rollout import Rollout, Totals, add_up, breaks, spoiled_steps
from jppo.ppo.state import State, with_collector
from jppo.ppo.trainer import Trainer


class Trajectories(NamedTuple):
    """The `[T, B]` steps as they were taken.

    Attributes:
        record: Fields of a `Rollout`, which steps were `faulty`, and the `notes` of the stepper.
        finals: The values of the final observations. They need be right only where truncated.
        history: With a memory, that from before each chunk.
    """

    record: dict[str, PyTree]
    values: Values
    finals: Values
    history: History | None


def start_envs(
    trainer: Trainer, state: State, keys: jax.Array, stepper: Stepper | None = None
) -> State:
    """Reset this device's environments, and all that follows their episodes."""
    model, env_params = trainer.model, trainer.policy(state.learner).env_params_in_use
    env_at = functools.partial(trainer.stages.env, trainer, state)
    obs, env_state = jax.vmap(lambda key, i: env_at(i).reset(key, env_params))(
        keys, jnp.arange(len(keys))
    )
    if state.collector.env_state is not None and (carry_over := env_at(0).carry_over):
        env_state = jax.vmap(carry_over)(state.collector.env_state, env_state)
    obs, source = (stepper or Stepper(model)).start(obs)
    history = first_history(model, columns := len(keys) * model.env.num_agents)
    totals, tracked = Totals.zeros(history.episode_start), trainer.stages.tracked(columns)
    if summed := [key for key in trainer.info_keys if split_key(key)[1] == "sum"]:
        tracked["info"] = dict.fromkeys(summed, totals.episode_return)
    started = {"env_state": env_state, "obs": obs, "history": history, "source": source}
    collector = state.collector.replace(**started, totals=totals, tracked=tracked)
    return state.replace(collector=varying(collector, trainer.axis_name))


def collect(trainer: Trainer, state: State) -> tuple[State, Rollout]:
    state, steps = take_steps(trainer, state, Stepper(trainer.model))
    return make_rollout(trainer, state, steps)


def take_steps(trainer: Trainer, state: State, stepper: Stepper) -> tuple[State, Trajectories]:
    """Take `num_steps` steps in every environment, resetting those that end or blow up."""
    model, config, stages, axis_name = (
        trainer.model,
        trainer.config,
        trainer.stages,
        trainer.axis_name,
    )
    agent, start = trainer.agent(state), state.collector
    policy, env_at = agent._policy, functools.partial(stages.env, trainer, state)
    env, env_params = env_at(0), policy.env_params_in_use
    key, step_keys, reset_keys, noises, get_noise = draw_rollout(model, start.key, config.num_steps)
    resets, get_reset = draw_resets(env_at, reset_keys, env_params)
    keeps_final_obs = not model.has_memory and is_small(take(start.obs, 0))

    def step(carry: PyTree, draws: PyTree) -> PyTree:
        (before, resets_used), (noise, step_key, reset_key, reset) = carry, draws
        choose = functools.partial(stages.act, agent, step_key)
        now, decision = stepper.decide(before, choose, get_noise(noise))
        now, outcome = stepper.step(now, decision, env, env_params, step_key)
        record = {
            "obs": before.obs,
            "actions": decision.action,
            "log_probs": decision.log_prob,
            "extras": decision.extras,
            "rewards": outcome.reward,
            # One store, and not three.
            "flags": outcome.terminated + 2 * outcome.truncated + 4 * outcome.faulty,
            "info": read_info(outcome.info, trainer.info_keys) if trainer.info_keys else {},
            "next_obs": outcome.final_obs if "next_obs" in stages.needs else None,
            **outcome.notes,
        }
        # A critic without memory runs after the scan, once over the whole rollout.
        values = {REWARD: decision.value, **decision.stream_values} if model.has_memory else None
        final = outcome.final_obs
        if not keeps_final_obs:
            history = stepper.of_actors(now.history, final)
            final = critic.of_final_step(policy, final, history, outcome.truncated, axis_name)

        restarts = outcome.over
        if outcome.step.reset_obs is not None:  # the environment has reset itself
            now, restarts = now.replace(obs=outcome.step.reset_obs), outcome.faulty
        first = get_reset(reset, resets_used, restarts, now.env_state)
        now = stepper.restart(now, restarts, first, reset_key)
        return varying((now, resets_used + restarts), axis_name), (record, values, final)

    def chunk(carry: PyTree, draws: PyTree) -> PyTree:
        after, steps = jax.lax.scan(step, carry, draws)
        return after, (steps, carry[0].history if model.has_memory else None)

    chunks = config.num_steps // (config.chunk_length or config.num_steps)
    draws = split_leading((noises, step_keys, reset_keys, resets), chunks)
    first = varying((start, jnp.zeros(len(start.key), int)), axis_name)
    (end, _), (steps, history) = jax.lax.scan(chunk, first, draws)
    record, values, finals = merge_leading(steps)
    flags = record.pop("flags")
    record |= {"terminated": flags & 1 > 0, "truncated": flags & 2 > 0, "faulty": flags & 4 > 0}

    if not model.has_memory:
        values = critic.of_steps(policy, record["obs"], config.num_minibatches)
    if keeps_final_obs:
        finals = critic.of_final_steps(policy, finals, record["truncated"])
    return state.replace(collector=end.replace(key=key)), Trajectories(
        record, values, finals, history
    )


def next_values(trainer: Trainer, state: State, steps: Trajectories) -> Values:
    """The values of what each of the steps, which led to `state`, is followed by."""
    record, end, found = steps.record, state.collector, {}
    last = values_of(trainer.agent(state)._policy, end.obs, end.history)
    for name, value in steps.values.items():
        following = jnp.concatenate([value[1:], last[name][None]])
        if name in trainer.stages.endless:
            if (valid := record.get("valid")) is not None:  # padding has no value
                following = following.at[:-1].set(jnp.where(valid[1:], value[1:], value[:-1]))
            found[name] = _unless_nan(following, value)  # a reset may give NaN
        else:
            bootstrap = jnp.where(record["truncated"], steps.finals[name], following)
            found[name] = jnp.where(record["terminated"], 0, bootstrap)
    return found


def make_rollout(
    trainer: Trainer,
    state: State,
    steps: Trajectories,
    following: Values | None = None,
    **fields: PyTree,
) -> tuple[State, Rollout]:
    """The rollout of the `steps` that led to `state`, and the state with their totals.

    A source may give its own `next_values` as `following`, and further `fields` of the rollout.
    """
    agent, end, record = trainer.agent(state), state.collector, steps.record
    fields |= {name: x for name, x in record.items() if name in Rollout.__dataclass_fields__}
    if fields.get("next_obs") is not None:  # after a termination it may be anything
        fields["next_obs"] = jax.tree.map(_unless_nan, record["next_obs"], record["obs"])
    following = following or next_values(trainer, state, steps)
    fields["values"], fields["stream_values"] = split_values(steps.values)
    fields["next_values"], fields["stream_next_values"] = split_values(following)
    rollout = Rollout(history=steps.history, **fields)
    if rollout.dropped is None:
        rollout = rollout.replace(dropped=spoiled_steps(record["faulty"], rollout.ended))

    ends, gamma, tracked = breaks(rollout), agent.hyperparams.gamma, dict(end.tracked)
    totals, so_far = add_up(end.totals, rollout.rewards, ends, gamma, rollout._waiting)
    if start := tracked.get("info"):
        tracked["info"], _, sums = sum_episodes(start, {n: rollout.info[n] for n in start}, ends)
        rollout = rollout.replace(info=rollout.info | sums)
    if "distribution" in trainer.stages.needs and not trainer.model.network.has_own_distribution:
        rollout = rollout.replace(distribution=agent.predict(agent.params, rollout).distribution)
    return with_collector(state, totals=totals, tracked=tracked), rollout.replace(totals=so_far)


def _unless_nan(x: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x), other, x) if jnp.issubdtype(x.dtype, jnp.floating) else x
