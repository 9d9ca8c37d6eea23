"""`metrics.jsonl`, with a line for each update."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from jppo.base.errors import InputError
from jppo.runs.storage import files

# One update's `step`, `seconds` and metrics. In a sweep, all but the step are lists, by run.
Row = dict[str, Any]

# The metrics that are whole numbers. Any other is a float, or null if it is not finite.
COUNTS = (
    *("episodes", "dropped_episodes", "empty_masks", "skipped_updates"),
    *("env_restarts", "parent"),
)
_NUMBERS = {int, float, bool, type(None)}


def read_rows(path: Path, until: float = math.inf) -> Iterator[tuple[Row, int]]:
    """Each row up to the step `until`, with the offset of its end.

    A line that is still being written is left out. The lines after `until` are read too, since a
    wrong step in an early one would otherwise pass for the end.
    """
    if not path.exists():
        return
    step, before, shapes = 0, 0, set[int | None]()
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                row = json.loads(line)
                shapes |= _lengths(row)
                if len(shapes) != 1 or not isinstance(row["step"], int) or row["step"] <= 0:
                    raise ValueError(line)
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                # A power cut may have left anything after the row of `until`.
                if step >= until or not line.endswith(b"\n"):
                    continue
                raise InputError(
                    f"Line {number} of {path} is damaged. Correct or remove it."
                ) from None
            if row["step"] <= min(step, until):
                raise InputError(
                    f"{path} is damaged: line {before} has the step {step:,}, and line {number} "
                    f"has {row['step']:,}, but the steps must rise. Correct or remove the line "
                    "that is wrong."
                )
            step, before = row["step"], number
            if step <= until:
                yield row, file.tell()


def read_columns(path: Path) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The steps, and all else as `[runs, updates]`. What a row lacks is NaN, or a count of 0."""
    rows, columns = [row for row, _ in read_rows(path)], {}
    for name in sorted(set().union(*rows) - {"step"}):
        first = next(row[name] for row in rows if name in row)
        blank: Any = 0 if name in COUNTS else None
        blank = [blank] * len(first) if isinstance(first, list) else blank
        values = np.array([row.get(name, blank) for row in rows], int if name in COUNTS else float)
        columns[name] = values.reshape(len(rows), -1).T
    return np.array([row["step"] for row in rows], int), columns


def _lengths(row: Row) -> set[int | None]:
    """The numbers of runs that its metrics have values for, or None outside a sweep."""
    values = [x for name, x in row.items() if name != "step"]
    counts = [row[name] for name in COUNTS if name in row]
    lengths: set[int | None] = {None} if values else set()
    if values and isinstance(values[0], list):
        lengths, values, counts = set(map(len, values)), [*chain(*values)], [*chain(*counts)]
    are_counts = all(isinstance(x, int) and 0 <= x < 2**31 for x in counts)
    if not (are_counts and set(map(type, values)) <= _NUMBERS):
        raise ValueError(row)
    return lengths


class Log:
    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("ab", buffering=0)

    def is_in_place(self) -> bool:
        """Whether its path still leads to this file."""
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def drop_last(self) -> None:
        """Remove the last row, which is about to be written again."""
        *_, end, _ = 0, *(end for _, end in read_rows(self._path))
        self._file.seek(self._file.truncate(end))

    def write(self, rows: Sequence[Row]) -> None:
        lines = (json.dumps({k: _strict(v) for k, v in row.items()}) + "\n" for row in rows)
        files.append(self._file, "".join(lines).encode())

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _strict(value: Any) -> Any:
    if isinstance(value, list):
        return [x if math.isfinite(x) else None for x in value]
    return value if math.isfinite(value) else None
