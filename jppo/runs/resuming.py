"""Going on from a folder's last checkpoint. Nothing in the folder changes until all is checked."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jppo.core.errors import InputError
from jppo.runs import hosts, migrations, records
from jppo.runs.history import MetricHistory
from jppo.runs.jobs.base import Job
from jppo.runs.loop import Start
from jppo.runs.storage.arrays import from_arrays
from jppo.runs.storage.checkpoints import Checkpoint
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.log import read_rows


def resume(job: Job, folder: Folder | None, first_start: Callable[[], Start]) -> Start:
    """The start from the last checkpoint, or if there is none the `first_start`."""
    step, arrays, columns, log_size = hosts.on_first(lambda: _read(job, folder))
    if arrays is None:
        start = first_start()
    else:
        exported, updates = from_arrays(arrays, job.like), step // job.steps_per_update
        history = MetricHistory(jax.tree.map(np.array, columns))
        start = Start(lambda: job.adopt(exported, updates), updates, history)
    hosts.on_first(lambda: _rewind(folder, step, log_size))
    return start


def _read(job: Job, folder: Folder | None) -> list[Any]:
    """The step, the checkpoint's arrays, the metrics up to it, and the size of their lines."""
    assert folder is not None
    if (checkpoint := folder.checkpoints.load()) is None:
        return [0, None, {}, 0]
    arrays = migrations.completed(checkpoint.arrays, job.like)
    _check(job, folder, dataclasses.replace(checkpoint, arrays=arrays))
    log_size, history = 0, MetricHistory()
    for row, log_size in read_rows(folder.log, checkpoint.step):  # noqa: B007
        history.add_row(row)
    if len(history) != (updates := checkpoint.step // job.steps_per_update):
        warnings.warn(
            f"The log in {folder.path} has {len(history):,} lines for the {updates:,} updates so "
            "far. Training continues, but the log will have a gap.",
            stacklevel=2,
        )
    return [checkpoint.step, arrays, history.columns(), log_size]


def _check(job: Job, folder: Folder, checkpoint: Checkpoint) -> None:
    records.refuse_edits(folder, checkpoint)
    if checkpoint.step > (total := job.config.num_updates * job.steps_per_update):
        raise InputError(
            f"The run in {folder.path} is at step {checkpoint.step:,}, past {total:,}. "
            "Ask for at least that many steps."
        )
    try:
        from_arrays(checkpoint.arrays, job.like)
    except InputError as error:
        raise InputError(
            f"The checkpoint in {folder.path} does not fit this run: {error}."
        ) from None


def _rewind(folder: Folder | None, step: int, log_size: int) -> None:
    """Set aside all that came after `step`, which the run is about to write again."""
    assert folder is not None
    folder.checkpoints.set_aside_after(step)
    if (aside := folder.cut_log(log_size)) is not None and not step:
        warnings.warn(
            f"{folder.path} has a log but no checkpoint, so the run starts from the beginning. The "
            f"old log is kept as {aside}.",
            stacklevel=2,
        )
