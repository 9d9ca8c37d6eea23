"""A trained policy as a `Player`, with its own network, normalizer and memory."""

import jax
import jax.numpy as jnp

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.base import Env
from jppo.envs.team import AGENT_ID, WORLD_STATE
from jppo.math.randomness import as_key
from jppo.math.trees import select
from jppo.players.base import Player, Turn
from jppo.policy import acting
from jppo.policy.policy import Policy


class Frozen(Player):
    """It may differ from the run that it plays in by `agent_id` and by `central_critic`."""

    def __init__(self, policy: Policy, env: Env, agent: int, samples: bool) -> None:
        own = policy.model.env
        if own.team and env.team and own.team.names != env.team.names:
            raise InputError(
                f"A policy for the agents {list(own.team.names)} can't play in {env.name}, whose "
                f"agents are {list(env.team.names)}."
            )
        ours, theirs = (
            spaces.outline(
                (x.team.stacked_space if x.team else x.observation_space, x.action_space)
            )
            for x in (own, env)
        )
        if ours != theirs:
            raise InputError(
                f"The policy's spaces are {ours}, but those of {env.name} are {theirs}."
            )
        self._policy = jax.device_get(policy.of_agent(agent).replace(env_params=None))
        self._agent, self._samples, self._bounds = agent, samples, env.action_space

    def first_state(self, count: int) -> PyTree:
        return acting.first_history(self._policy.model, count)

    def act(self, state: PyTree, turn: Turn) -> tuple[PyTree, PyTree]:
        model, obs, policy = self._policy.model, turn.obs, jax.tree.map(jnp.asarray, self._policy)
        if team := model.env.team:
            more = spaces.example(team.observation_space, turn.active.shape)
            more = more if isinstance(more, dict) else {}
            more = {name: x for name, x in more.items() if name in (AGENT_ID, WORLD_STATE)}
            more |= {AGENT_ID: more[AGENT_ID] + self._agent} if team.agent_id else {}
            obs = spaces.with_entries(team.own_part(obs), more)
        history = state.observe(reward=turn.reward, ended=state.episode_start)
        noise = jax.vmap(model.draw_noise)(as_key(turn.keys)) if self._samples else None
        decision = acting.act(policy, obs, history, noise)
        actions = spaces.clip(self._bounds, decision.env_action)
        return actions, select(turn.active, decision.history, state)
