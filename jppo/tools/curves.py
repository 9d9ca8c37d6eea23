"""From folders and results to groups of learning curves, one curve for each seed."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jppo.runs.history import MetricHistory
from jppo.storage import files
from jppo.storage.folder import Folder
from jppo.storage.log import read_rows


@dataclass(frozen=True)
class Curve:
    """One run. `steps` and each of the `metrics` are `[updates]`."""

    steps: np.ndarray
    metrics: Mapping[str, np.ndarray]


def group_curves(sources: Sequence[Any]) -> dict[str, list[Curve]]:
    """Curves by label. A sweep's setting has one, as do folders that differ only in seed."""
    groups: dict[Any, tuple[list[str], str, list[Curve]]] = {}
    sources = [
        x for source in sources for x in (source if isinstance(source, list | tuple) else [source])
    ]
    for i, source in enumerate(sources):
        named = source.items() if isinstance(source, Mapping) else [(None, source)]
        for label, members in named:
            for member in members if isinstance(members, list | tuple) else [members]:
                name, identity, runs = _read(member, f"run {i + 1}" if len(sources) > 1 else "")
                if label is not None:
                    name, identity = str(label), label
                for setting, curve in runs:
                    names, _, curves = groups.setdefault(
                        (identity or i, setting), ([], setting, [])
                    )
                    names += [name] * (name not in names)
                    curves.append(curve)
    labelled: dict[str, list[Curve]] = {}
    is_one_source = len({identity for identity, _ in groups}) == 1
    for names, setting, curves in groups.values():
        name = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        label = setting if setting and is_one_source else ": ".join(filter(None, (name, setting)))
        while label in labelled:
            label += "'"
        labelled[label] = curves
    return labelled


def _read(source: Any, fallback: str) -> tuple[str, str | None, list[tuple[str, Curve]]]:
    """A name, what the same run with other seeds would share, and each run's setting and curve."""
    if isinstance(source, str | os.PathLike):
        folder = Folder(source)
        record, steps = folder.record(), []
        rows = (steps.append(row["step"]) or row for row, _ in read_rows(folder.log))  # type: ignore[func-returns-value]
        metrics = {name: x.T for name, x in MetricHistory.of_rows(rows).columns().items()}
        if not steps:
            raise ValueError(f"The run in {folder.path} has logged nothing yet.")
        # A record can't tell one network or environment of the user's from another.
        own = os.path.abspath(folder.path) if record.parts else None
        alike = [
            record.config | {"num_devices": None},
            own,
            record.data,
            record.options["init_from"],
        ]
        name, identity = Path(os.path.abspath(folder.path)).name, json.dumps(files.to_plain(alike))
        return name, identity, _split(np.array(steps), metrics, record.runs)
    if not hasattr(source, "metrics"):
        raise ValueError(
            f"Expected a run's folder or a result to plot; got {type(source).__name__}."
        )
    metrics = {name: np.asarray(x) for name, x in source.metrics.items()}
    updates = next(iter(metrics.values())).shape[-1]
    total = float(np.max(source.state.learner.steps.as_float()))
    steps_so_far = np.arange(1, updates + 1) * total / updates
    return fallback, None, _split(steps_so_far, metrics, getattr(source, "labels", None))


def _split(
    steps: np.ndarray, metrics: Mapping[str, np.ndarray], labels: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, Curve]]:
    table = {name: x.reshape(-1, len(steps)) for name, x in metrics.items()}
    runs = []
    for i in range(len(next(iter(table.values())))):
        label = labels[i] if labels else {}
        setting = ", ".join(f"{k}={v:.4g}" for k, v in label.items() if k != "seed")
        runs.append((setting, Curve(steps, {name: x[i] for name, x in table.items()})))
    return runs


def on_grid(curve: Curve, metric: str, edges: np.ndarray) -> np.ndarray:
    """The mean of `metric` between each two `edges`, and NaN outside the span of its values.

    Returns and lengths are means over episodes. Gaps are bridged by straight lines.
    """
    values = np.asarray(curve.metrics.get(metric, np.full(len(curve.steps), np.nan)), float)
    weights = (
        curve.metrics["episodes"]
        if metric.startswith("episode_") and metric in curve.metrics
        else 1.0
    )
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
