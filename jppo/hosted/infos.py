"""Reading a host environment's info, which may hold anything, and something else each step.

In a vector env's info an entry `key` has a row for each environment, and `_key` says which count.
"""

import contextlib
import copy
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import float_dtype
from jppo.envs.info import is_raw, split_key
from jppo.envs.spaces import ACTION_MASK


def keep(info: Any, names: Sequence[str]) -> dict[str, Any]:
    """Of one environment's info, copies of the entries that the `names` are about."""
    found = {entry: _find(info, entry)[0] for entry, _ in map(split_key, names)}
    return {k: x if np.isscalar(x) else copy.deepcopy(x) for k, x in found.items() if x is not None}


class InfoReader:
    """Reads the entries called `names`: as floats, which are NaN where absent, or else raw.

    Attributes:
        whole: Those that have been one integer whenever they were there.
        raw: For each raw one, zeros like its first value.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.whole, self.raw = names, set(names), dict[str, np.ndarray]()

    def of_batch(self, info: Mapping[str, Any], valid: np.ndarray) -> dict[str, np.ndarray]:
        """From a vector env's info: the entries of the step, and not those of a reset."""
        return {
            name: self._raw(name, _rows(info, split_key(name)[0], len(valid)), valid)
            if is_raw(name)
            else self._column(info, name, len(valid))
            for name in self.names
        }

    def of_agents(self, infos: Sequence[Any], valid: np.ndarray) -> dict[str, np.ndarray]:
        """From one info for each agent."""
        found = {}
        for name in self.names:
            values = [_find(info, split_key(name)[0])[0] for info in infos]
            if is_raw(name):
                found[name] = self._raw(name, values, valid)
            else:
                found[name] = np.array([self._number(name, x) for x in values])
        return found

    def _raw(self, name: str, values: Sequence[Any], valid: np.ndarray) -> np.ndarray:
        """Steps that are not `valid` get zeros."""
        given = {i: _as_array(name, x) for i, x in enumerate(values) if valid[i]}
        if name not in self.raw:
            first = next(iter(given.values()))
            self.raw[name] = np.zeros(first.shape, jax.dtypes.canonicalize_dtype(first.dtype))
        like = self.raw[name]
        rows = np.zeros((len(valid), *like.shape), like.dtype)
        for i, x in given.items():
            with np.errstate(all="ignore"):
                rows[i] = x if x.shape == like.shape else 0
            if x.shape != like.shape or (like.dtype.kind != "f" and (rows[i] != x).any()):
                raise InputError(
                    f"the rollout keeps info[{split_key(name)[0]!r}] as {like.dtype} of the shape "
                    f"{like.shape}, after its first value, and that can't hold {x!r:.100}. Give it "
                    "one shape and dtype at every step."
                )
        return rows

    def _column(self, info: Mapping[str, Any], name: str, count: int) -> np.ndarray:
        values = np.full(count, np.nan)
        for source in (info, info.get("final_info", {})):
            column, present = _find(source, split_key(name)[0])
            if type(column) is np.ndarray and column.shape == (count,) and column.dtype.kind == "f":
                found = column if present is None else np.where(present, column, values)
                values = found.astype(float)
                if name in self.whole and not np.isnan(values).all():
                    self.whole.remove(name)
            elif np.shape(column)[:1] == (count,):
                rows = range(count) if present is None else np.flatnonzero(present)
                values[rows] = [self._number(name, column[i]) for i in rows]
        return values

    def _number(self, name: str, value: Any) -> float:
        number = _mean(value)
        if not (math.isnan(number) or _is_whole(value)):
            self.whole.discard(name)
        return number


def fill_in(
    info: Mapping[str, np.ndarray],
    entries: InfoReader,
    valid: np.ndarray,
    ended: np.ndarray,
    needed: Collection[str],
) -> dict[str, np.ndarray]:
    """The `[T, B]` steps that `entries` has read, with their gaps filled so that no metric changes.

    The algorithm reads those that are `needed`, so they may have no gap at a `valid` step.
    """

    def filled(name: str, exact: np.ndarray) -> np.ndarray:
        values, how = exact.astype(float_dtype()), split_key(name)[1]
        if how == "sum":
            return np.where(np.isnan(values) | ~valid, 0, values)
        present = ~np.isnan(values) & valid & (ended if how == "last" else True)
        if name in needed and (present != valid).any():
            raise InputError(
                f"The algorithm needs info[{name!r}] as a number at every step, but the "
                f"environment gave it at only {present.sum():,} of {valid.sum():,} steps."
            )
        if name in needed and how is None and name in entries.whole:
            return _as_integers(name, np.where(present, exact, 0))
        mean = values[present].mean() if present.any() else values.dtype.type("nan")
        return np.where(present, values, mean)

    return {name: x if is_raw(name) else filled(name, x) for name, x in info.items()}


def read(info: Mapping[str, Any], name: str, count: int) -> np.ndarray:
    return InfoReader([name])._column(info, name, count)


def masks(info: Mapping[str, Any], count: int, name: str = ACTION_MASK) -> list[Any]:
    """Each environment's mask, or None where it gives none."""
    return [_row(info, name, i) for i in range(count)] if name in info else [None] * count


def _as_integers(name: str, values: np.ndarray) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(np.int64)
    if (largest := np.abs(values).max()) > (most := min(np.iinfo(dtype).max, 2**53 - 1)):
        raise InputError(
            f"The algorithm needs info[{name!r}], which reaches {largest:.0f}, but a rollout holds "
            f"integers only up to {most:,}. Give smaller ones, or a float if rounding does no harm."
        )
    return values.astype(dtype)


def _as_array(name: str, value: Any) -> np.ndarray:
    with contextlib.suppress(ValueError):  # ragged
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    raise InputError(
        f"the algorithm needs info[{split_key(name)[0]!r}] as an array of numbers at every step, "
        + ("but a step had no such entry." if value is None else f"but got {value!r:.100}.")
    )


def _rows(info: Mapping[str, Any], entry: str, count: int) -> list[Any]:
    """Each environment's value of `entry` in its step, or None."""
    rows: list[Any] = [None] * count
    for source in (info, info.get("final_info", {})):
        column, present = _find(source, entry)
        if np.shape(column)[:1] == (count,):
            for i in range(count) if present is None else np.flatnonzero(present):
                rows[i] = column[i]
    return rows


def _row(info: Mapping[str, Any], name: str, i: int) -> Any:
    column, present = info[name], info.get(f"_{name}")
    if column is None or (present is not None and not present[i]):
        return None
    if isinstance(column, Mapping):
        return {k: _row(column, k, i) for k in column if not (k[:1] == "_" and k[1:] in column)}
    return column[i]


def _is_whole(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size == 1 and value.dtype.kind in "iu"
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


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
