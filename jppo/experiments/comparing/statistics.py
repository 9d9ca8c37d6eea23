"""Statistics of scores in several tasks. Each takes one array of the seeds' scores for each task.

Every task has the same weight, however many seeds it has. Intervals are 95% percentile intervals of
a stratified bootstrap, which resamples the seeds within each task.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Scores = Sequence[np.ndarray]
_RESAMPLES = 5000


class Estimate(NamedTuple):
    """It has no interval if a task has only one seed."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def iqm(scores: Scores) -> Estimate:
    """The mean of the middle half of all runs.

    >>> iqm([np.arange(1.0, 9)]).value
    4.5
    """
    values, rng = np.concatenate(scores), np.random.default_rng(0)
    order = np.argsort(values, kind="stable")
    weights = np.hstack([weightings(len(x), rng) for x in scores])[:, order] / len(scores)
    cut = len(values) // 4 / len(values)
    kept = np.diff(np.clip(weights.cumsum(axis=1), cut, 1 - cut), prepend=cut)
    middle = np.median(values)  # so that equal scores give just that score
    return _estimate(middle + kept @ (values[order] - middle) / (1 - 2 * cut), scores)


def improvement(scores: Scores, baseline: Scores) -> Estimate:
    """The chance that a run beats one of the `baseline` in a random task. A tie counts half.

    >>> round(improvement([np.array([1, 2, 3])], [np.array([2, 2, 0])]).value, 4)
    0.6667
    """
    rng, chances = np.random.default_rng(0), []
    for x, y in zip(scores, baseline, strict=True):
        wins = (x[:, None] > y) + 0.5 * (x[:, None] == y)
        chances.append((weightings(len(x), rng) @ wins * weightings(len(y), rng)).sum(axis=1))
    return _estimate(np.mean(chances, axis=0), [*scores, *baseline])


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """The part of the runs above each threshold, and its interval, as `[3, thresholds]`."""
    rng = np.random.default_rng(0)
    parts = sum(weightings(len(x), rng) @ (x[:, None] > thresholds) for x in scores)
    return _with_interval(np.divide(parts, len(scores)), scores)


def mean_curve(curves: np.ndarray) -> np.ndarray:
    """The mean of `[seeds, points]` and its interval, as `[3, points]`. Any NaN stays one."""
    means = weightings(len(curves), np.random.default_rng(0)) @ curves
    return _with_interval(means, [curves])


def weightings(seeds: int, rng: np.random.Generator) -> np.ndarray:
    """Each seed's weight: first as they are, and in each further row as one resample has it."""
    counts = rng.multinomial(seeds, np.full(seeds, 1 / seeds), _RESAMPLES)
    return np.vstack([np.ones(seeds), counts]) / seeds


def _with_interval(values: np.ndarray, scores: Scores) -> np.ndarray:
    interval = np.quantile(values[1:], [0.025, 0.975], axis=0)
    return np.concatenate([values[:1], interval + (np.nan if min(map(len, scores)) < 2 else 0)])


def _estimate(values: np.ndarray, scores: Scores) -> Estimate:
    return Estimate(*_with_interval(values, scores).tolist())
