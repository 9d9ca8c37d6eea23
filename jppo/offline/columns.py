"""From columns under D4RL's names to a `Dataset`, or to an error that names the column and the row.

Columns are flat: the part `position` of a dict observation is `observations/position`.
"""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jppo.core.names import nearest
from jppo.core.trees import take
from jppo.core.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.arrange import same_layout
from jppo.envs.spaces import Box, Discrete, Leaf, MultiBinary, MultiDiscrete
from jppo.offline.dataset import Dataset, Spaces

Columns = dict[str, np.ndarray]
REQUIRED = ("observations", "actions", "rewards", "terminals")
KNOWN = (*REQUIRED, "timeouts", "next_observations")
_LIKE_TIMEOUTS = re.compile("trunc|time_?(out|limit)|^dones?$|episode_(start|end)")
_MOST_CHOICES = 100_000


def flatten(tree: Any, prefix: str = "") -> Columns:
    """Nested dicts and tuples of arrays as columns."""
    if not isinstance(tree, Mapping | tuple):
        try:
            return {prefix: np.asarray(tree)}
        except ValueError:
            raise ValueError(f"The rows of the column {prefix!r} differ in shape.") from None
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    parts = (flatten(part, f"{prefix}/{name}" if prefix else str(name)) for name, part in items)
    return {name: column for part in parts for name, column in part.items()}


def to_columns(dataset: Dataset) -> Columns:
    named = {
        "observations": dataset.obs,
        "actions": dataset.actions,
        "rewards": dataset.rewards,
        "terminals": dataset.terminated,
        "timeouts": dataset.truncated,
        "next_observations": dataset.next_obs,
    }
    return flatten(named | dataset.extras)


def from_columns(columns: Columns, known: Spaces | None) -> Dataset:
    """Without `known` spaces, they are read off the data."""
    columns = {name: column for name, column in columns.items() if is_column(name, column.shape)}
    _check_table(columns)
    known = known or Spaces(
        _infer(columns, "observations", _observation_leaf), _infer(columns, "actions", _action_leaf)
    )
    terminated = _flags(columns, "terminals")
    truncated = _flags(columns, "timeouts") if "timeouts" in columns else np.zeros_like(terminated)
    truncated[-1] = True  # an unfinished last episode
    obs = _fit(columns, "observations", known.observation)
    has_next = any(_root(name) == "next_observations" for name in columns)
    dataset = Dataset(
        obs=obs,
        actions=_fit(columns, "actions", known.action, is_bounded=True),
        rewards=_fit(columns, "rewards", Box(-np.inf, np.inf, (), float_dtype())),
        terminated=terminated,  # type: ignore[arg-type]
        truncated=truncated & ~terminated,
        next_obs=_fit(columns, "next_observations", known.observation) if has_next else None,
        extras=_extras(columns),
        spaces=known,
    )
    if not has_next:
        return _with_next_obs(dataset)
    return dataset if "timeouts" in columns else _with_breaks(dataset)


def is_column(name: str, shape: tuple[int, ...]) -> bool:
    """Files also hold facts about the whole dataset: single values, and D4RL's `metadata`."""
    return _root(name) in KNOWN or (len(shape) > 0 and _root(name) != "metadata")


def _root(name: str) -> str:
    return name.partition("/")[0]


def _check_table(columns: Columns) -> None:
    roots = dict.fromkeys(map(_root, columns))
    for name in (name for name in KNOWN[:-1] if name not in roots):
        others = [root for root in roots if root not in KNOWN]
        # A column of time limits under another name would join episodes without a word.
        limits = (other for other in others if _LIKE_TIMEOUTS.search(other.lower()))
        near = nearest(name, others) if name in REQUIRED else next(limits, None)
        if name in REQUIRED or near:
            hint = (
                f"Rename {near!r} if that is it, or else add one."
                if near
                else f"It has {list(roots)}."
            )
            raise ValueError(f"The data has no column {name!r}. {hint}")
    first = next(name for name in columns if _root(name) == "observations")
    rows = np.shape(columns[first])[:1]
    for name, column in columns.items():
        if column.ndim == 0 or column.shape[:1] != rows:
            raise ValueError(
                f"The column {name!r} has {len(column) if column.ndim else 'no'} rows, but "
                f"{first!r} has {rows[0] if rows else 'none'}."
            )
        if _root(name) in KNOWN and column.dtype.kind not in "biuf":
            raise ValueError(f"The column {name!r} holds {column.dtype}, but must hold numbers.")
    if rows == (0,):
        raise ValueError("The data is empty: its columns have 0 rows.")


def _refuse_rows(name: str, column: np.ndarray, is_bad: np.ndarray, why: str) -> None:
    if len(rows := np.flatnonzero(is_bad.reshape(len(column), -1).any(axis=1))):
        value = column[rows[0]][is_bad[rows[0]]].flat[0]
        more = f" So do {len(rows) - 1:,} more rows." if len(rows) > 1 else ""
        raise ValueError(f"The column {name!r} holds {value} in row {rows[0]}, {why}.{more}")


def _flags(columns: Columns, name: str) -> np.ndarray:
    column = _shaped(columns, name, ())
    _refuse_rows(name, column, (column != 0) & (column != 1), "but a flag is 0 or 1")
    return column.astype(bool)


def _shaped(columns: Columns, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name not in columns:
        raise ValueError(f"The data has no column {name!r}. It has {list(columns)}.")
    column = columns[name]
    if not same_layout(column.shape[1:], shape):
        raise ValueError(
            f"The rows of the column {name!r} have shape {column.shape[1:]}, but must have {shape}."
        )
    return column.reshape(len(column), *shape)


def _fit(columns: Columns, name: str, space: PyTree, is_bounded: bool = False) -> PyTree:
    """The columns under `name` as values of `space`. A Box's bounds count if `is_bounded`."""
    if isinstance(space, dict):
        return {k: _fit(columns, f"{name}/{k}", part, is_bounded) for k, part in space.items()}
    if isinstance(space, tuple):
        return tuple(_fit(columns, f"{name}/{i}", part, is_bounded) for i, part in enumerate(space))
    column, dtype = _shaped(columns, name, space.shape), spaces.dtype(space)
    _refuse_rows(name, column, ~np.isfinite(column), "which is not finite")
    if is_bounded or not isinstance(space, Box):
        low, high = _bounds(space)
        slack = 1e-5 * np.maximum(np.abs(low), np.abs(high)) if isinstance(space, Box) else 0
        outside = (column < low - slack) | (column > high + slack)
        _refuse_rows(name, column, outside, f"outside its space, from {low} to {high}")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = column.astype(dtype, copy=False)
    lost = ~np.isfinite(cast) if dtype.kind == "f" else cast != column
    _refuse_rows(name, column, lost, f"which its space's {dtype} can't hold")
    return cast


def _bounds(space: Leaf) -> tuple[Any, Any]:
    match space:
        case Discrete():
            return 0, space.n - 1
        case MultiDiscrete():
            return 0, np.reshape(space.sizes, space.shape) - 1
        case MultiBinary():
            return 0, 1
    return np.asarray(space.low), np.asarray(space.high)


def _infer(columns: Columns, name: str, leaf: Any) -> PyTree:
    if name in columns:
        _refuse_rows(name, columns[name], ~np.isfinite(columns[name]), "which is not finite")
        return leaf(columns[name])
    parts = (_root(key.removeprefix(f"{name}/")) for key in columns if key.startswith(f"{name}/"))
    return {part: _infer(columns, f"{name}/{part}", leaf) for part in dict.fromkeys(parts)}


def _observation_leaf(column: np.ndarray) -> Leaf:
    if column.dtype == np.uint8:
        return Box(0, 255, column.shape[1:], column.dtype)
    return Box(-np.inf, np.inf, column.shape[1:], float_dtype())


def _action_leaf(column: np.ndarray) -> Leaf:
    is_single = column[0].size == 1
    is_whole = column.dtype.kind != "f" or (is_single and bool((column % 1 == 0).all()))
    if is_whole and column.min() >= 0 and column.max() < _MOST_CHOICES:
        sizes = tuple(max(int(n) + 1, 2) for n in column.max(axis=0).flat)
        return Discrete(sizes[0]) if is_single else MultiDiscrete(sizes, column.shape[1:])
    reach = (
        np.maximum(np.abs(column).max(axis=0), 1)
        .astype(float_dtype())
        .reshape(column.shape[1:] or (1,))
    )
    return Box(-reach, reach, reach.shape, float_dtype())


def _extras(columns: Columns) -> dict[str, Any]:
    extras = {}
    for name, column in columns.items():
        if _root(name) in KNOWN:
            continue
        if column.dtype.kind in "US":  # a device holds numbers only, so text becomes its bytes
            text = np.char.encode(column, "utf-8") if column.dtype.kind == "U" else column
            column = np.ascontiguousarray(text).view(np.uint8).reshape(*column.shape, -1)
        if column.dtype.kind not in "biuf":
            warnings.warn(
                f"The column {name!r} holds {column.dtype}, and is left out.", stacklevel=2
            )
            continue
        narrow = jax.dtypes.canonicalize_dtype(column.dtype.newbyteorder("="))
        if column.dtype.kind in "iu" and (column.astype(narrow) != column).any():
            warnings.warn(
                f"The column {name!r} does not fit {narrow}, so a learner would see other values. "
                "Turn on JAX's x64 mode if it needs them.",
                stacklevel=2,
            )
        extras[name] = column.astype(column.dtype.newbyteorder("="), copy=False)
    return extras


def _with_breaks(dataset: Dataset) -> Dataset:
    """Without timeouts, an episode's record ends where the next row does not follow from a row."""
    breaks = np.array(dataset.truncated)
    for obs, after in zip(*map(jax.tree.leaves, (dataset.obs, dataset.next_obs)), strict=True):
        breaks[:-1] |= (after[:-1] != obs[1:]).any(axis=tuple(range(1, obs.ndim)))
    return dataset.replace(truncated=breaks & ~dataset.terminated)


def _with_next_obs(dataset: Dataset) -> Dataset:
    """Each row's successor is the next row. A truncated one has none, so it only serves as that."""
    rows = np.flatnonzero(~dataset.truncated)
    if not len(rows):
        raise ValueError(
            "No row of the data has a next observation: there is no column 'next_observations', "
            "and every row is cut off by a timeout or the data's end."
        )
    kept = take(dataset, rows)
    following = np.where(kept.terminated, rows, rows + 1)
    return kept.replace(
        next_obs=take(dataset.obs, following), truncated=dataset.truncated[following]
    )
