"""From what runs have logged to groups of learning curves, one curve for each seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jppo.runs.logged import Logged
from jppo.sweeps.labels import runs_by_setting
from jppo.sweeps.scores import is_mean_over_episodes


@dataclass(frozen=True)
class Curve:
    """One run. `steps` and each of the `metrics` are `[updates]`."""

    steps: np.ndarray
    metrics: Mapping[str, np.ndarray]


def group_curves(sources: Sequence[Logged]) -> dict[str, dict[str, list[Curve]]]:
    """Curves by environment and label. Each setting of a sweep has a label of its own."""
    groups: dict[str, dict[str, list[Curve]]] = {}
    is_one = len({one.name for one in sources}) == 1
    for one in sources:
        for setting, runs in runs_by_setting(one.labels, bool(one.population)).items():
            label = setting if setting and is_one else ": ".join(filter(None, (one.name, setting)))
            groups.setdefault(one.env, {}).setdefault(label, []).extend(
                Curve(one.steps, {name: x[i] for name, x in one.metrics.items()}) for i in runs
            )
    return groups


def on_grid(curve: Curve, metric: str, edges: np.ndarray) -> np.ndarray:
    """The mean of `metric` between each two `edges`, and NaN outside the span of its values.

    Returns and lengths are means over episodes. Gaps are bridged by straight lines.
    """
    values = np.asarray(curve.metrics.get(metric, np.full(len(curve.steps), np.nan)), float)
    episodes = curve.metrics.get("episodes", np.ones(len(values)))
    weights = episodes if is_mean_over_episodes(metric, values, episodes) else 1.0
    weights = np.where(np.isfinite(values), weights, 0)
    bins = np.clip(np.searchsorted(edges, curve.steps) - 1, 0, len(edges) - 2)
    totals = np.bincount(bins, weights * np.where(weights > 0, values, 0), len(edges) - 1)
    counts = np.bincount(bins, weights, len(edges) - 1)
    filled = np.flatnonzero(counts)
    if not len(filled):
        return np.full(len(counts), np.nan)
    return np.interp(
        np.arange(len(counts)), filled, totals[filled] / counts[filled], np.nan, np.nan
    )
