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

    `new` is the most that one has taken beside its runs, as when it had to be compiled. Until a
    size has been repeated, a quarter of that is the guess for `fixed`.
    """

    fixed: float = 0.0
    each: float = 0.0
    new: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Budget:
    """`trials` and `seconds` are the limits, and `seeds` those that confirm each leader.

    `is_quick` says whether 16 trials are likely to take a small part of the `seconds`.
    """

    trials: int
    seconds: float
    seeds: int
    is_quick: bool
    stops_early: bool

    def next_round(self, sizes: Sequence[int], spent: float, cost: Cost) -> int:
        """After rounds of these `sizes`, or 0. There are few, since each is another program."""
        size = next((x for x in _ROUND_SIZES[:-1] if 2 * x <= self.trials), _ROUND_SIZES[-2])
        if self.seconds < math.inf and not sizes:  # which shows what a trial costs
            size = min(size, _ROUND_SIZES[1 if self.is_quick else -1])
        elif self.seconds < math.inf:
            whole, least = (self._confirming(n, sizes, cost) for n in (MOST_CONFIRMED, 1))
            left = self.seconds - spent - (whole if whole < self.seconds / 2 else least)
            # Compiling for another size must be a small part of the time that is left.
            fixed = {
                x: cost.fixed if x in sizes else 5 * cost.new for x in _ROUND_SIZES if x <= size
            }
            size = next((x for x in fixed if self._seconds(x, fixed[x], cost.each) <= left), 0)
        return max(0, min(size, self.trials - sum(sizes)))

    def confirmed(self, sizes: Sequence[int], spent: float, cost: Cost) -> int:
        """Only the best one, if the others would take much of the time that is lacking."""
        whole, least = (self._confirming(n, sizes, cost) for n in (MOST_CONFIRMED, 1))
        is_late = spent + whole > self.seconds and whole - least > self.seconds / 10
        return 1 if is_late else MOST_CONFIRMED

    def measured(self, before: Cost, sizes: Sequence[int], seconds: float, each: float) -> Cost:
        """After the last round of `sizes` has taken these `seconds`."""
        fixed = max(0, seconds - self._seconds(sizes[-1], 0, each)) / (1 + self.stops_early)
        return Cost(fixed if sizes[-1] in sizes[:-1] else fixed / 4, each, max(before.new, fixed))

    def _confirming(self, settings: int, sizes: Sequence[int], cost: Cost) -> float:
        runs = settings * self.seeds
        return (2 * cost.fixed if runs in sizes else cost.new) + cost.each * runs

    def _seconds(self, size: int, fixed: float, each: float) -> float:
        if self.stops_early:
            return 2 * fixed + each * size * (1 / SHORTER + 1 / FEWER)
        return fixed + each * size
