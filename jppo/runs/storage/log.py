"""`metrics.jsonl`, with a line for each update, and its copy for TensorBoard."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jppo.core.optional import require

# One update's `step` and metrics. In a sweep each metric is a list with a value for each run.
Row = dict[str, Any]


def read_rows(path: Path) -> Iterator[tuple[Row, int]]:
    """Each row, with the offset of its end. A line that is still being written is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                row = json.loads(line)
                int(row["step"])
            except (ValueError, TypeError, KeyError):
                raise ValueError(
                    f"Line {number} of {path} is damaged. Correct or remove it."
                ) from None
            yield row, file.tell()


def rows_until(path: Path, step: int) -> Iterator[Row]:
    """The rows up to `step`. Once they are read, what follows is cut off, to be written again."""
    end = 0
    for row, offset in read_rows(path) if step else ():
        if row["step"] > step:
            break
        end = offset
        yield row
        if row["step"] == step:  # a power cut may have left anything after it
            break
    if path.exists():
        os.truncate(path, end)


class Log:
    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)

    def write(self, rows: Sequence[Row]) -> None:
        lines = (json.dumps({k: _strict(v) for k, v in row.items()}) + "\n" for row in rows)
        data, start = memoryview("".join(lines).encode()), self._file.tell()
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError:
            self._file.truncate(start)  # whole lines only
            raise

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _strict(value: Any) -> Any:
    if isinstance(value, list):
        return [x if math.isfinite(x) else None for x in value]
    return value if math.isfinite(value) else None


def tensorboard_module() -> Any:
    return require("tensorboardX", "Logging to TensorBoard", "tensorboard")


class TensorBoard:
    """Takes the same rows, and for a sweep writes the mean over its runs."""

    def __init__(self, path: Path, step: int) -> None:
        purge = step + 1 if path.exists() else None  # hides what is about to be written again
        self._writer = tensorboard_module().SummaryWriter(str(path.absolute()), purge_step=purge)

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            for name in (name for name in row if name != "step"):
                if finite := [x for x in np.ravel(row[name]) if math.isfinite(x)]:
                    self._writer.add_scalar(name, sum(finite) / len(finite), row["step"])

    def sync(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
