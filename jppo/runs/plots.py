"""`plot`: learning curves, and a panel of the diagnostics."""

import fnmatch
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.config.plain import PathLike
from jppo.runs.baselines import level_of, read_baselines
from jppo.runs.curves import Curve, group_curves, on_grid
from jppo.runs.figures import add_legend, finish_axes, line_style, new_figure, saved
from jppo.runs.logged import Logged, read_sources

_POINTS = 100
_BAND = (10, 90)


def plot(
    *sources: Any,
    metrics: str | Sequence[str] | None = None,
    labels: Sequence[Any] | None = None,
    baselines: Mapping[str, Any] | None = None,
    diagnostics: bool = False,
    title: str | None = None,
    out: PathLike | None = None,
) -> Any:
    """Plot the mean over seeds, in a band from their 10th to their 90th percentile.

    Args:
        sources: Runs' folders, results of any kind of run, or dicts from labels to one or a list of
            those. Folders that differ only in their seed make one curve, and a sweep makes one for
            each of its settings. Each environment has panels of its own. Runs with other
            `env_kwargs`, `env_params` or spaces never share a curve. Results, and runs that were
            given parts in Python, share one only under the same label.
        metrics: What to plot, each in a panel of its own. By default the return: in a game the
            evaluation's, and with opposing sides that of each. A name may be a pattern, such as
            `episode_sum/*` for the reward's terms.
        labels: A name for each source, where equal names make one curve. Or a dict for each run
            of a sweep, as the `labels` of its plan are.
        baselines: By name, returns to draw as level lines, such as a rule's. Each is a number or
            what `evaluate` gave, or with several environments a dict of those by environment.
        diagnostics: Plot every metric.
        title: A line above the figure.
        out: A file to save to, in the format of its ending.

    Returns:
        The Matplotlib figure, which a notebook shows.
    """
    if not (logged := read_sources(sources, labels)):
        raise InputError("There is nothing to plot: give a run's folder or a result.")
    groups, panels = group_curves(logged), _panels(logged, metrics, diagnostics)
    seeds: dict[str, list[int]] = {}
    for label, curves in (item for group in groups.values() for item in group.items()):
        seeds.setdefault(label, []).append(len(curves))
    styles = {label: line_style(i, len(seeds)) for i, label in enumerate(seeds)}

    levels = read_baselines(baselines, list(groups))
    lines = {name: _level_style(i) for i, name in enumerate(levels)}

    columns = min(len(panels), 4 if len(panels) > 9 else 3)
    rows = math.ceil(len(panels) / columns)
    figure = new_figure((7, 4.2) if len(panels) == 1 else (3.6 * columns, 2.5 * rows + 0.6))
    for i, (env, metric) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, i + 1)
        for label, curves in groups[env].items():
            _plot_curves(axes, curves, metric, styles[label])
        for name, found in levels.items():
            if (level := level_of(found.get(env), metric)) is not None:
                axes.axhline(level, **lines[name])
        finish_axes(axes, f"{env or 'other'}\n{metric}" if len(groups) > 1 else metric)
    names = [*(_label(*item) for item in seeds.items()), *lines]
    add_legend(figure, [*styles.values(), *lines.values()], names)
    if title:
        figure.suptitle(title, parse_math=False)
    return saved(figure, out)


def plot_ratings(rows: Sequence[Mapping[str, Any]], out: PathLike | None) -> Any:
    """Each run's `elo` over its `step`, in a band of two standard errors."""
    figure = new_figure((7, 4.2))
    axes, runs = figure.add_subplot(), list(dict.fromkeys(row["run"] for row in rows))
    styles = [line_style(i, len(runs)) for i in range(len(runs))]
    for run, style in zip(runs, styles, strict=True):
        own = [
            [row[name] for name in ("step", "elo", "error")] for row in rows if row["run"] == run
        ]
        steps, elo, error = np.transpose(own)
        axes.plot(steps, elo, marker="o", markersize=3, **style)
        band = elo - 2 * error, elo + 2 * error
        axes.fill_between(steps, *band, color=style["color"], alpha=0.18, linewidth=0)
    finish_axes(axes, "Elo rating, with random play at 0")
    add_legend(figure, styles, runs if runs[1:] else [])
    return saved(figure, out)


def _panels(
    sources: Sequence[Logged], metrics: str | Sequence[str] | None, everything: bool
) -> list[tuple[str, str]]:
    """The environment and the metric of each."""
    if metrics and everything:
        raise InputError("diagnostics plots every metric, so leave metrics out.")
    known = sorted({name for one in sources for name in one.metrics})
    asked = []
    for name in [metrics] if isinstance(metrics, str) else metrics or ():
        if not (matches := [name] if name in known else fnmatch.filter(known, name)):
            raise unknown("metric", name, known)
        asked += matches
    panels = []
    for env in dict.fromkeys(one.env for one in sources):
        own = [one for one in sources if one.env == env]
        logged = [name for name in known if any(name in one.metrics for one in own)]
        usual = dict.fromkeys([*_main(own[0], logged), *(logged if everything else ())])
        panels += [(env, name) for name in asked or usual if name in logged]
    return panels


def _main(source: Logged, logged: Sequence[str]) -> list[str]:
    """The mean over rivals says nothing, so a game has its evaluation, and each side its return."""
    if sides := [name for side in source.sides if (name := f"episode_return/{side}") in logged]:
        return sides
    is_game = source.in_turns or "eval_score" in logged
    choices = ["eval_return"] * is_game + ["episode_return", "eval_return", "policy_loss", *logged]
    return [next(name for name in choices if name in logged)]


def _plot_curves(axes: Any, curves: Sequence[Curve], metric: str, style: Mapping[str, Any]) -> None:
    longest = max((curve.steps for curve in curves), key=lambda steps: steps[-1])
    # Counted from the end, so that every point but the first covers as many updates.
    ends = longest[:: -math.ceil(len(longest) / _POINTS)][::-1]
    values = np.array([on_grid(curve, metric, np.append(0, ends)) for curve in curves])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # where no run has a value
        mean, band = np.nanmean(values, axis=0), np.nanpercentile(values, _BAND, axis=0)
    axes.plot(ends, mean, marker="o" if np.isfinite(mean).sum() == 1 else None, **style)
    if len(curves) > 1:
        axes.fill_between(ends, *band, color=style["color"], alpha=0.18, linewidth=0)


def _level_style(index: int) -> dict[str, Any]:
    return {"color": "0.3", "linewidth": 1.2, "linestyle": ("--", ":", "-.")[index % 3]}


def _label(label: str, seeds: Sequence[int]) -> str:
    """`seeds` is its number of runs in each environment."""
    counts = " to ".join(map(str, sorted({min(seeds), max(seeds)})))
    return f"{label} ({counts} seeds)".strip() if max(seeds) > 1 else label
