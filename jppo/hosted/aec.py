"""`Game`: one environment of PettingZoo's AEC API, as a row of moves and what each has paid.

In that API `rewards` holds what the last step paid, and `last()` what the selected agent has been
paid since its own last step. An agent that has ended is selected once more, for a `step(None)`.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jppo.base.errors import InputError
from jppo.base.signatures import accepts
from jppo.envs.masks import mask_in
from jppo.hosted.rows import as_float, member

# Of all that a player has been paid, the part by which sums in float32 may differ.
_ROUNDING = 1e-3


class Game:
    """After a `move`, either the player in `seat` `can_move`, or else some must `retire` first.

    Attributes:
        agents: The name of the player in each seat.
        terminated: For each seat, unless its player has left by a truncation alone.
        truncated: Whether any player has left with that flag.
    """

    def __init__(self, envs: Sequence[Any], index: int) -> None:
        self._envs, self._index = envs, index

    @property
    def env(self) -> Any:
        """It is looked up each time, since `give_streams` replaces it in its list."""
        return self._envs[self._index]

    def reset(self, seed: int | None) -> None:
        env = self.env
        env.reset(seed=seed)
        self.agents, count = self._lineup, len(self._lineup)
        self.terminated, self.truncated, self._has_left = [True] * count, False, set[Any]()
        # For each seat: since `take_pay`, since its last turn, in this game, and without signs.
        self._pay, self._owed, self._total, self._volume = ([0.0] * count for _ in range(4))
        self._collect()  # such as blinds
        self._look()
        self.retire()
        if not self.can_move:
            raise InputError(
                "its game was over before the first move, and jppo counts only games with a move. "
                "In reset, deal again until someone has one."
            )

    def move(self, action: Any) -> None:
        self.env.step(action)
        self._collect()
        self._look()

    def retire(self) -> None:
        """Take the steps of those that have ended, until a player can move or nobody is left."""
        env = self.env
        while not self.can_move and env.agents:
            self._note_end(agent := self.agents[self.seat])
            env.step(None)
            if agent in env.agents and self._has_ended(agent):
                if self.is_ending():
                    break
                raise InputError(
                    f"its agent {agent!r} has ended, but stays in its agents after step(None). "
                    "Begin step by calling _was_dead_step for such an agent."
                )
            self._collect()
            self._look()
        for agent in () if self.can_move else self.agents:
            if agent not in self._has_left:  # it was dropped without a last step
                self._note_end(agent)

    def take_pay(self) -> list[float]:
        """What each seat has been paid since the last call."""
        pay, self._pay = self._pay, [0.0] * len(self.agents)
        return pay

    def is_ending(self) -> bool:
        return all(map(self._has_ended, self.env.agents))

    def upcoming(self) -> int | None:
        """In a game that `is_ending`, the seat that would move next, if it can still observe."""
        env = self.env
        skipped = getattr(env.unwrapped, "_skip_agent_selection", None)  # by `_deads_step_first`
        agent = skipped if skipped in env.agents else env.agent_selection
        return self._seat_of(agent) if agent in env.agents or env.truncations.get(agent) else None

    def observe(self, seat: int) -> Any:
        return self.env.observe(self.agents[seat])

    def info(self, seat: int) -> Any:
        return self.env.infos.get(self.agents[seat])

    def mask(self) -> Any:
        """That of the player to move, from `action_masks` or else from its info, or None."""
        agent, mask = self.agents[self.seat], None
        if self._action_masks is not None:
            with contextlib.suppress(NotImplementedError):  # a stub
                mask = self._action_masks(agent)
            if isinstance(mask, Mapping) and any(name in mask for name in self.agents):
                mask = mask.get(agent)
        return mask_in(self.info(self.seat)) if mask is None else mask

    @functools.cached_property
    def _lineup(self) -> list[Any]:
        if not hasattr(self.env, "possible_agents"):
            raise InputError("it needs possible_agents, since each agent gets a seat.")
        if len(agents := list(self.env.possible_agents)) < 2:
            raise InputError(
                f"its possible_agents are {agents}, but a game of turns needs two or more. For one "
                "agent, give a parallel environment or a gymnasium.Env."
            )
        return agents

    @functools.cached_property
    def _seats(self) -> dict[Any, int]:
        return {agent: seat for seat, agent in enumerate(self._lineup)}

    @functools.cached_property
    def _action_masks(self) -> Callable[[Any], Any] | None:
        if not callable(method := member(self.env, "action_masks")):
            return None
        return method if accepts(method, 1) else lambda agent: method()

    def _seat_of(self, agent: Any) -> int:
        if (seat := self._seats.get(agent)) is None:
            raise InputError(f"its agent {agent!r} is not among possible_agents, {self.agents}.")
        return seat

    def _has_ended(self, agent: Any) -> bool:
        return bool(self.env.terminations.get(agent) or self.env.truncations.get(agent))

    def _note_end(self, agent: Any) -> None:
        truncated = bool(self.env.truncations.get(agent))
        self.terminated[self._seats[agent]] = not truncated or bool(
            self.env.terminations.get(agent)
        )
        self.truncated |= truncated
        self._has_left.add(agent)

    def _collect(self) -> None:
        """Add up `rewards`, since `last()` does not say which move has paid."""
        for agent, reward in self.env.rewards.items():
            if not (pay := as_float("reward", reward)):
                continue
            if agent not in self._has_left or agent in self.env.agents:
                seat = self._seat_of(agent)
                for sums in (self._pay, self._owed, self._total):
                    sums[seat] += pay
                self._volume[seat] += abs(pay)

    def _look(self) -> None:
        """See whose turn it is."""
        env, self.can_move = self.env, False
        if not (agents := env.agents):
            return
        if (agent := env.agent_selection) not in agents:
            raise InputError(
                f"its agent_selection is {agent!r}, which is not among its agents, {agents}. When "
                "an agent ends, select the next one that plays on, and call _deads_step_first."
            )
        self.seat = seat = self._seat_of(agent)
        _, told, terminated, truncated, _ = env.last(False)
        self.can_move, owed = not (terminated or truncated), self._owed[seat]
        if told or owed:
            self._check_pay(as_float("reward", told), owed)
            self._owed[seat] = 0.0

    def _check_pay(self, told: float, owed: float) -> None:
        """Some games never clear the sum that `last()` gives, so it may be the whole game's."""
        expected = owed, self._total[self.seat]
        most = _ROUNDING * self._volume[self.seat]
        if all(abs(told - x) > most for x in expected):
            raise InputError(
                f"its last() pays {self.agents[self.seat]!r} {told:g}, but its rewards add up to "
                f"{owed:g} since that agent's last move. In each step, set the mover's "
                "_cumulative_rewards to 0, set rewards to what that one step pays every agent, "
                "and then call _accumulate_rewards. pettingzoo.test.api_test checks this."
            )
