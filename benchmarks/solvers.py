"""Exact judges of a policy in Pgx's tic-tac-toe and Kuhn poker, which search the whole game."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# What a policy of jppo sees.
Observation = dict[str, Any]


class Position:
    """A state of Pgx, with seats in place of its shuffled players."""

    def __init__(self, step: Callable[..., Any], state: Any, first: int) -> None:
        self._step, self._state, self._first = step, jax.device_get(state), first
        self.seat, self.is_over = int(state.current_player != first), bool(state.terminated)
        self.rewards = np.roll(self._state.rewards, -first)
        self.moves = np.flatnonzero(self._state.legal_action_mask).tolist()
        self.key = (self._state.observation.tobytes(), self.seat)

    @classmethod
    def first(cls, name: str, **fields: Any) -> "Position":
        game, step = _game(name)
        state = game.init(jax.random.key(0)).replace(**fields)
        state = state.replace(observation=game.observe(state))
        return cls(step, state, int(state.current_player))

    @property
    def observation(self) -> Observation:
        seen = {"observation": self._state.observation, "player": np.int32(self.seat)}
        return seen | {"action_mask": self._state.legal_action_mask}

    def after(self, move: int) -> "Position":
        return Position(self._step, self._step(self._state, move), self._first)


@functools.cache
def _game(name: str) -> tuple[Any, Callable[..., Any]]:
    import pgx  # which starts JAX, so it must come after `jppo.setup`

    return (game := pgx.make(name)), jax.jit(game.step)


_VALUES: dict[Any, float] = {}


def minimax(position: Position) -> float:
    """What tic-tac-toe is worth to the first seat from here, under perfect play."""
    if position.is_over:
        return float(position.rewards[0])
    if position.key not in _VALUES:
        values = [minimax(position.after(move)) for move in position.moves]
        _VALUES[position.key] = min(values) if position.seat else max(values)
    return _VALUES[position.key]


def lost_games(choose: Callable[[Observation], int], seat: int, perfect: bool) -> tuple[int, int]:
    """How many games `choose` loses in `seat`, out of all that an opponent can make it play.

    A `perfect` opponent tries each of its best moves, and any other each legal one.
    """

    def count(position: Position) -> np.ndarray:
        if position.is_over:
            return np.array([position.rewards[seat] < 0, 1])
        if position.seat == seat:
            return count(position.after(int(choose(position.observation))))
        replies = [position.after(move) for move in position.moves]
        return sum(count(x) for x in replies if not perfect or minimax(x) == minimax(position))

    lost, played = count(Position.first("tic_tac_toe"))
    return int(lost), int(played)


def kuhn_value(chances: Callable[[Observation], np.ndarray], responder: int | None = None) -> float:
    """What Kuhn poker pays the first seat, if both draw their moves with those `chances`.

    With a `responder`, what that seat wins by its best response.
    """

    def value(reached: list[tuple[float, Position]]) -> float:
        """Of all the deals that have come to one history of moves, weighted by their chance."""
        some = reached[0][1]
        if some.is_over:
            return sum(chance * float(x.rewards[responder or 0]) for chance, x in reached)
        if some.seat != responder:
            return sum(
                value(
                    [
                        (chance * chances(x.observation)[move], x.after(move))
                        for chance, x in reached
                    ]
                )
                for move in some.moves
            )
        hands = (
            [pair for pair in reached if pair[1].key == key] for key in {x.key for _, x in reached}
        )
        return sum(
            max(value([(chance, x.after(move)) for chance, x in hand]) for move in some.moves)
            for hand in hands
        )

    deals = itertools.permutations(range(3), 2)
    return value([(1 / 6, Position.first("kuhn_poker", _cards=jnp.int32(x))) for x in deals])


def exploitability(chances: Callable[[Observation], np.ndarray]) -> float:
    """The mean over the two seats of what a best response wins. It is 0 at an equilibrium."""
    return (kuhn_value(chances, 0) + kuhn_value(chances, 1)) / 2
