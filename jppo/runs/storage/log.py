"""`metrics.jsonl`, with a line for each update."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jppo.base.errors import InputError
from jppo.runs.storage import files

# One update's `step` and metrics. In a sweep each metric is a list with a value for each run.
Row = dict[str, Any]

# The metrics that are whole numbers. Any other is a float, or null if it is not finite.
COUNTS = (
    *("episodes", "dropped_episodes", "empty_masks", "skipped_updates"),
    *("env_restarts", "parent"),
)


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
                shapes |= {_length(name, x) for name, x in row.items() if name != "step"}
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


def _length(name: str, value: Any) -> int | None:
    """The number of runs that a metric has a value for, or None outside a sweep."""
    for x in value if isinstance(value, list) else [value]:
        is_count = isinstance(x, int) and 0 <= x < 2**31
        if not (is_count if name in COUNTS else isinstance(x, int | float | None)):
            raise ValueError(name)
    return len(value) if isinstance(value, list) else None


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
