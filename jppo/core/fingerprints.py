"""Telling when two things compile to the same program, so that one can be reused for the other.

Only jppo's own code and plain data can be compared. A user's function may read a global that has
changed since, so reusing its program could silently run the old one.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

import jax
import numpy as np

T = TypeVar("T")


class _Unknown(Exception):
    """Something that may behave differently the next time."""


class Token:
    """Stands for one thing that never changes, and equals only itself."""


class Recent(Generic[T]):
    """The values that were made for the last few keys."""

    def __init__(self, size: int) -> None:
        self._slot: Callable[[Any], list[T]] = functools.lru_cache(size)(lambda key: [])

    def get(self, key: Hashable | None, make: Callable[[], T]) -> T:
        """The value of `key`, or for None always a new one."""
        slot: list[T] = [] if key is None else self._slot(key)
        if not slot:
            slot.append(make())
        return slot[0]


def jax_state() -> Hashable:
    """Another value after `jax.clear_caches()`, and under settings for which JAX traces anew."""
    return _nothing.trace().jaxpr


@jax.jit
def _nothing() -> None:
    return None


def fingerprint(*things: Any) -> Hashable | None:
    """A value that is equal only for things that trace alike, or None if that can't be known."""
    try:
        return _of(things)
    except _Unknown:
        return None


def _of(x: Any) -> Any:
    if isinstance(x, Token):
        return x
    if x is None or isinstance(x, bool | int | float | str | bytes | np.dtype):
        return type(x), repr(x)
    is_array = isinstance(x, np.ndarray | np.generic | jax.Array)
    if is_array and not isinstance(x, jax.core.Tracer) and getattr(x.dtype, "kind", "O") in "biuf":
        return x.dtype, x.shape, np.asarray(x).tobytes()
    if isinstance(x, Mapping):
        return dict, _of(list(x.items()))
    if isinstance(x, tuple | list):
        return type(x), *map(_of, x)
    if isinstance(x, type) and (issubclass(x, np.generic) or x.__module__.startswith("jax.")):
        return x
    if inspect.ismethod(x) and _is_ours(type(x.__self__).__module__):
        return x.__name__, _of(x.__self__)
    if inspect.isfunction(x) and _is_ours(x.__globals__.get("__name__", "")):
        captured = [cell.cell_contents for cell in x.__closure__ or ()]
        return x.__code__, _of([captured, x.__defaults__, x.__kwdefaults__])
    if dataclasses.is_dataclass(x) and _is_ours(type(x).__module__):
        return type(x), _of([getattr(x, field.name) for field in dataclasses.fields(x)])
    raise _Unknown


def _is_ours(module: str) -> bool:
    return module.startswith("jppo.")
