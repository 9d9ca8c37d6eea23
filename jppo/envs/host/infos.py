"""Reading a host environment's info, which may hold anything, and something else each step.

In a vector env's info an entry `key` has a row for each environment, and `_key` says which count.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jppo.core.types import PyTree
from jppo.envs import spaces
from jppo.envs.info import split_key
from jppo.envs.spaces import ACTION_MASK


def keep(info: Any, names: Sequence[str]) -> dict[str, Any]:
    """Of one environment's info, only the mask and the `names`, in forms that always batch."""
    if not isinstance(info, (dict, Mapping)) or not (names or ACTION_MASK in info):
        return {}
    entries = (split_key(name)[0] for name in names)
    kept: dict[str, Any] = {name: _mean(_find(info, name)[0]) for name in entries}
    if info.get(ACTION_MASK) is not None:
        kept[ACTION_MASK] = _flat(info[ACTION_MASK])
    return kept


def read(info: Mapping[str, Any], name: str, count: int) -> np.ndarray:
    """An entry as `[count]` numbers: that of the step and not of a reset, or NaN if it has none."""
    values = np.full(count, np.nan)
    for source in (info, info.get("final_info", {})):
        column, present = _find(source, split_key(name)[0])
        if type(column) is np.ndarray and column.shape == (count,) and column.dtype.kind == "f":
            values = column.astype(float) if present is None else np.where(present, column, values)
        elif np.shape(column)[:1] == (count,):
            rows = range(count) if present is None else np.flatnonzero(present)
            values[rows] = [_mean(column[i]) for i in rows]
    return values


def read_one(info: Any, name: str) -> float:
    """An entry of one agent's info as a number, or NaN if it has none."""
    return _mean(_find(info, split_key(name)[0])[0])


def mask_of(info: Any, size: int) -> np.ndarray:
    """The flags in one agent's info. If it gives none, every action is legal."""
    mask = _find(info, ACTION_MASK)[0]
    return np.ones(size, np.int32) if mask is None else _flat(mask).astype(np.int32)


def num_flags(action_space: PyTree) -> int:
    """The size of a flat mask for those actions."""
    return sum(spaces.one_hot_size(leaf) for leaf in jax.tree.leaves(action_space))


def with_mask(obs: PyTree, mask: Any) -> dict[str, Any]:
    return {**(obs if isinstance(obs, dict) else {"observation": obs}), ACTION_MASK: mask}


def mask_size(info: Mapping[str, Any]) -> int | None:
    """The number of flags in each environment's mask, if there is one."""
    if ACTION_MASK not in info:
        return None
    return len(_flat(info[ACTION_MASK][np.argmax(info.get(f"_{ACTION_MASK}", True))]))


def masks(info: Mapping[str, Any], count: int, size: int) -> np.ndarray:
    """`[count, size]` flags. Where an environment gives none, every action is legal."""
    legal = np.ones((count, size), np.int32)
    if ACTION_MASK in info:
        for i in np.flatnonzero(info.get(f"_{ACTION_MASK}", np.ones(count))):
            legal[i] = _flat(info[ACTION_MASK][i])
    return legal


def _find(info: Any, name: str) -> tuple[Any, Any]:
    """The entry `name`, which may be `outer/inner`, and the flags of the rows that count."""
    if not isinstance(info, Mapping):
        return None, None
    if name in info or "/" not in name:
        return info.get(name), info.get(f"_{name}")
    outer, _, inner = name.partition("/")
    return _find(info.get(outer), inner)


def _mean(value: Any) -> float:
    if isinstance(value, float | np.floating):  # NumPy's mean takes a tenth of a robot's step
        return float(value)
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        return np.nan
    return float(array.mean()) if array.size and array.dtype.kind in "biuf" else np.nan


def _flat(mask: Any) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in jax.tree.leaves(mask)]).astype(bool)
