"""jppo's own description of observations and actions.

A space is a pytree: dicts and tuples with these records as leaves. `jax.tree.map` therefore walks
a space and a value of it together.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.core.types import PyTree

# The entry of a dict observation that says which actions are legal.
ACTION_MASK = "action_mask"


@dataclass(frozen=True)
class Discrete:
    """One integer in `range(n)`."""

    n: int
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class MultiDiscrete:
    """An array of integers, the i-th (in row-major order) in `range(sizes[i])`."""

    sizes: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class MultiBinary:
    """An array of zeros and ones."""

    shape: tuple[int, ...]


@dataclass(frozen=True)
class Box:
    """An array of numbers. The bounds broadcast to `shape`, and may be infinite or traced."""

    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype: np.dtype


Leaf = Discrete | MultiDiscrete | MultiBinary | Box


def size(space: Leaf) -> int:
    """The number of elements in a value of `space`."""
    return math.prod(space.shape)


def dtype(space: Leaf) -> np.dtype:
    """The dtype of a value of `space`."""
    return space.dtype if isinstance(space, Box) else np.dtype(np.int32)


def has_box(space: PyTree) -> bool:
    return any(isinstance(leaf, Box) for leaf in jax.tree.leaves(space))


def example(space: PyTree, leading: tuple[int, ...] = ()) -> PyTree:
    """Zeros in the shape and dtype of `space`, with `leading` axes in front."""
    return jax.tree.map(lambda leaf: jnp.zeros(leading + leaf.shape, dtype(leaf)), space)


def from_gym(space: Any) -> PyTree:
    """Convert a gymnax or Gymnasium space, or one with the same attributes."""
    if hasattr(space, "spaces"):
        if isinstance(space.spaces, Mapping):
            return {name: from_gym(part) for name, part in space.spaces.items()}
        return tuple(from_gym(part) for part in space.spaces)
    if np.any(getattr(space, "start", 0)):
        raise ValueError(f"The space {space!r} does not start at 0. Shift it so that it does.")
    if hasattr(space, "nvec"):
        sizes = np.asarray(space.nvec)
        return MultiDiscrete(tuple(int(n) for n in sizes.flat), sizes.shape)
    if any(cls.__name__ == "MultiBinary" for cls in type(space).__mro__):
        return MultiBinary(_shape(space.n))
    if hasattr(space, "n"):
        return Discrete(int(space.n))
    if hasattr(space, "low") and hasattr(space, "high"):
        declared = jax.dtypes.canonicalize_dtype(getattr(space, "dtype", np.float32))
        return Box(space.low, space.high, _shape(space.shape), declared)
    raise ValueError(
        f"The space {space!r} is not supported. Use Discrete, MultiDiscrete, MultiBinary or Box, "
        "or a Dict or Tuple of them."
    )


def to_plain(space: PyTree) -> Any:
    """`space` as lists, dicts and numbers. Bounds that are the same throughout become one."""
    if isinstance(space, dict):
        return {"kind": "Dict", "parts": [[k, to_plain(space[k])] for k in sorted(space)]}
    if isinstance(space, tuple):
        return {"kind": "Tuple", "parts": [to_plain(part) for part in space]}
    fields = {k: list(v) if isinstance(v, tuple) else v for k, v in vars(space).items()}
    if isinstance(space, Box):
        for name in ("low", "high"):
            bound = np.asarray(fields[name], float)
            fields[name] = (bound.flat[0] if len(np.unique(bound)) == 1 else bound).tolist()
        fields["dtype"] = np.dtype(space.dtype).name
    return {"kind": type(space).__name__, **fields}


def from_plain(plain: Mapping[str, Any]) -> PyTree:
    """The inverse of `to_plain`."""
    match plain["kind"]:
        case "Dict":
            return {name: from_plain(part) for name, part in plain["parts"]}
        case "Tuple":
            return tuple(from_plain(part) for part in plain["parts"])
        case "Discrete":
            return Discrete(plain["n"])
        case "MultiDiscrete":
            return MultiDiscrete(tuple(plain["sizes"]), tuple(plain["shape"]))
        case "MultiBinary":
            return MultiBinary(tuple(plain["shape"]))
    low, high = np.asarray(plain["low"]), np.asarray(plain["high"])
    return Box(low, high, tuple(plain["shape"]), jnp.dtype(plain["dtype"]))


def outline(space: PyTree) -> PyTree:
    """What a network depends on in `space`, as text: its kinds and sizes, but not its bounds."""

    def describe(leaf: Leaf) -> str:
        if isinstance(leaf, Box):
            return f"Box{list(leaf.shape)}{' of uint8' * (leaf.dtype == np.uint8)}"
        if isinstance(leaf, MultiBinary):
            return f"MultiBinary{list(leaf.shape)}"
        return f"Discrete({leaf.n})" if isinstance(leaf, Discrete) else f"MultiDiscrete{leaf.sizes}"

    return jax.tree.map(describe, space)


def _shape(shape: Any) -> tuple[int, ...]:
    return tuple(int(n) for n in np.atleast_1d(shape))
