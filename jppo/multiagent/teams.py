"""Agents that act at once. Each has a column, and those of one environment lie side by side."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree
from jppo.envs.base import Env
from jppo.envs.boundary import is_faulty
from jppo.envs.team import Joint
from jppo.math.collectives import varying
from jppo.math.trees import merge_leading, select, split_leading, zero_where
from jppo.multiagent import late_pay
from jppo.multiagent.episodes import no_sums, total_episodes
from jppo.multiagent.state import TeamState, no_open_moves
from jppo.policy.acting import Decision, History
from jppo.policy.model import Model
from jppo.policy.stepping import Envs, Outcome, Stepper
from jppo.ppo.collect import Trajectories, make_rollout, start_envs, take_steps
from jppo.ppo.minibatches import deal_at_random
from jppo.ppo.rollout import Rollout
from jppo.ppo.state import State, with_collector
from jppo.ppo.train import learn
from jppo.ppo.trainer import Source, Trainer


class AtOnce(Stepper):
    """An agent is present from the reset, or from when it joins, until its own episode ends.

    The note `valid` marks the agents that were present. A team may pay the others too.
    """

    def start(self, obs: Joint) -> tuple[PyTree, TeamState]:
        everyone = jnp.ones(jax.tree.leaves(obs.obs)[0].shape[:2], bool)
        present = (everyone if obs.present is None else obs.present).ravel()
        return self._view(obs, present), TeamState(present=present)

    def step(
        self, now: Envs, decision: Decision, env: Env, env_params: PyTree, keys: jax.Array
    ) -> tuple[Envs, Outcome]:
        assert env.team is not None
        present, actions = now.source.present, self._by_env(decision.env_action)
        step = jax.vmap(env.step, (0, 0, 0, None))(keys, now.env_state, actions, env_params)
        reward, terminated, truncated, info, stays = merge_leading(
            (step.reward, step.terminated, step.truncated, step.info, step.obs.present)
        )
        stays = (present if stays is None else stays) & ~(terminated | truncated)
        truncated = present & truncated
        terminated = present & (terminated | ~(stays | truncated))  # also if it has just left
        obs = self._view(step.obs, stays | (truncated & ~terminated))

        has_fault = is_faulty(now.obs, reward, terminated, obs, self.model.allows_inf)
        is_spoiled = self._by_env(present & has_fault).any(axis=1)
        goes_on = self._by_env(stays).any(axis=1)
        if step.obs.goes_on is not None:
            goes_on |= step.obs.goes_on
        is_sound, over = self.for_columns(~is_spoiled), is_spoiled | ~goes_on
        is_paid = present | jnp.isfinite(reward) if env.team.pays_absent else present
        faulty = present & ~is_sound
        outcome = Outcome(
            step=step,
            final_obs=obs,
            reward=zero_where(~(is_paid & is_sound), reward),
            terminated=terminated,
            truncated=truncated | faulty,
            faulty=faulty,
            info=info,
            over=over,
            notes={"valid": present, "over": over},
        )
        history = self.observe(now.history, now.obs, decision.history, outcome)
        source = now.source.replace(present=stays & is_sound)
        return now.replace(env_state=step.state, obs=obs, history=history, source=source), outcome

    def observe(self, history: History, obs: PyTree, acted: History, outcome: Outcome) -> History:
        ended = outcome.terminated | outcome.truncated | ~outcome.notes["valid"]
        history = acted.observe(reward=outcome.reward, ended=ended)
        return history.replace(carry=zero_where(outcome.faulty, history.carry))

    def restart(self, now: Envs, flags: jax.Array, first: PyTree, keys: jax.Array) -> Envs:
        obs, team = self.start(first[0])
        obs, present = select(
            self.for_columns(flags), (obs, team.present), (now.obs, now.source.present)
        )
        env_state = select(flags, first[1], now.env_state)
        return now.replace(obs=obs, env_state=env_state, source=now.source.replace(present=present))

    def for_columns(self, flags: jax.Array) -> jax.Array:
        """A flag of each environment, for each of its agents."""
        return jnp.repeat(flags, self.model.env.num_agents)

    def _by_env(self, columns: PyTree) -> PyTree:
        count = len(jax.tree.leaves(columns)[0]) // self.model.env.num_agents
        return split_leading(columns, count)

    def _view(self, joint: Joint, visible: jax.Array) -> PyTree:
        assert self.model.env.team is not None
        return merge_leading(self.model.env.team.view(joint, self._by_env(visible)))


def source(stepper: Callable[[Model], AtOnce]) -> Source:
    return Source(functools.partial(_start, stepper), functools.partial(_collect, stepper), learn)


def _start(
    stepper: Callable[[Model], AtOnce], trainer: Trainer, state: State, keys: jax.Array
) -> State:
    state, team = start_envs(trainer, state, keys, stepper(trainer.model)), trainer.model.env.team
    assert team is not None
    own = state.collector.source.replace(episode_sums=no_sums(trainer, len(keys)))
    if team.pays_absent:
        moves = no_open_moves(trainer, state)
        own = own.replace(open_moves=moves.replace(discount=moves.paid))
    return with_collector(state, source=varying(own, trainer.axis_name))


def _collect(
    stepper: Callable[[Model], AtOnce], trainer: Trainer, state: State
) -> tuple[State, Rollout]:
    return team_rollout(trainer, *take_steps(trainer, state, stepper(trainer.model)))


def team_rollout(trainer: Trainer, state: State, steps: Trajectories) -> tuple[State, Rollout]:
    """`make_rollout`, for steps whose record says when an episode was `over` for everyone."""
    own, team = state.collector.source, trainer.model.env.team
    sums, totals = total_episodes(own.episode_sums, steps.record, team)
    # Absent agents are too few to be worth dealing evenly.
    fields: PyTree = {"_sums": totals, "_deal": deal_at_random}
    if own.open_moves is not None:
        steps, open_moves, fields["_waiting"] = late_pay.settle(trainer, state, steps)
        own = own.replace(open_moves=open_moves)
    state = with_collector(state, source=own.replace(episode_sums=sums))
    return make_rollout(trainer, state, steps, **fields)
