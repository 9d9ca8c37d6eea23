"""From the steps that Python has taken to their rollout: the critic's values, and the memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree
from jppo.envs.spaces import PLAYER
from jppo.math.randomness import as_key
from jppo.math.trees import merge_leading, select, split_leading, take, zero_where
from jppo.multiagent import opponents
from jppo.multiagent.sources import stepper_of
from jppo.multiagent.state import Snapshots
from jppo.multiagent.teams import team_rollout
from jppo.multiagent.turns import AgainstPool, InTurns, game_rollout
from jppo.policy import acting
from jppo.policy.acting import History
from jppo.policy.model import Model
from jppo.policy.networks.base import REWARD, Inputs
from jppo.policy.stepping import Envs, Outcome, Stepper
from jppo.ppo import values as critic
from jppo.ppo.agent import Agent
from jppo.ppo.collect import Trajectories, make_rollout, next_values
from jppo.ppo.rollout import Rollout
from jppo.ppo.state import State, with_collector
from jppo.ppo.trainer import Trainer


class Steps(NamedTuple):
    """Those of one rollout, as Python has taken them.

    Attributes:
        record: As that of `Trajectories`, with one more row of observations.
        reset_keys: Against a pool, the data of those that choose the seats of new games.
        key: The collector's for the next rollout.
    """

    record: dict[str, PyTree]
    final_obs: PyTree
    reset_keys: PyTree
    key: jax.Array


def stepper_for(model: Model, agent: Agent | None, pool: Snapshots | None) -> Stepper:
    return AgainstPool(model, agent, pool) if agent and pool else stepper_of(model)


def follow(stepper: Stepper, now: Envs, acted: History, step: PyTree, reset_keys: PyTree) -> Envs:
    """`now` with the histories and the seats that follow from a step's flags and its reward."""
    terminated, truncated, valid, faulty, reward = step
    over, unread = terminated | truncated | ~valid, dict.fromkeys(("step", "final_obs", "info"))
    outcome = Outcome(
        reward=zero_where(faulty, reward),
        terminated=terminated,
        truncated=truncated,
        faulty=faulty,
        over=over,
        notes={"valid": valid},
        **unread,  # type: ignore[arg-type]
    )
    now = now.replace(history=stepper.observe(now.history, now.obs, acted, outcome))
    if reset_keys is None:
        return now
    return stepper.restart(now, over, (now.obs, None), as_key(reset_keys))


def as_rollout(
    resets_late: bool, trainer: Trainer, state: State, taken: Steps
) -> tuple[State, Rollout]:
    """Like a source's `collect`, for the steps that were `taken` from `state`."""
    env, (record, final_obs, reset_keys, key), seen = trainer.model.env, taken, taken.record["obs"]
    record = record | {"obs": take(seen, slice(-1))}
    led_to = select(
        record["terminated"] | record["truncated"], final_obs, take(seen, slice(1, None))
    )
    record["next_obs"] = led_to if "next_obs" in trainer.stages.needs else None
    players = led_to[PLAYER] if env.in_turns else None
    state, steps = _replayed(trainer, state, record, (final_obs, players, reset_keys))
    state = with_collector(state, obs=take(seen, -1), key=key)
    if env.team or env.in_turns:
        return (team_rollout if env.team else game_rollout)(trainer, state, steps)
    if not resets_late:
        steps.record["valid"] = None
    following = next_values(trainer, state, steps)
    for name in trainer.stages.endless if resets_late else ():  # past the step that only resets
        x, valid = following[name], steps.record["valid"]
        following[name] = x.at[:-1].set(jnp.where(valid[1:] | jnp.isnan(x[1:]), x[:-1], x[1:]))
    return make_rollout(trainer, state, steps, following)


def _replayed(
    trainer: Trainer, state: State, record: dict[str, PyTree], more: PyTree
) -> tuple[State, Trajectories]:
    """Like `take_steps`, with each action and its outcome read from the `record`."""
    model, config, start, agent = (
        trainer.model,
        trainer.config,
        state.collector,
        trainer.agent(state),
    )
    pool = state.learner.source and opponents.pool_of(trainer, state)
    policy, stepper = agent._policy, stepper_for(model, agent, pool)
    outcomes = tuple(record[x] for x in ("terminated", "truncated", "valid", "faulty", "rewards"))

    def step(before: Envs, row: PyTree) -> tuple[Envs, PyTree]:
        (obs, action, log_prob), outcome, (final_obs, next_player, reset_keys) = row

        def as_taken(obs: PyTree, history: History, local: None, noise: None) -> PyTree:
            outputs = acting.forward(policy, history.carry, acting.step_inputs(obs, history))[1]
            return acting.as_decision(policy, history, outputs, action, log_prob), local

        now, decision = stepper.decide(before.replace(obs=obs), as_taken, None)
        notes = stepper.notes(now, next_player) if isinstance(stepper, InTurns) else {}
        acted = decision.history
        if config.memory_feedback:  # which a snapshot's decision does not know
            acted = acted.replace(last_action=action)
        now = follow(stepper, now, acted, outcome, reset_keys).replace(obs=None)
        if not model.has_memory:
            return now, (notes, None, None)
        history = stepper.of_actors(now.history, final_obs)
        final = critic.of_final_step(policy, final_obs, history, outcome[1], None)
        return now, (notes, {REWARD: decision.value, **decision.stream_values}, final)

    def chunk(now: Envs, rows: PyTree) -> PyTree:
        after, steps = jax.lax.scan(step, now, rows)
        return after, (steps, now.history if model.has_memory else None)

    end = Envs(env_state=None, obs=None, history=start.history, source=start.source)
    notes, values, finals, history = {}, {}, {}, None
    if record["log_probs"] is None:  # NumPy has acted
        inputs = Inputs(obs=record["obs"], episode_start=record["valid"])
        distribution, outputs = acting.forward(policy, (), inputs)
        log_probs = distribution.log_prob(merge_leading(record["actions"]))
        log_probs, values = split_leading((log_probs, outputs.values), config.num_steps)
        record = record | {"log_probs": log_probs}
    if model.has_memory or model.env.in_turns:
        rows = tuple(record[x] for x in ("obs", "actions", "log_probs")), outcomes, more
        chunks = config.num_steps // (config.chunk_length or config.num_steps)
        end, (steps, history) = jax.lax.scan(chunk, end, split_leading(rows, chunks))
        notes, remembered, finals = merge_leading(steps)
        values = remembered or values
    else:
        end = follow(stepper, end, end.history, take(outcomes, -1), None)
    if not model.has_memory:
        values = values or critic.of_steps(policy, record["obs"], config.num_minibatches)
        finals = critic.of_final_steps(policy, more[0], record["truncated"])
    state = with_collector(state, history=end.history, source=end.source)
    return state, Trajectories(record | notes, values, finals, history)
