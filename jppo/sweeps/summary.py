"""Ranking a sweep's settings by the interquartile mean over seeds (Agarwal et al., 2021)."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jppo.config.parsers import parse_argument, real
from jppo.core.collectives import fetch
from jppo.core.errors import InputError
from jppo.core.names import unknown
from jppo.sweeps.labels import as_text, labels_of
from jppo.train.result import Result

_RESAMPLES = 2000
_COLUMNS = ("iqm", "low", "high", "seeds", "diverged")


@dataclass(frozen=True, kw_only=True, repr=False)
class Summary:
    """A ranked table. `print` shows it.

    Attributes:
        rows: One dict for each setting, best first: its values, then `iqm`, the 95% interval
            `low` to `high`, the number of `seeds`, and how many of them `diverged`.
        scores: Each run's score, in the order of the runs.
    """

    rows: list[dict[str, Any]]
    scores: np.ndarray

    def __repr__(self) -> str:
        return as_table(self._table())

    def to_csv(self) -> str:
        """The table as CSV, with numbers in full."""
        text = io.StringIO()
        csv.writer(text).writerows([_inert(cell) for cell in row] for row in self._table())
        return text.getvalue()

    def _table(self) -> list[list[Any]]:
        names = list(self.rows[0])
        body = [[rank, *(row[name] for name in names)] for rank, row in enumerate(self.rows, 1)]
        return [["rank", *names], *body]


def as_table(table: Sequence[Sequence[Any]]) -> str:
    """A header and its rows, in aligned columns."""
    columns = [_shown(*column) for column in zip(*table, strict=True)]
    widths = [max(map(len, column)) for column in columns]
    rows = zip(*columns, strict=True)
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def is_summary_csv(text: str) -> bool:
    """Whether `text` has the header and the ranks that `Summary.to_csv` writes."""
    header, *rows = text.splitlines() or [""]
    has_ranks = all(row.startswith(f"{rank},") for rank, row in enumerate(rows, 1))
    return header.startswith("rank,") and header.endswith(",".join(_COLUMNS)) and has_ranks


def _shown(name: str, *cells: Any) -> list[str]:
    texts = [f"{x:.4g}" if isinstance(x, float) else str(x) for x in cells]
    texts = [str(name), *(texts if name in _COLUMNS else as_text(cells))]
    return [text if text.isprintable() else repr(text) for text in texts]


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def summarize(
    result: Result,
    labels: Sequence[Mapping[str, Any]] | None = None,
    *,
    metric: str = "episode_return",
    last: float = 0.05,
) -> Summary:
    """Score each run of a sweep, and rank the settings, highest first.

    A run's score is the mean of `metric` over the `last` fraction of its updates; for the return
    and the length, over the episodes that ended there. Runs whose labels differ only in `seed`
    are one setting. Without `labels`, so are those with the same hyperparameters and environment
    parameters. A run has diverged if it skipped a gradient step, or dropped a whole rollout. One
    with no score counts as the worst rather than being left out, which would flatter its setting.
    """
    if metric not in result.metrics:
        raise unknown("metric", metric, result.metrics)
    needed = (metric, "episodes", "skipped_updates", "dropped_episodes", "policy_loss")
    metrics = fetch({name: result.metrics[name] for name in needed if name in result.metrics})
    values, episodes, is_lost = metrics[metric], metrics["episodes"], learned_nothing(metrics)
    skipped = metrics["skipped_updates"] + is_lost
    if values.ndim != 2:
        raise InputError(f"summarize needs metrics of [runs, updates]; got {values.shape}.")
    labels = labels_of(result) if labels is None else labels
    if len(labels) != len(values):
        raise InputError(f"There are {len(labels)} labels for {len(values)} runs.")
    window = math.ceil(parse_argument("last", real(0, 1, above=True), last) * values.shape[1])
    weights = weights_of(metric, values, episodes, skipped)
    scores = np.array([recent_mean(*run, window) for run in zip(values, weights, strict=True)])
    scores[is_lost[:, -1] & (episodes[:, -window:].sum(axis=1) == 0)] = np.nan  # not an earlier one

    names = list(dict.fromkeys(name for label in labels for name in label if name != "seed"))
    check_label_names(names)
    groups: dict[tuple[Any, ...], list[int]] = {}
    for run, label in enumerate(labels):
        setting: list[Any] = [label.get(name) for name in names]
        groups.setdefault(tuple(x.item() if hasattr(x, "item") else x for x in setting), []).append(
            run
        )

    rows = []
    for setting_values, runs in groups.items():
        cells = (*iqm_with_interval(scores[runs]), len(runs), int(skipped[runs].any(axis=1).sum()))
        rows.append(dict(zip([*names, *_COLUMNS], [*setting_values, *cells], strict=True)))
    return Summary(rows=sorted(rows, key=lambda row: -row["iqm"]), scores=scores)


def learned_nothing(metrics: Mapping[str, np.ndarray]) -> np.ndarray:
    """For each update, whether all of it was skipped or dropped as not finite."""
    is_faulty = (metrics["skipped_updates"] > 0) | (metrics.get("dropped_episodes", 0) > 0)
    return is_faulty & np.isnan(metrics.get("policy_loss", 0.0))


def check_label_names(names: Iterable[str]) -> None:
    if taken := {"rank", *_COLUMNS} & set(names):
        raise InputError(
            f"The label {min(taken)!r} is a column of the table. Give it another name."
        )


def is_mean_over_episodes(metric: str, values: np.ndarray, episodes: np.ndarray) -> bool:
    """An algorithm's metric may have such a name, and yet have a value where no episode ended."""
    return metric.startswith("episode_") and bool(np.isnan(values[episodes == 0]).all())


def weights_of(
    metric: str, values: np.ndarray, episodes: np.ndarray, skipped: np.ndarray
) -> np.ndarray:
    """Each update's weight in a mean of `metric`. It is 0 where the metric was not measured.

    A NaN in an update that skipped steps comes from divergence, and is not left out.
    """
    if is_mean_over_episodes(metric, values, episodes):
        return episodes
    is_diverged = (skipped > 0) & (not metric.startswith("eval_"))
    return (~np.isnan(values) | is_diverged).astype(int)


def recent_mean(values: np.ndarray, weights: np.ndarray, window: int) -> float:
    """The mean over the last `window`. If that has no value, the last one before it is used."""
    start = max(0, len(values) - window)
    recent = start + np.flatnonzero(weights[start:])
    if not len(recent) and not len(recent := np.flatnonzero(weights)[-1:]):
        return math.nan
    return float(np.average(values[recent].astype(float), weights=weights[recent]))


def iqm_with_interval(scores: np.ndarray) -> tuple[float, float, float]:
    """The mean of the middle half of `scores`, and its 95% percentile bootstrap interval.

    One score has no interval.

    >>> iqm_with_interval(np.array([0.0, 1, 3, 100]))[0]
    2.0
    """
    scores = np.where(np.isfinite(scores), scores, -np.inf)
    cut = len(scores) // 4

    def iqm(samples: np.ndarray) -> np.ndarray:
        return np.sort(samples)[..., cut : len(scores) - cut].mean(axis=-1)

    if len(scores) == 1:
        return float(scores[0]), math.nan, math.nan
    resampled = iqm(np.random.default_rng(0).choice(scores, (_RESAMPLES, len(scores))))
    low, high = np.quantile(resampled, [0.025, 0.975], method="nearest")
    return float(iqm(scores)), float(low), float(high)
