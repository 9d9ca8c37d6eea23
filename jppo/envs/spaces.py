"""jppo's own description of observations and actions.

A space is a pytree: dicts and tuples with these records as leaves. `jax.tree.map` therefore walks
a space and a value of it together.
"""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree

# The entry of a dict observation that says which actions are legal.
ACTION_MASK = "action_mask"
# In a game of turns, the entry that holds the seat of the player to move.
PLAYER = "player"
# The entry that holds an observation which is no dict, once others are put beside it.
OBSERVATION = "observation"
# The two entries of a padded list: its items, and a flag for each place that holds one.
ITEMS, IS_ITEM = "items", "is_item"


@dataclass(frozen=True)
class Discrete:
    """One integer in `range(n)`. `narrow` is the environment's dtype, if it can't hold int32."""

    n: int
    shape: tuple[int, ...] = ()
    narrow: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class MultiDiscrete:
    """An array of integers, the i-th (in row-major order) in `range(sizes[i])`."""

    sizes: tuple[int, ...]
    shape: tuple[int, ...]
    narrow: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class MultiBinary:
    """An array of zeros and ones. `stacked` marks the flags of a `Sequence(..., stack=True)`."""

    shape: tuple[int, ...]
    stacked: bool | None = field(default=None, compare=False, repr=False)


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


def choices(space: Leaf) -> tuple[int, ...]:
    """For each choice in a value of `space`, its number of options. A Box or a flag has none."""
    if isinstance(space, Discrete):
        return (space.n,)
    return space.sizes if isinstance(space, MultiDiscrete) else ()


def one_hot_size(space: Leaf) -> int:
    """The number of elements in a value of `space` whose choices are one-hot."""
    return sum(choices(space)) or size(space)


def dtype(space: Leaf) -> np.dtype:
    """The dtype of a value of `space`."""
    return space.dtype if isinstance(space, Box) else np.dtype(np.int32)


def as_action(space: Leaf, value: Any) -> Any:
    """`value` in the dtype that the environment has declared."""
    return value.astype(getattr(space, "narrow", None) or dtype(space))


def byte_scale(space: Box) -> float:
    """What the values of a Box of uint8 are divided by."""
    return float(np.clip(np.asarray(space.high).max(), 1, 255))


def unbounded_like(arrays: PyTree) -> PyTree:
    """A Box without bounds for each of `arrays`."""
    return jax.tree.map(lambda x: Box(-np.inf, np.inf, x.shape, x.dtype), arrays)


def is_padded(tree: PyTree) -> bool:
    """Whether this is a padded list, or the space of one. `sequences.py` describes them."""
    return isinstance(tree, dict) and len(tree) == 2 and IS_ITEM in tree and ITEMS in tree


def with_entries(obs: PyTree, entries: dict[str, PyTree]) -> PyTree:
    """An observation or its space, as a dict that also has the `entries`, if there are any."""
    has_entries = isinstance(obs, dict) and not is_padded(obs)
    return (obs if has_entries else {OBSERVATION: obs}) | entries if entries else obs


def has_box(space: PyTree) -> bool:
    return any(isinstance(leaf, Box) for leaf in jax.tree.leaves(space))


def privileged_keys(space: PyTree) -> tuple[str, ...]:
    """The entries of an observation that, as robot tasks name them, are for a critic alone."""
    return tuple(name for name in space if "privileged" in name) if isinstance(space, dict) else ()


def inner_bounds(space: Box) -> tuple[Any, Any]:
    """The bounds in the Box's own dtype, rounded inward: float32(0.1) is above 0.1."""

    def rounded(bound: Any, inward: float) -> Any:
        if isinstance(bound, jax.core.Tracer):
            return bound
        exact = np.asarray(bound, float)
        with np.errstate(over="ignore"):
            near = exact.astype(space.dtype)
        is_outside = near.astype(float) < exact if inward > 0 else near.astype(float) > exact
        return np.where(is_outside, np.nextafter(near, np.array(inward, space.dtype)), near)

    return rounded(space.low, np.inf), rounded(space.high, -np.inf)


def clip(space: PyTree, value: PyTree) -> PyTree:
    """`value` with each Box within its bounds. It is of NumPy's arrays if both are."""

    def within(leaf: Leaf, x: Any) -> Any:
        if not isinstance(leaf, Box):
            return x
        xp = np if isinstance(x, np.ndarray) else jnp
        return x.clip(*(xp.broadcast_to(b, x.shape) for b in inner_bounds(leaf))).astype(x.dtype)

    return jax.tree.map(within, space, value)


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
        raise InputError(f"The space {space!r} does not start at 0. Shift it so that it does.")
    if hasattr(space, "nvec"):
        sizes = np.asarray(space.nvec)
        return MultiDiscrete(tuple(int(n) for n in sizes.flat), sizes.shape, _narrow(space))
    if any(cls.__name__ == "MultiBinary" for cls in type(space).__mro__):
        return MultiBinary(_shape(space.n))
    if hasattr(space, "n"):
        return Discrete(int(space.n), narrow=_narrow(space))
    if hasattr(space, "low") and hasattr(space, "high"):
        declared = jax.dtypes.canonicalize_dtype(getattr(space, "dtype", np.float32))
        return Box(space.low, space.high, _shape(space.shape), declared)
    if hasattr(space, "feature_space"):
        raise InputError(
            f"The space {space!r} is not supported here. A Sequence must be in the observation of "
            "an environment that Python steps, and not inside another Sequence. In JAX, declare "
            f"and return it padded, as a Dict of {ITEMS!r} and the flags {IS_ITEM!r}."
        )
    raise InputError(
        f"The space {space!r} is not supported. Use Discrete, MultiDiscrete, MultiBinary or Box, "
        "or a Dict or Tuple of them."
    )


def to_gym(space: PyTree) -> Any:
    """`space` as one of Gymnasium's."""
    from gymnasium import spaces as gym

    match space:
        case dict():
            return gym.Dict({name: to_gym(part) for name, part in space.items()})
        case tuple():
            return gym.Tuple(map(to_gym, space))
        case Discrete():
            return gym.Discrete(space.n)
        case MultiDiscrete():
            return gym.MultiDiscrete(np.reshape(space.sizes, space.shape))
        case MultiBinary():
            return gym.MultiBinary(space.shape)
    own = np.dtype(space.dtype)
    least, most = (0, 1) if own.kind == "b" else (-np.inf, np.inf)
    if own.kind in "iu":  # the largest int64 would round up as a float
        least, most = np.iinfo(own).min, min(np.iinfo(own).max, 2**62)

    def fitted(bound: Any) -> np.ndarray:
        return np.clip(np.broadcast_to(np.asarray(bound, float), space.shape), least, most)

    low, high = (np.array(fitted(bound), own) for bound in (space.low, space.high))
    return gym.Box(low, high, space.shape, own.type)


def to_plain(space: PyTree) -> Any:
    """`space` as lists, dicts and numbers. Bounds that are the same throughout become one."""
    if isinstance(space, dict):
        return {"kind": "Dict", "parts": [[k, to_plain(space[k])] for k in sorted(space)]}
    if isinstance(space, tuple):
        return {"kind": "Tuple", "parts": [to_plain(part) for part in space]}
    fields = {k: list(v) if isinstance(v, tuple) else v for k, v in vars(space).items()}
    fields = {name: x for name, x in fields.items() if x is not None}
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
            return Discrete(operator.index(plain["n"]), narrow=plain.get("narrow"))
        case "MultiDiscrete":
            return MultiDiscrete(
                _whole(plain["sizes"]), _whole(plain["shape"]), plain.get("narrow")
            )
        case "MultiBinary":
            return MultiBinary(_whole(plain["shape"]), plain.get("stacked"))
        case "Box":  # one that was stored in x64 mode may be float64
            low, high = np.asarray(plain["low"], float), np.asarray(plain["high"], float)
            stored = jax.dtypes.canonicalize_dtype(jnp.dtype(plain["dtype"]))
            return Box(low, high, _whole(plain["shape"]), stored)
    raise InputError(f"{plain['kind']!r} is no kind of space.")


def _whole(numbers: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, numbers))


def outline(space: PyTree) -> PyTree:
    """What a network depends on in `space`, as text: its kinds and sizes, but not its bounds."""

    def describe(leaf: Leaf) -> str:
        if isinstance(leaf, Box):
            return f"Box{list(leaf.shape)}{' of uint8' * (leaf.dtype == np.uint8)}"
        if isinstance(leaf, MultiBinary):
            return f"MultiBinary{list(leaf.shape)}"
        return f"Discrete({leaf.n})" if isinstance(leaf, Discrete) else f"MultiDiscrete{leaf.sizes}"

    return jax.tree.map(describe, space)


def _narrow(space: Any) -> str | None:
    declared = jax.dtypes.canonicalize_dtype(getattr(space, "dtype", None) or np.int32)
    return None if np.can_cast(np.int32, declared) else np.dtype(declared).name


def _shape(shape: Any) -> tuple[int, ...]:
    return tuple(int(n) for n in np.atleast_1d(shape))
