"""`plot`: learning curves, and a panel of the diagnostics."""

import fnmatch
import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jppo.config.plain import PathLike
from jppo.core.errors import InputError
from jppo.core.names import unknown
from jppo.core.paths import local_path
from jppo.runs.curves import Curve, group_curves, on_grid
from jppo.runs.storage import files

_POINTS = 100
_BAND = (10, 90)
_MAIN = ("eval_score", "episode_return", "eval_return", "policy_loss")
_STYLES = ("-", "--", ":", "-.")


def plot(
    *sources: Any,
    metrics: str | Sequence[str] | None = None,
    labels: Sequence[Any] | None = None,
    diagnostics: bool = False,
    title: str | None = None,
    out: PathLike | None = None,
) -> Any:
    """Draw the mean over seeds, in a band from their 10th to their 90th percentile.

    Args:
        sources: Runs' folders, results of any kind of run, or dicts from labels to one or a list
            of those. Folders that differ only in their seed make one curve, and a sweep makes one
            for each of its settings.
        metrics: What to draw, each in a panel of its own. By default the return, or a game's
            `eval_score`. A name may be a pattern, such as `episode_sum/*` for the reward's terms.
        labels: A name for each source, where equal names make one curve. Or a dict for each run
            of a sweep, as the `labels` of its plan are.
        diagnostics: Draw every metric.
        out: A file to save to, in the format of its ending.

    Returns:
        The Matplotlib figure, which a notebook shows.
    """
    groups = group_curves(sources, labels)
    if not groups:
        raise InputError("There is nothing to plot: give a run's folder or a result.")
    names = _choose([c for curves in groups.values() for c in curves], metrics, diagnostics)
    columns = min(len(names), 4 if len(names) > 9 else 3)
    rows = math.ceil(len(names) / columns)
    size = (7, 4.2) if len(names) == 1 else (3.6 * columns, 2.5 * rows + 0.6)
    figure = _figure(size)
    for i, name in enumerate(names):
        lines = _draw(figure.add_subplot(rows, columns, i + 1), groups, name)
    _add_legend(figure, lines, [_label(label, len(curves)) for label, curves in groups.items()])
    if title:
        figure.suptitle(title, parse_math=False)
    return _saved(figure, out)


def plot_ratings(rows: Sequence[Mapping[str, Any]], out: PathLike | None) -> Any:
    """Each run's `elo` over its `step`, in a band of two standard errors."""
    figure = _figure((7, 4.2))
    axes, runs = figure.add_subplot(), list(dict.fromkeys(row["run"] for row in rows))
    lines = []
    for i, run in enumerate(runs):
        own = [
            [row[name] for name in ("step", "elo", "error")] for row in rows if row["run"] == run
        ]
        (steps, elo, error), style = np.transpose(own), _style(i, len(runs))
        lines += axes.plot(steps, elo, linewidth=1.6, marker="o", markersize=3, **style)
        band = elo - 2 * error, elo + 2 * error
        axes.fill_between(steps, *band, color=style["color"], alpha=0.18, linewidth=0)
    _finish_axes(axes, "Elo rating, with random play at 0")
    _add_legend(figure, lines, runs if runs[1:] else [])
    return _saved(figure, out)


def _add_legend(figure: Any, lines: list[Any], labels: Sequence[str]) -> None:
    if not any(labels):
        return
    width, height = figure.get_size_inches()
    across = max(1, min(len(labels), int(11 * width // (8 + max(map(len, labels))))))
    figure.set_figheight(height + 0.22 * math.ceil(len(labels) / across))
    blanks = ["x"] * len(lines)  # the legend would drop a label that starts with "_"
    legend = figure.legend(lines, blanks, loc="outside lower center", ncols=across, frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def _saved(figure: Any, out: PathLike | None) -> Any:
    if out is not None:
        path, data = local_path(out, "out"), io.BytesIO()
        ending, known = path.suffix[1:].lower() or "png", figure.canvas.get_supported_filetypes()
        if ending not in known:
            raise unknown("file type for a plot", ending, known)
        figure.savefig(data, format=ending, dpi=130)
        files.write_bytes(path, data.getvalue())
    return figure


def _choose(
    curves: Sequence[Curve], metrics: str | Sequence[str] | None, everything: bool
) -> list[str]:
    known = sorted({name for curve in curves for name in curve.metrics})
    main = [name for name in _MAIN if name in known] or known[:1]
    if metrics and everything:
        raise InputError("diagnostics draws every metric, so leave metrics out.")
    if not metrics:
        return main + [name for name in known if name not in main] if everything else main[:1]
    names = []
    for name in [metrics] if isinstance(metrics, str) else metrics:
        if not (matches := [name] if name in known else fnmatch.filter(known, name)):
            raise unknown("metric", name, known)
        names += matches
    return names


def _draw(axes: Any, groups: dict[str, list[Curve]], metric: str) -> list[Any]:
    lines = []
    for i, curves in enumerate(groups.values()):
        longest = max((curve.steps for curve in curves), key=lambda steps: steps[-1])
        # Counted from the end, so that every point but the first covers as many updates.
        ends = longest[:: -math.ceil(len(longest) / _POINTS)][::-1]
        values = np.array([on_grid(curve, metric, np.append(0, ends)) for curve in curves])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # where no run has a value
            mean, band = np.nanmean(values, axis=0), np.nanpercentile(values, _BAND, axis=0)
        marker = "o" if np.isfinite(mean).sum() == 1 else None
        style = _style(i, len(groups))
        lines += axes.plot(ends, mean, linewidth=1.6, marker=marker, **style)
        if len(curves) > 1:
            axes.fill_between(ends, *band, color=style["color"], alpha=0.18, linewidth=0)
    _finish_axes(axes, metric)
    return lines


def _finish_axes(axes: Any, title: str) -> None:
    from matplotlib.ticker import EngFormatter

    axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    axes.set(xlabel="steps", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _style(index: int, count: int) -> dict[str, Any]:
    """No two curves look alike: ten colours in four kinds of line, or else a range of colours."""
    from matplotlib import colormaps

    if count <= 10 * len(_STYLES):
        return {"color": colormaps["tab10"](index % 10), "linestyle": _STYLES[index // 10]}
    color = colormaps["turbo"].resampled(count)(index)
    return {"color": color, "linestyle": _STYLES[index % len(_STYLES)]}


def _label(label: str, runs: int) -> str:
    return f"{label} ({runs} seeds)".strip() if runs > 1 else label


def _figure(size: tuple[float, float]) -> Any:
    """One that pyplot doesn't know of, so that it opens no window and is freed like any object."""
    from matplotlib.figure import Figure

    class Shown(Figure):
        def _repr_png_(self) -> bytes:
            data = io.BytesIO()
            self.savefig(data, format="png")
            return data.getvalue()

    return Shown(size, layout="constrained")
