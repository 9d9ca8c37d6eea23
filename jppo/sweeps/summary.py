"""Ranking a sweep's settings by the interquartile mean over seeds (Agarwal et al., 2021)."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.config.parsers import parse_argument, real
from jppo.sweeps.labels import Labels, as_text
from jppo.sweeps.scores import LIMIT, learned_nothing, recent_scores

_RESAMPLES = 2000
_COLUMNS = ("iqm", "low", "high", "seeds", "diverged")
_OVER_LIMIT = "over_limit"


@dataclass(frozen=True, kw_only=True, repr=False)
class Summary:
    """A ranked table. `print` shows it.

    Attributes:
        rows: One dict for each setting, best first: its values, then `iqm`, the 95% interval
            `low` to `high`, the number of `seeds`, and how many of them `diverged`. With a cost
            limit, `over_limit` is how many exceed it.
        scores: Each run's score, in the order of the runs.
    """

    rows: list[dict[str, Any]]
    scores: np.ndarray

    def __repr__(self) -> str:
        return as_table(self._table())

    def to_csv(self) -> str:
        """The table as CSV, with numbers in full."""
        text = io.StringIO()
        csv.writer(text).writerows([inert(cell) for cell in row] for row in self._table())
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


def inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


class Scored(NamedTuple):
    """One entry for each run. `excess` is NaN for a run that has no cost limit."""

    values: np.ndarray
    excess: np.ndarray
    diverged: np.ndarray


def score_runs(metrics: Mapping[str, np.ndarray], metric: str, last: float) -> Scored:
    """By the `last` fraction of `metrics`, each of which is `[runs, updates]`."""
    if metric not in metrics:
        raise unknown("metric", metric, metrics)
    columns = {name: x.T for name, x in metrics.items()}
    window = math.ceil(parse_argument("last", real(0, 1, above=True), last) * len(columns[metric]))
    values, excess = recent_scores(columns, metric, window)
    is_lost, episodes = learned_nothing(columns), columns.get("episodes", columns[metric][:0])
    values[is_lost[-1] & (episodes[-window:].sum(axis=0) == 0)] = np.nan  # not an earlier one
    if not any(name.startswith(LIMIT) for name in metrics):
        excess = np.full(len(values), np.nan)
    return Scored(values, excess, ((columns["skipped_updates"] > 0) | is_lost).any(axis=0))


def rank_settings(labels: Labels, scored: Sequence[Scored]) -> Summary:
    """Runs whose `labels` differ only in `seed` are one setting."""
    scores, excess, diverged = map(np.concatenate, zip(*scored, strict=True))
    names = list(dict.fromkeys(name for label in labels for name in label if name != "seed"))
    check_label_names(names)
    groups: dict[tuple[Any, ...], list[int]] = {}
    for run, label in enumerate(labels):
        values: list[Any] = [label.get(name) for name in names]
        setting = tuple(x.item() if hasattr(x, "item") else x for x in values)
        groups.setdefault(setting, []).append(run)

    ranked, has_limits, excess = [], not np.isnan(excess).all(), np.nan_to_num(excess)
    for setting, runs in groups.items():
        row = dict(zip(names, setting, strict=True))
        row |= {_OVER_LIMIT: int(np.sum(excess[runs] > 0))} if has_limits else {}
        cells = (*iqm_with_interval(scores[runs]), len(runs), int(diverged[runs].sum()))
        row |= dict(zip(_COLUMNS, cells, strict=True))
        ranked.append(((row["iqm"] == -math.inf, np.median(excess[runs]), -row["iqm"]), row))
    return Summary(rows=[row for _, row in sorted(ranked, key=lambda x: x[0])], scores=scores)


def check_label_names(names: Iterable[str]) -> None:
    if taken := {"rank", _OVER_LIMIT, *_COLUMNS} & set(names):
        raise InputError(
            f"The label {min(taken)!r} is a column of the table. Give it another name."
        )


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
