"""`Cast`: who plays where in an evaluation, besides the network that is compiled into it."""

import functools
from collections.abc import Mapping
from typing import Any

from jppo.base.errors import InputError
from jppo.envs.base import Env
from jppo.evaluation.conditions import Conditions
from jppo.players.base import Player
from jppo.players.lineup import Lineup, Place, by_agent, player_of
from jppo.players.reach import Reach
from jppo.players.scripts import is_function
from jppo.policy.model import Model


def may_keep_state(model: Model | None, conditions: Conditions) -> bool:
    """Whether a function among the players might have to play one episode after another."""
    players, fixed = conditions.players, model.fixed if model else {}
    each = [*(players.values() if isinstance(players, Mapping) else [players]), *fixed.values()]
    return any(Reach(x).may_keep_state for x in (*each, conditions.opponent) if is_function(x))


def has_players(model: Model, conditions: Conditions) -> bool:
    return bool(model.fixed) or is_function(conditions.opponent)


class Cast:
    """It is false if the policy, and in a game any opponent's network, make every move."""

    def __init__(self, model: Model, env: Env, conditions: Conditions) -> None:
        self._env, players, everyone = env, conditions.players, range(env.num_agents)
        own = dict.fromkeys(everyone, players) if players else {}
        if isinstance(players, Mapping):
            named = {k: x for one in players.values() for k, x in _policies_of(one).items()}
            own = by_agent(players, env, named, "policy")
        self._own = {Place(agent): x for agent, x in own.items()}
        self._others, opponent = dict[Place, Any](), conditions.opponent
        self._others_sample = not conditions.is_opponent_greedy
        if env.in_turns and (is_function(opponent) or not self._others_sample):
            self._others = {Place(seat, False): opponent for seat in everyone}
        elif env.team:
            left = [i for i in everyone if i not in (own or model.agents)]
            fixed = {} if players else model.fixed
            self._others = {Place(i): fixed.get(i) if opponent is None else opponent for i in left}
            if missing := [env.team.names[x.agent] for x, y in self._others.items() if y is None]:
                raise InputError(
                    f"Nobody plays for {', '.join(missing)}. Give a policy or a function as "
                    "opponent=, or with --opponent."
                )
        if opponent is not None and not (env.in_turns or self._others):
            raise InputError(
                f"{env.name} is no game of turns, and the policy plays for all its agents, so it "
                "has no place for an opponent."
            )
        self._players = functools.cache(self._make_players)
        self.lineup = functools.cache(
            lambda samples, count: Lineup(self._players(samples), env, count)
        )

    def __bool__(self) -> bool:
        return bool(self._own or self._others)

    def needs_order(self, samples: bool) -> bool:
        return any(player.needs_order for player in self._players(samples).values())

    def _make_players(self, samples: bool) -> dict[Place, Player]:
        groups = (self._own, samples), (self._others, self._others_sample)
        return {
            place: player_of(x, self._env, place.agent, does_sample)
            for group, does_sample in groups
            for place, x in group.items()
        }


def _policies_of(player: Any) -> dict[str, tuple[int, ...]]:
    return {} if is_function(player) else player.model.policies
