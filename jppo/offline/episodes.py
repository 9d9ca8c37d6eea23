"""Where the episodes of logged data end. They are never joined or split without a warning."""

import warnings

import jax
import numpy as np

from jppo.core.trees import take
from jppo.offline.cells import read_flags, shaped
from jppo.offline.dataset import Dataset
from jppo.offline.naming import EPISODE_IDS, FIRST_FLAGS, LAST_FLAGS, Columns, root_of


def stated_ends(columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    """The rows that the columns mark as terminated, and as ending in any way."""
    timeouts = read_flags(columns, "timeouts") if "timeouts" in columns else None
    if "terminals" in columns:
        terminated = read_flags(columns, "terminals")
    else:
        name = "dones" if "dones" in columns else "done"
        terminated = read_flags(columns, name) & (True if timeouts is None else ~timeouts)
        if timeouts is None:
            _warn(f"Each of {name!r} is taken as a termination. Mark time limits in 'timeouts'.")
    ended = terminated | (False if timeouts is None else timeouts)
    has_timeouts = timeouts is not None and timeouts[:-1].any()
    for name, others in _other_ends(columns).items():
        if not has_timeouts:
            ended[:-1] |= others
        elif (others & ~ended[:-1]).any():
            _warn(f"The column {name!r} ends episodes where 'timeouts' does not, and is ignored.")
    return terminated, ended


def says_nothing_of_episodes(columns: Columns) -> bool:
    """Whether no column ends an episode, or could show that none ends."""
    telling = ("next_observations", *FIRST_FLAGS, *EPISODE_IDS)
    flags = (columns[name] for name in ("terminals", "timeouts", *LAST_FLAGS) if name in columns)
    return not (any(root_of(name) in telling for name in columns) or any(map(np.any, flags)))


def with_breaks(dataset: Dataset, has_timeouts: bool) -> Dataset:
    """Without timeouts, an episode's record ends where the next row does not follow from a row."""
    breaks = np.zeros(len(dataset), bool)
    for obs, after in zip(*map(jax.tree.leaves, (dataset.obs, dataset.next_obs)), strict=True):
        differs = after[:-1] != obs[1:]
        if obs.dtype.kind == "f":  # rounding, as when only one of the two was stored in full
            differs[differs] = ~np.isclose(after[:-1][differs], obs[1:][differs], 1e-5, 1e-7)
        breaks[:-1] |= differs.any(axis=tuple(range(1, obs.ndim)))
    breaks &= ~np.asarray(dataset.ended)
    problem = "does not start from the 'next_observations' of the row before"
    if has_timeouts:
        if breaks.any():
            _warn(
                f"Row {breaks.argmax() + 1} {problem}, though no episode ends there. It stays in "
                "that episode. If it begins another, mark the row before in 'timeouts'."
            )
        return dataset
    if breaks.mean() > 0.5:
        _warn(f"Nearly every row {problem}, so each is taken as an episode of its own.")
    return dataset.replace(truncated=dataset.truncated | breaks)


def with_next_obs(dataset: Dataset) -> Dataset:
    """Each row's successor is the next row. A truncated one has none, so it only serves as that."""
    rows = np.flatnonzero(~dataset.truncated)
    kept = take(dataset, rows)
    following = np.where(kept.terminated, rows, rows + 1)
    return kept.replace(
        next_obs=take(dataset.obs, following), truncated=dataset.truncated[following]
    )


def _other_ends(columns: Columns) -> dict[str, np.ndarray]:
    """For each further column that tells episodes apart, the ends among all rows but the last."""
    found = {}
    for name in (name for name in columns if name in LAST_FLAGS + FIRST_FLAGS + EPISODE_IDS):
        if columns[name][0].size != 1:
            continue
        column = shaped(columns, name, ())
        if name in EPISODE_IDS:
            found[name] = column[1:] != column[:-1]
        else:
            flags = read_flags(columns, name)
            found[name] = flags[:-1] if name in LAST_FLAGS else flags[1:]
    return found


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
