"""A run's metrics so far, as arrays and as the rows of its log."""

from collections.abc import Mapping

import numpy as np

from jppo.base.types import float_dtype
from jppo.runs.storage.log import COUNTS, Row
from jppo.sweeps.scores import recent_scores


class MetricHistory:
    """Each metric as `[updates, ...]`. One that an update lacks is NaN there."""

    def __init__(self, columns: Mapping[str, np.ndarray] | None = None) -> None:
        self._columns = dict(columns or {})
        self._length = len(next(iter(self._columns.values()), ()))

    def __len__(self) -> int:
        return self._length

    def drop_last(self) -> None:
        self._length -= 1

    def add_row(self, row: Row) -> None:
        names = row.keys() - {"step", "seconds"}
        dtypes = {name: np.int32 if name in COUNTS else float_dtype() for name in names}
        self.add({name: np.array([row[name]], dtype) for name, dtype in dtypes.items()})

    def add(self, metrics: Mapping[str, np.ndarray]) -> None:
        end = self._length + len(next(iter(metrics.values())))
        for name in self._columns.keys() | metrics.keys():
            column = self._columns[name] if name in self._columns else metrics[name][:0]
            if len(column) < end:
                blank = np.nan if column.dtype.kind == "f" else 0
                more = np.full((2 * end - len(column), *column.shape[1:]), blank, column.dtype)
                column = self._columns[name] = np.concatenate([column, more])
            if name in metrics:
                column[self._length : end] = metrics[name]
        self._length = end

    def columns(self, last: int | None = None) -> dict[str, np.ndarray]:
        start = 0 if last is None else max(0, self._length - last)
        return {name: self._columns[name][start : self._length] for name in sorted(self._columns)}

    def by_run(self) -> dict[str, np.ndarray]:
        """The columns as `[updates, runs]`, also outside a sweep."""
        return {name: x if x.ndim > 1 else x[:, None] for name, x in self.columns().items()}

    def recent(self, metric: str, updates: int) -> np.ndarray:
        """For each run, its score by `metric` in the last `updates`, or the last before, or NaN."""
        if metric not in self._columns:
            return np.full(1, np.nan)
        values = recent_scores(self.by_run(), metric, updates).values
        return np.where(np.isfinite(values), values, np.nan)


def as_rows(metrics: Mapping[str, np.ndarray], first_step: int, steps_each: int) -> list[Row]:
    names = sorted(metrics)
    values = zip(*(metrics[name].tolist() for name in names), strict=True)
    return [
        {"step": first_step + i * steps_each, **dict(zip(names, row, strict=True))}
        for i, row in enumerate(values)
    ]
