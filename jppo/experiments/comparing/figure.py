"""A comparison's figure, as wide as a paper's text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.experiments.comparing import statistics
from jppo.experiments.comparing.statistics import Estimate
from jppo.experiments.comparing.study import Method, Study
from jppo.runs.curves import Curve, on_grid
from jppo.runs.figures import add_legend, finish_axes, line_style, new_figure

PANELS = ("iqm", "improvement", "profile", "curves")
_INCHES, _POINTS, _ACROSS = 7.0, 60, 4
_FONTS: Any = {"font.size": 8, "axes.titlesize": 8, "xtick.labelsize": 7, "ytick.labelsize": 7}
# Okabe and Ito's colours, which people with colour blindness tell apart. The dashes do so in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
Estimates = Mapping[Method, Estimate]


def draw(
    study: Study,
    estimates: Mapping[str, Estimates],
    baseline: str | None,
    panels: Sequence[str],
    x: str,
    has_caveats: bool,
) -> Any:
    """`estimates` has those of the first two panels, with the methods in their order."""
    from matplotlib import rc_context

    if strangers := [name for name in panels if name not in PANELS]:
        raise unknown("panel", strangers[0], PANELS)
    if x not in ("step", "seconds"):
        raise unknown("axis", x, ("step", "seconds"))
    if not study.worst:
        raise InputError("There is nothing to plot, since no run has a score yet.")
    pooled = [name for name in panels if name != "curves" and study.shared]
    tasks = [*study.worst] if "curves" in panels else []
    rows = math.ceil(len(tasks) / _ACROSS)
    heights = [max(1.7, 0.7 + 0.17 * len(study.names))] * bool(pooled) + [1.7 * rows] * bool(rows)
    if not heights:
        raise InputError("There is nothing to plot: no environment has scores of every method.")
    styles = {method: _style(i, len(study.names)) for i, method in enumerate(study.names)}
    with rc_context(_FONTS):
        width = _INCHES if max(len(pooled), len(tasks)) > 1 else _INCHES / 2
        figure = new_figure((width, sum(heights)))
        parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for i, name in enumerate(pooled):
            axes = parts[0].add_subplot(1, len(pooled), i + 1)
            if name == "profile":
                _profiles(axes, study, styles)
                continue
            title = "IQM" if name == "iqm" else f"Probability of improvement\nover {baseline}"
            names = {} if i and pooled[i - 1] != "profile" else study.names
            _intervals(axes, estimates[name], names, styles, title)
            axes.set_xlabel(_unit(study) if name == "iqm" else "probability")
            if name == "improvement":
                axes.axvline(0.5, color="0.5", linewidth=0.8, zorder=0)
                axes.set_xlim(-0.02, 1.02)
        for i, task in enumerate(tasks):
            axes = parts[-1].add_subplot(rows, math.ceil(len(tasks) / rows), i + 1)
            _curves(axes, study, task, x, styles)
        if has_caveats:
            figure.suptitle("The notes of the table qualify these results.", color="0.4", size=7)
        if tasks or "profile" in pooled:
            add_legend(figure, [*styles.values()], [*study.names.values()])
    return figure


def _style(index: int, count: int) -> dict[str, Any]:
    own = {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}
    return (own if count <= len(_COLOURS) else line_style(index, count)) | {"linewidth": 1.2}


def _unit(study: Study) -> str:
    return "normalized score" if study.scale else "score"


def _finish(axes: Any, title: str) -> None:
    axes.set_title(title, loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _intervals(axes: Any, estimates: Estimates, names: Any, styles: Any, title: str) -> None:
    for row, (method, found) in enumerate(estimates.items()):
        colour = styles[method]["color"]
        axes.plot(
            [found.low, found.high],
            [row, row],
            color=colour,
            linewidth=6,
            alpha=0.45,
            solid_capstyle="butt",
        )
        axes.plot(found.value, row, marker="|", markersize=9, markeredgewidth=1.6, color=colour)
    axes.set_yticks(range(len(estimates)), [names.get(x, "") for x in estimates], parse_math=False)
    axes.set_ylim(len(estimates) - 0.5, -0.5)
    _finish(axes, title)


def _profiles(axes: Any, study: Study, styles: Any) -> None:
    scores = {method: own for method in study.names if (own := study.normalized(method))}
    every = np.concatenate([x for own in scores.values() for x in own])
    low, high = min(every.min(), 0 if study.scale else math.inf), every.max()
    thresholds = np.linspace(low - 0.02 * (high - low or 1), high + 0.02 * (high - low or 1), 200)
    for method, own in scores.items():
        _band(axes, thresholds, statistics.profile(own, thresholds), styles[method])
    axes.set(xlabel=_unit(study), ylabel="share above it", ylim=(-0.02, 1.02))
    _finish(axes, "Performance profile")


def _curves(axes: Any, study: Study, task: str, x: str, styles: Any) -> None:
    for method in study.names:
        if not (runs := study.counted(method, task)):
            continue
        times = [run.metrics.get(x, np.full(1, np.nan)) for run in runs]
        if untimed := [run for run, own in zip(runs, times, strict=True) if np.isnan(own).any()]:
            raise InputError(
                f"The run {untimed[0].first['run']} has not logged its seconds. Leave it out, or "
                "plot against the step."
            )
        scored = [own for run, own in zip(runs, times, strict=True) if not math.isnan(run.score)]
        shortest = min(scored or times, key=lambda own: own[-1])
        ends = shortest[:: -math.ceil(len(shortest) / _POINTS)][::-1]
        curves = np.array(
            [
                _curve(run, own, ends, study.worst[task])
                for run, own in zip(runs, times, strict=True)
            ]
        )
        _band(axes, ends, statistics.mean_curve(curves), styles[method])
        metric = runs[0].metric
    finish_axes(axes, "")
    if x == "seconds":
        axes.xaxis.set_major_formatter("{x:g}")
    axes.locator_params(axis="x", nbins=4)
    axes.set_xlabel("steps" if x == "step" else "seconds")
    if axes.get_subplotspec().is_first_col():
        axes.set_ylabel("return" if metric.endswith("_return") else metric, parse_math=False)
    _finish(axes, task)


def _curve(run: Any, times: np.ndarray, ends: np.ndarray, worst: float) -> np.ndarray:
    """After its last value it keeps that, or the `worst` score if it has diverged."""
    values = on_grid(Curve(times, run.metrics), run.metric, np.r_[0, ends, np.inf])[:-1]
    last = max(np.flatnonzero(np.isfinite(values)), default=-1)
    values[last + 1 :] = worst if math.isnan(run.score) else values[last]
    return values


def _band(axes: Any, x: np.ndarray, found: np.ndarray, style: Mapping[str, Any]) -> None:
    axes.plot(x, found[0], marker="o" if np.isfinite(found[0]).sum() == 1 else None, **style)
    axes.fill_between(x, *found[1:], color=style["color"], alpha=0.18, linewidth=0)
