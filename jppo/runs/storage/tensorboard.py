"""The log's copy for TensorBoard."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jppo.core.optional import require
from jppo.runs.storage.log import Row

_SUFFIX = ".jppo"
# TensorBoard tells curves apart only by their folders, and each needs a thread and an open file.
_MOST_FOLDERS = 64


def tensorboard_module() -> Any:
    return require("tensorboardX", "Logging to TensorBoard", "tensorboard")


def event_files(folder: Path) -> Iterator[tuple[Path, bool]]:
    """The event files in `folder` and in those of its settings, and whether jppo marked each."""
    for path in sorted(folder.rglob("events.out.tfevents.*")):
        if path.parent == folder or path.suffix == _SUFFIX:
            yield path, path.suffix == _SUFFIX


class TensorBoard:
    """Takes the log's rows. For each of a sweep's `settings` it writes the mean of those runs."""

    def __init__(self, path: Path, step: int, settings: Mapping[str, Sequence[int]]) -> None:
        purge = step + 1 if path.exists() else None  # hides what is about to be written again
        self._writers: dict[Path, Any] = {}
        self._curves: list[tuple[Any, str, Sequence[int]]] = []
        for i, (setting, runs) in enumerate(settings.items()):
            name = f"{i} {re.sub(r'[^A-Za-z0-9_.,=+ -]', '_', setting)[:100]}"
            folder, suffix = path, ""
            if len(settings) > _MOST_FOLDERS:
                suffix = f"/{name}"
            elif len(settings) > 1:
                folder = path / name
            if folder not in self._writers:
                self._writers[folder] = tensorboard_module().SummaryWriter(
                    str(folder.absolute()), purge_step=purge, filename_suffix=_SUFFIX
                )
            self._curves.append((self._writers[folder], suffix, runs))

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            for name in (name for name in row if name != "step"):
                values = np.ravel(row[name]).tolist()
                for writer, suffix, runs in self._curves:
                    if finite := [values[i] for i in runs if math.isfinite(values[i])]:
                        writer.add_scalar(name + suffix, sum(finite) / len(finite), row["step"])

    def sync(self) -> None:
        for writer in self._writers.values():
            writer.flush()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
