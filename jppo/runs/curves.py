"""From folders and results to groups of learning curves, one curve for each seed."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jppo.config.plain import to_plain
from jppo.core.errors import InputError
from jppo.runs.history import MetricHistory
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.log import read_rows
from jppo.sweeps.labels import Labels, labels_of, runs_by_setting
from jppo.sweeps.summary import is_mean_over_episodes


@dataclass(frozen=True)
class Curve:
    """One run. `steps` and each of the `metrics` are `[updates]`."""

    steps: np.ndarray
    metrics: Mapping[str, np.ndarray]


def group_curves(
    sources: Sequence[Any], labels: Sequence[Any] | None = None
) -> dict[str, list[Curve]]:
    """Curves by label. A sweep's setting has one, as do folders that differ only in seed."""
    groups: dict[Any, tuple[list[str], str, list[Curve]]] = {}
    sources, run_labels = _apply_labels([x for source in sources for x in _listed(source)], labels)
    for i, source in enumerate(sources):
        for label, members in source.items() if isinstance(source, Mapping) else [(None, source)]:
            for member in _listed(members):
                fallback = f"run {i + 1}" if len(sources) > 1 else ""
                name, identity, runs = _read(member, fallback, run_labels)
                if label is not None:
                    name, identity = str(label), label
                for setting, curve in runs:
                    names, _, curves = groups.setdefault(
                        (i if identity is None else (identity,), setting), ([], setting, [])
                    )
                    if name not in names:
                        names.append(name)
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


def _listed(source: Any) -> Sequence[Any]:
    return source if isinstance(source, list | tuple) else [source]


def _apply_labels(sources: list[Any], labels: Any) -> tuple[list[Any], Labels | None]:
    """The sources under their names, or else the labels of the runs within each source."""
    if labels is None:
        return sources, None
    labels = [labels] if isinstance(labels, str) else list(labels)
    if labels and all(isinstance(label, Mapping) for label in labels):
        return sources, labels
    if any(isinstance(source, Mapping) for source in sources):
        raise InputError("A dict of sources already names them, so leave labels out.")
    if len(labels) != len(sources):
        raise InputError(
            f"There are {len(labels)} labels for {len(sources)} sources. Give a name for each "
            "source, or the labels of a sweep's plan."
        )
    return [{str(label): source} for label, source in zip(labels, sources, strict=True)], None


def _read(
    source: Any, fallback: str, labels: Labels | None
) -> tuple[str, str | None, list[tuple[str, Curve]]]:
    """A name, what the same run with other seeds would share, and each run's setting and curve."""
    if isinstance(source, str | os.PathLike):
        folder = Folder(source)
        record, rows = folder.record(), [row for row, _ in read_rows(folder.log)]
        metrics = {name: x.T for name, x in MetricHistory.of_rows(rows).columns().items()}
        steps = [row["step"] for row in rows]
        if not steps:
            raise InputError(f"The run in {folder.path} has logged nothing yet.")
        # A record can tell one part of the user's from another only if it has a name.
        unnamed = set(record.parts) - set(record.part_names or ())
        own = os.path.abspath(folder.path) if unnamed else None
        alike = [
            record.config | {"num_devices": None},
            own,
            [record.data, record.env_params],
            [record.part_names, record.algorithm, record.population],
            record.options["init_from"],
        ]
        name, identity = Path(os.path.abspath(folder.path)).name, json.dumps(to_plain(alike))
        runs = _split(np.array(steps), metrics, labels or record.runs or [{}], record.population)
        return name, identity, runs
    if not hasattr(source, "metrics"):
        raise InputError(
            f"Expected a run's folder or a result to plot; got {type(source).__name__}."
        )
    metrics = {name: np.asarray(x) for name, x in source.metrics.items()}
    updates = next(iter(metrics.values())).shape[-1]
    total = float(np.max(source.state.learner.steps.as_float()))
    steps_so_far = np.arange(1, updates + 1) * total / updates
    return fallback, None, _split(steps_so_far, metrics, labels or labels_of(source), None)


def _split(
    steps: np.ndarray, metrics: Mapping[str, np.ndarray], labels: Labels, population: Any
) -> list[tuple[str, Curve]]:
    table = {name: x.reshape(-1, len(steps)) for name, x in metrics.items()}
    if len(labels) != (count := len(next(iter(table.values())))):
        raise InputError(f"There are {len(labels)} labels for {count} runs.")
    return [
        (setting, Curve(steps, {name: x[i] for name, x in table.items()}))
        for setting, runs in runs_by_setting(labels, bool(population)).items()
        for i in runs
    ]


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
