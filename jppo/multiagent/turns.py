"""Games of turns. The policy's one column is whoever is to move, and each seat has its own history.

A rollout has a column for each seat, which `seats.py` sorts the moves into.
"""

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree
from jppo.envs.base import Env
from jppo.envs.spaces import PLAYER
from jppo.math.collectives import varying
from jppo.math.randomness import chosen_first
from jppo.math.trees import select, take, zero_where
from jppo.multiagent import opponents
from jppo.multiagent.episodes import no_sums, total_episodes
from jppo.multiagent.seats import by_seat
from jppo.multiagent.state import GameState, Snapshots, no_open_moves
from jppo.policy.acting import Decision, History, values_of
from jppo.policy.model import Model
from jppo.policy.stepping import Choose, Envs, Outcome, Stepper
from jppo.ppo.agent import Agent
from jppo.ppo.collect import Trajectories, make_rollout, start_envs, take_steps
from jppo.ppo.minibatches import deal_at_random, deal_evenly, valid_steps
from jppo.ppo.rollout import Rollout
from jppo.ppo.state import State, with_collector
from jppo.ppo.train import learn
from jppo.ppo.trainer import Source, Trainer


class InTurns(Stepper):
    """A seat's `last_reward` is all that it has been paid since its own last move."""

    def of_actors(self, columns: PyTree, obs: PyTree) -> PyTree:
        players = self.model.env.players
        seats = jnp.clip(obs[PLAYER], 0, players - 1)  # after the end it may be anything
        return take(columns, jnp.arange(len(seats)) * players + seats)

    def decide(self, now: Envs, choose: Choose, noise: PyTree) -> tuple[Envs, Decision]:
        history, local = self.of_actors((now.history, now.local), now.obs)
        decision, local = choose(now.obs, history, local, noise)
        return now.replace(local=self._with_movers(now.local, now.obs, local)), decision

    def step(
        self, now: Envs, decision: Decision, env: Env, env_params: PyTree, keys: jax.Array
    ) -> tuple[Envs, Outcome]:
        after, outcome = super().step(now, decision, env, env_params, keys)
        return after, outcome._replace(notes=self.notes(now, after.obs[PLAYER]))

    def notes(self, now: Envs, next_player: jax.Array) -> dict[str, PyTree]:
        """What the record keeps of the move that is made `now`."""
        movers = self.of_actors(now.history, now.obs) if self.model.has_memory else None
        return {"valid": None, "next_player": next_player, "movers": movers}

    def observe(self, history: History, obs: PyTree, acted: History, outcome: Outcome) -> History:
        if acted.last_reward is not None:
            acted = acted.replace(last_reward=jnp.zeros_like(acted.last_reward))
        history = self._with_movers(history, obs, acted)
        paid = None if history.last_reward is None else history.last_reward + outcome.reward.ravel()
        return history.replace(
            carry=zero_where(self._for_seats(outcome.faulty), history.carry),
            episode_start=history.episode_start | self._for_seats(outcome.over),
            last_reward=paid,
        )

    def _with_movers(self, columns: PyTree, obs: PyTree, rows: PyTree) -> PyTree:
        is_mover = (obs[PLAYER][:, None] == jnp.arange(self.model.env.players)[None]).ravel()
        return select(is_mover, self._for_seats(rows), columns)

    def _for_seats(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.repeat(x, self.model.env.players, axis=0), tree)


class AgainstPool(InTurns):
    """Snapshots hold the seats that the learner doesn't. The note `valid` marks its own moves."""

    def __init__(self, model: Model, agent: Agent, pool: Snapshots) -> None:
        super().__init__(model)
        self._agent, self._pool = agent, pool

    def decide(self, now: Envs, choose: Choose, noise: PyTree) -> tuple[Envs, Decision]:
        def either(obs: PyTree, history: History, local: PyTree, noise: PyTree) -> PyTree:
            ours = choose(obs, history, local, noise)
            theirs = opponents.act_as(self._pool, self._agent._policy, obs, history, noise)
            return select(
                self._is_learner(now), ours, (theirs.replace(extras=ours[0].extras), local)
            )

        return super().decide(now, either, noise)

    def notes(self, now: Envs, next_player: jax.Array) -> dict[str, PyTree]:
        return super().notes(now, next_player) | {"valid": self._is_learner(now)}

    def restart(self, now: Envs, flags: jax.Array, first: PyTree, keys: jax.Array) -> Envs:
        seat = jnp.where(flags, opponents.draw_seats(self._agent, keys), now.source.learner_seat)
        now = now.replace(source=now.source.replace(learner_seat=seat))
        return super().restart(now, flags, first, keys)

    def _is_learner(self, now: Envs) -> jax.Array:
        seat = now.source.learner_seat
        return (seat == opponents.SELF_PLAY) | (seat == now.obs[PLAYER])


def start_games(trainer: Trainer, state: State, keys: jax.Array) -> State:
    state, seats = opponents.start(trainer, start_envs(trainer, state, keys), keys)
    own = GameState(
        episode_sums=no_sums(trainer, len(keys)),
        open_moves=no_open_moves(trainer, state),
        learner_seat=seats,
    )
    return with_collector(state, source=varying(own, trainer.axis_name))


def collect(trainer: Trainer, state: State) -> tuple[State, Rollout]:
    stepper = InTurns(trainer.model)
    if state.learner.source:
        pool = opponents.pool_of(trainer, state)
        stepper = AgainstPool(trainer.model, trainer.agent(state), pool)
    return game_rollout(trainer, *take_steps(trainer, state, stepper))


def game_rollout(trainer: Trainer, state: State, played: Trajectories) -> tuple[State, Rollout]:
    """`make_rollout`, for moves whose record has the `notes` of `InTurns`."""
    stepper = InTurns(trainer.model)
    end, policy, record = state.collector, trainer.agent(state)._policy, played.record
    over = {"over": record["terminated"] | record["truncated"]}
    sums, totals = total_episodes(end.source.episode_sums, record | over, None)
    upcoming = end.obs, values_of(policy, end.obs, stepper.of_actors(end.history, end.obs))
    steps, following, open_moves = by_seat(trainer, policy, end.source.open_moves, played, upcoming)

    valid, terminated, truncated = (steps.record[x] for x in ("valid", "terminated", "truncated"))
    for name, value in steps.values.items():
        if name in trainer.stages.endless:  # it runs on into the seat's next game
            next_game = value.at[:-1].set(jnp.where(valid[1:], value[1:], value[:-1]))
            following[name] = jnp.where(terminated | truncated, next_game, following[name])
        else:
            following[name] = jnp.where(terminated, 0, following[name])
    own = end.source.replace(episode_sums=sums, open_moves=open_moves)
    fields: PyTree = {"_sums": totals, "_waiting": ~valid, "_deal": deal_moves}
    return make_rollout(trainer, with_collector(state, source=own), steps, following, **fields)


def deal_moves(agent: Agent, key: jax.Array, chunks: int) -> jax.Array:
    """Most of the chunks in which a player only waits are left out."""
    assert agent._shape is not None
    (steps, columns), players = agent._shape, agent._weights.model.env.players
    if steps != agent.config.num_steps:  # it has been padded, or joined to another
        return deal_evenly(agent, key, chunks)
    # One game closes at most `steps + players - 1` moves.
    most = columns // players * ((steps - 1) // (agent.config.chunk_length or 1) + players)
    return chosen_first(valid_steps(agent) > 0)[deal_at_random(agent, key, min(chunks, most))]


def _learn(trainer: Trainer, state: State, rollout: Rollout) -> tuple[State, dict[str, jax.Array]]:
    state, metrics = learn(trainer, state, rollout)
    return state.replace(learner=opponents.take_snapshot(trainer, state.learner)), metrics


SOURCE = Source(start_games, collect, _learn)
