"""`Lineup`: the players who take the place of a policy for some of an environment's agents."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.base.types import PyTree, float_dtype
from jppo.envs.base import Env
from jppo.envs.spaces import PLAYER
from jppo.math.trees import take
from jppo.players.base import Player, Turn
from jppo.players.frozen import Frozen
from jppo.players.scripts import Script, is_function
from jppo.policy.policy import Policy


class Place(NamedTuple):
    """An agent's index. In a game it is a seat, either as the policy's own or as another."""

    agent: int
    is_own: bool = True


def as_player(source: Any, what: str) -> Any:
    """A function, or the one `Policy` that `source` is or has."""
    if isinstance(source, str | os.PathLike):
        raise InputError(
            f"{what} is a folder, which only jppo.run reads here. Use jppo.load_policy."
        )
    policy = source if is_function(source) else getattr(source, "policy", source)
    if not (isinstance(policy, Policy) or is_function(policy)):
        raise InputError(
            f"{what} must be a jppo.Policy, a run's folder, the result of a training or a "
            f"function; got {source!r:.100}. For a state, use jppo.make_ppo(config).policy(state)."
        )
    if isinstance(policy, Policy) and np.ndim(policy.steps.low):
        raise InputError(
            "These are a sweep's policies. Take that of run i with "
            "jax.tree.map(lambda x: x[i], policy)."
        )
    return policy


def player_of(source: Any, env: Env, agent: int, samples: bool = True) -> Player:
    """`source` is a `Policy` or a function."""
    if isinstance(source, Policy):
        return Frozen(source, env, agent, samples)
    return Script(source, env, agent)


def by_agent(
    given: Mapping[str, Any], env: Env, policies: Mapping[str, tuple[int, ...]], what: str
) -> dict[int, Any]:
    """`given` is by the names of agents, of sides or of `policies`."""
    if env.team is None:
        raise InputError(f"{what} is for agents that act at once, and {env.name} has none.")
    if not isinstance(given, Mapping):
        raise InputError(f"{what} must be a dict by agent or by side; got {given!r:.100}.")
    groups = {name: (i,) for i, name in enumerate(env.team.names)} | env.team.sides | dict(policies)
    found: dict[int, Any] = {}
    for name, source in given.items():
        if str(name) not in groups:
            raise unknown(f"agent or side in {what}", name, groups)
        for agent in groups[str(name)]:
            if agent in found:
                raise InputError(f"{what} names {env.team.names[agent]} twice, also by its side.")
            found[agent] = source
    return found


class Lineup:
    """`players` in `count` environments that a loop in Python steps. Arrays are NumPy's."""

    def __init__(self, players: Mapping[Place, Player], env: Env, count: int) -> None:
        self._players, self._env, self._count = players, env, count
        self._playing = {place: player.start(count) for place, player in players.items()}
        self.restart(0)

    def restart(self, seed: Any) -> None:
        """Every episode is new."""
        shape = self._count, self._env.num_agents
        self._rng = np.random.default_rng(seed)
        self._starts, self._paid = np.ones(shape, bool), np.zeros(shape, float_dtype())

    def act(self, obs: PyTree, active: np.ndarray, seats: Any, actions: PyTree) -> PyTree:
        """The flags of the rows that they act in, and `actions` with theirs in those rows."""
        actions, taken = jax.tree.map(np.array, actions), np.zeros_like(active)
        for (agent, is_own), playing in self._playing.items():
            rows = slice(agent, None, self._env.num_agents) if self._env.team else slice(None)
            acts = active[rows]
            if self._env.in_turns:
                acts = acts & (obs[PLAYER] == agent) & ((seats == agent) == is_own)
            if not acts.any():
                continue
            if self._count == 1 and self._starts.all():
                for player in self._players.values():
                    player.reset()
            keys = self._rng.integers(2**32, size=(self._count, 2), dtype=np.uint32)
            turn = Turn(take(obs, rows), self._paid[:, agent].copy(), keys, acts)
            own = playing.act(turn, self._starts[:, agent] & acts)
            for column, x in zip(*map(jax.tree.leaves, (actions, own)), strict=True):
                column[rows][acts] = x[acts]
            taken[rows] |= acts
            self._starts[acts, agent], self._paid[acts, agent] = False, 0
        return taken, actions

    def observe(self, reward: np.ndarray, ended: np.ndarray) -> None:
        """A step's `reward` for each agent or seat, and the rows whose episode has `ended`."""
        with np.errstate(all="ignore"):  # in a faulty step
            self._paid += reward.reshape(self._paid.shape).astype(self._paid.dtype)
        self._starts |= ended.reshape(self._count, -1)
        self._paid[self._starts] = 0
