"""`Evaluation`: the results of whole episodes."""

import warnings
from typing import Any

import jax
import numpy as np

from jppo.core.errors import InputError
from jppo.core.nodes import Node


class Evaluation(Node):
    """The `returns` and `lengths` of N episodes, and whether each `finished` in time.

    An episode that has blown up has a return of NaN, and is left out of all means and rates.

    Attributes:
        returns: For agents that act at once, the mean over those that took part. In a game of
            turns, the return of the policy's own seat.
        env_params: By name, the parameters that were drawn for the episodes, if any were.
        agent_returns: With several agents, each one's, as `[N, agents]`. NaN if it took no part.
        seats: In a game of turns, the policy's.
    """

    returns: jax.Array
    lengths: jax.Array
    finished: jax.Array
    env_params: dict[str, jax.Array] | None = None
    agent_returns: jax.Array | None = None
    seats: jax.Array | None = None

    @property
    def mean_return(self) -> jax.Array:
        return self._mean(self.returns)

    @property
    def mean_length(self) -> jax.Array:
        return self._mean(self.lengths)

    @property
    def outcomes(self) -> np.ndarray:
        """For each game of turns, 1, 0 or -1: the policy's return against the best other one."""
        if self.seats is None or self.agent_returns is None:
            raise InputError("Only a game of several players in turns has wins, draws and losses.")
        each = np.asarray(self.agent_returns)
        is_own = np.asarray(self.seats)[..., None] == np.arange(each.shape[-1])
        return np.sign(self.returns - np.where(is_own, -np.inf, each).max(axis=-1))

    def rates(self, seat: int | None = None) -> dict[str, Any]:
        """The `win_rate`, `draw_rate` and `loss_rate` over all games, or over those in `seat`."""
        outcomes, among = self.outcomes, True if seat is None else self.seats == seat
        signs = {"win_rate": 1, "draw_rate": 0, "loss_rate": -1}
        return {name: self._mean(outcomes == sign, among) for name, sign in signs.items()}

    def metrics(self) -> dict[str, Any]:
        """As a run logs it. A game's `eval_score` is its win rate less its loss rate."""
        means = {"eval_return": self.mean_return, "eval_length": self.mean_length}
        if self.seats is None:
            return means
        rates = {f"eval_{name}": x for name, x in self.rates().items()}
        return means | rates | {"eval_score": self._mean(self.outcomes)}

    def _mean(self, x: Any, among: Any = True) -> Any:
        is_sound = self.returns == self.returns
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of no episode
            return x.mean(axis=-1, where=is_sound & among)

    def __repr__(self) -> str:
        if isinstance(self.returns, jax.core.Tracer) or np.ndim(self.returns) != 1:
            return super().__repr__()
        means = {"mean_return": self.mean_return, "mean_length": self.mean_length}
        means |= {} if self.seats is None else self.rates()
        shown = ", ".join(f"{name}={x:.6g}" for name, x in means.items())
        return f"Evaluation({len(self.returns):,} episodes, {shown})"
