"""`Player`: what acts for one agent, or in one seat, of many environments."""

import abc
from typing import Any, NamedTuple

import jax

from jppo.base.types import PyTree
from jppo.math.trees import select
from jppo.players.callbacks import own_errors


class Turn(NamedTuple):
    """What a player is given, with a row for each environment.

    Attributes:
        obs: In the shared space.
        reward: What it has been paid since its last action.
        keys: The data of a random key.
        active: Whether it is to act. Other rows may hold anything, and their state stays.
    """

    obs: PyTree
    reward: Any
    keys: Any
    active: Any


class Player(abc.ABC):
    """It gives actions of the shared space. A caller starts its state anew with each episode.

    Attributes:
        needs_order: Whether it must play one episode after another.
    """

    needs_order = False

    @abc.abstractmethod
    def first_state(self, count: int) -> PyTree:
        """Arrays with a row for each of `count` environments."""

    @abc.abstractmethod
    def act(self, state: PyTree, turn: Turn) -> tuple[PyTree, PyTree]:
        """The actions and the next state, as a part of a compiled program."""

    def reset(self) -> None:  # noqa: B027
        """The one episode that it plays is new."""

    def start(self, count: int) -> "Playing":
        """For a loop in Python."""
        return Compiled(self, count)


class Playing(abc.ABC):
    """A player with its state in some environments. It takes and gives NumPy's arrays."""

    @abc.abstractmethod
    def act(self, turn: Turn, starts: Any) -> PyTree:
        """`starts` marks the rows whose episode is new."""


class Compiled(Playing):
    def __init__(self, player: Player, count: int) -> None:
        def step(state: PyTree, turn: Turn, starts: jax.Array) -> PyTree:
            return player.act(select(starts, player.first_state(count), state), turn)

        self._step, self._state = jax.jit(step), player.first_state(count)

    def act(self, turn: Turn, starts: Any) -> PyTree:
        with own_errors():
            actions, self._state = self._step(self._state, turn, starts)
            return jax.device_get(actions)
