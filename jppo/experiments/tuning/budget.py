"""`Budget`: how many trials the next round gets, and how many leaders are confirmed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_ROUND_SIZES = (32, 16, 8, 4)
# Each trial first gets a run of a third of the steps, and a quarter of them then get a whole one.
SHORTER, FEWER = 3, 4
# The best three trials, and the config that was given.
MOST_CONFIRMED = 4


class Cost(NamedTuple):
    """In seconds: what an experiment takes whatever its size, and what each whole run adds.

    `new` is the most that one has taken beside its runs, as when it had to be compiled.
    """

    fixed: float = 0.0
    each: float = 0.0
    new: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Budget:
    """`trials` and `seconds` are the limits, and `seeds` those that confirm each leader."""

    trials: int
    seconds: float
    seeds: int
    is_host: bool
    stops_early: bool

    def next_round(self, sizes: Sequence[int], spent: float, cost: Cost) -> int:
        """After rounds of these `sizes`, or 0. There are few, since each is another program."""
        size = next((x for x in _ROUND_SIZES[:-1] if 2 * x <= self.trials), _ROUND_SIZES[-2])
        if self.seconds < math.inf and not sizes:  # which shows what a trial costs
            size = _ROUND_SIZES[-1 if self.is_host else -2]
        elif self.seconds < math.inf:
            whole, least = (cost.new + cost.each * n * self.seeds for n in (MOST_CONFIRMED, 1))
            left = self.seconds - spent - (whole if whole < self.seconds / 2 else least)
            fixed = {x: cost.fixed if x in sizes else cost.new for x in _ROUND_SIZES if x <= size}
            size = next((x for x in fixed if self._seconds(x, fixed[x], cost.each) <= left), 0)
        return max(0, min(size, self.trials - sum(sizes)))

    def confirmed(self, spent: float, cost: Cost) -> int:
        """Only the best one, if the others would take much of the time that is lacking."""
        more = cost.each * (MOST_CONFIRMED - 1) * self.seeds
        is_late = spent + cost.new + cost.each * self.seeds + more > self.seconds
        return 1 if is_late and more > self.seconds / 10 else MOST_CONFIRMED

    def measured(self, before: Cost, size: int, seconds: float, each: float) -> Cost:
        """After a round of that `size` has taken these `seconds`."""
        fixed = max(0, seconds - self._seconds(size, 0, each)) / (1 + self.stops_early)
        return Cost(fixed, each, max(before.new, fixed))

    def _seconds(self, size: int, fixed: float, each: float) -> float:
        if self.stops_early:
            return 2 * fixed + each * size * (1 / SHORTER + 1 / FEWER)
        return fixed + each * size
