"""Going on from a folder's last checkpoint. Nothing in the folder changes until all is checked."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.runs import cluster, records
from jppo.runs.continuity import how_to_allow
from jppo.runs.history import MetricHistory
from jppo.runs.jobs.base import Job
from jppo.runs.preparing import Start
from jppo.runs.storage.arrays import from_arrays
from jppo.runs.storage.checkpoints import Checkpoint
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.log import Row, read_rows


def resume(
    job: Job, folder: Folder | None, first_start: Callable[[], Start], allowed: Collection[str]
) -> Start:
    """The start from the last checkpoint, or if there is none the `first_start`."""
    found = cluster.on_first(lambda: _read(job, folder, allowed))
    step, arrays, columns, seconds, log_size = found
    if arrays is None:
        start = first_start()
    else:
        exported, updates = from_arrays(arrays, job.like), step // job.steps_per_update
        history = MetricHistory(jax.tree.map(np.array, columns))
        start = Start(lambda: job.adopt(exported, updates), updates, history, float(seconds))
    cluster.on_first(lambda: _rewind(folder, step, log_size))
    return start


def _read(job: Job, folder: Folder | None, allowed: Collection[str]) -> list[Any]:
    """The step, the checkpoint's arrays, the metrics and seconds up to it, and its lines' size."""
    assert folder is not None
    if (checkpoint := folder.checkpoints.load()) is None:
        return [0, None, {}, 0.0, 0]
    _check(job, folder, checkpoint)
    log_size, history, logged = 0, MetricHistory(), set()
    row: Row = {}
    for row, log_size in read_rows(folder.log, checkpoint.step):  # noqa: B007
        history.add_row(row)
        logged.add(row["step"] // job.steps_per_update)
    updates = checkpoint.step // job.steps_per_update
    if job.population and "log" not in allowed:
        first = updates - (updates - 1) % job.updates_per_generation
        if lacking := set(range(first, updates + 1)) - logged:
            raise InputError(
                f"{folder.log} lacks the row of step {min(lacking) * job.steps_per_update:,}, by "
                "which the population ranks this generation. Restore it, or the runs are ranked "
                f"without. {how_to_allow(['log'])}"
            )
    if len(history) != updates:
        warnings.warn(
            f"The log in {folder.path} has {len(history):,} lines for the {updates:,} updates so "
            "far. Training continues, but the log will have a gap.",
            stacklevel=2,
        )
    seconds = row.get("seconds") if updates in logged else None
    total = np.array(seconds, float).sum()
    return [checkpoint.step, checkpoint.arrays, history.columns(), np.asarray(total), log_size]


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
