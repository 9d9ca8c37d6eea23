"""Training in a JAX environment in which some agents are frozen or scripted."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree, float_dtype
from jppo.envs.base import Env
from jppo.envs.team import Joint
from jppo.math.randomness import side_key
from jppo.math.trees import select, zero_where
from jppo.multiagent import teams
from jppo.multiagent.networks import Columns
from jppo.multiagent.state import TeamState
from jppo.players.base import Player, Turn
from jppo.policy.acting import Decision
from jppo.policy.model import Model
from jppo.policy.stepping import Envs, Outcome
from jppo.ppo.trainer import Source


class BesideFixed(teams.AtOnce):
    """`players` act for some agents. `TeamState.fixed` has each one's state and last reward."""

    def __init__(self, players: Mapping[int, Player], model: Model) -> None:
        super().__init__(model)
        self._players = players

    def start(self, obs: Joint) -> tuple[PyTree, TeamState]:
        rows, team = super().start(obs)
        return rows, team.replace(fixed=self._first(len(jax.tree.leaves(obs.obs)[0])))

    def step(
        self, now: Envs, decision: Decision, env: Env, env_params: PyTree, keys: jax.Array
    ) -> tuple[Envs, Outcome]:
        actions, states = decision.env_action, {}
        columns = {agent: Columns((agent,), env.num_agents) for agent in self._players}
        for agent, player in self._players.items():
            own_keys = jax.vmap(
                lambda key, i=agent: jax.random.fold_in(side_key(key, "players"), i)
            )(keys)
            obs, present = columns[agent].of((now.obs, now.source.present))
            state, paid = now.source.fixed[str(agent)]
            own, states[agent] = player.act(
                state, Turn(obs, paid, jax.random.key_data(own_keys), present)
            )
            actions = columns[agent].put(actions, zero_where(~present, own))
        after, outcome = super().step(
            now, decision.replace(env_action=actions), env, env_params, keys
        )
        fixed = self._first(len(keys))
        for agent, own in columns.items():
            ended, paid = own.of((after.history.episode_start, outcome.reward))
            fixed[str(agent)] = select(ended, fixed[str(agent)], (states[agent], paid))
        return after.replace(source=after.source.replace(fixed=fixed)), outcome

    def _first(self, count: int) -> dict[str, PyTree]:
        unpaid = jnp.zeros(count, float_dtype())
        return {str(i): (player.first_state(count), unpaid) for i, player in self._players.items()}


def source_with(players: Mapping[int, Player]) -> Source:
    return teams.source(lambda model: BesideFixed(players, model))
