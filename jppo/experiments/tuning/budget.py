"""`Budget`: how many trials the next round gets, and how many leaders are confirmed."""

from dataclasses import dataclass
from typing import NamedTuple

_ROUND_SIZES = (32, 16, 8, 4)
# Each trial first gets a run of a third of the steps, and a quarter of them then get a whole one.
SHORTER, FEWER = 3, 4
# The best three trials, and the config that was given.
MOST_CONFIRMED = 4


class Cost(NamedTuple):
    """In seconds: what an experiment takes whatever its size, and what each whole run adds."""

    fixed: float = 0.0
    each: float = 0.0

    def of(self, runs: float) -> float:
        return self.fixed + self.each * runs


@dataclass(frozen=True, kw_only=True)
class Budget:
    """`trials` and `seconds` are the limits, and `seeds` those that confirm each leader."""

    trials: int
    seconds: float
    seeds: int
    is_host: bool
    stops_early: bool

    def next_round(self, done: int, spent: float, cost: Cost) -> int:
        """0 if there is none. There are few sizes, since each is another program to compile."""
        size = next((x for x in _ROUND_SIZES[:-1] if 2 * x <= self.trials), _ROUND_SIZES[-2])
        if self.seconds < float("inf") and not done:  # which shows what a trial costs
            size = _ROUND_SIZES[-1 if self.is_host else -2]
        elif self.seconds < float("inf"):
            whole, least = cost.of(MOST_CONFIRMED * self.seeds), cost.of(self.seeds)
            left = self.seconds - spent - (whole if whole < self.seconds / 2 else least)
            sizes = (x for x in _ROUND_SIZES if x <= size and self._round(x, cost) <= left)
            size = next(sizes, 0)
        return max(0, min(size, self.trials - done))

    def confirmed(self, spent: float, cost: Cost) -> int:
        """Only the best one, if the others would take much of the time that is lacking."""
        more = cost.each * (MOST_CONFIRMED - 1) * self.seeds
        is_late = spent + cost.of(self.seeds) + more > self.seconds
        return 1 if is_late and more > self.seconds / 10 else MOST_CONFIRMED

    def _round(self, size: int, cost: Cost) -> float:
        return (
            cost.of(size / SHORTER) + cost.of(size / FEWER) if self.stops_early else cost.of(size)
        )
