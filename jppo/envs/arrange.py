"""Putting a value into the containers and shapes of its space, or saying why it doesn't fit."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.spaces import IS_ITEM, ITEMS


def arrange(
    value: Any, space: PyTree, what: str, leading: tuple[int, ...] = (), xp: ModuleType = jnp
) -> PyTree:
    """`value`, which has `leading` batch axes, as a value of `space`. Errors call it `what`.

    Its arrays are those of `xp`, which is JAX's NumPy or the real one.
    """
    parts = _named_parts(value)
    if spaces.is_padded(space) and (parts is None or IS_ITEM not in parts):
        return _padded(value, space, what, leading, xp)
    if isinstance(space, dict):
        if parts is None or set(parts) != set(space):
            found = f"the keys {list(parts)}" if parts else f"the type {type(value).__name__}"
            raise InputError(f"{what} has {found}, but its space has the keys {list(space)}.")
        return {k: arrange(parts[k], space[k], f"{what}[{k!r}]", leading, xp) for k in space}
    if isinstance(space, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space):
            raise InputError(f"{what} must be a tuple of {len(space)} parts, like its space.")
        return tuple(arrange(value[i], s, f"{what}[{i}]", leading, xp) for i, s in enumerate(space))
    if parts is not None:
        raise InputError(f"{what} is a {type(value).__name__}, but its space is one array.")

    array = _as_array(value, what, xp)
    batch, own = array.shape[: len(leading)], array.shape[len(leading) :]
    if batch != leading or not same_layout(own, space.shape):
        after = f" after the batch axes {leading}" if leading else ""
        raise InputError(
            f"{what} has shape {array.shape}, but its space says {space.shape}{after}."
        )
    return _of_kind(array, space, what).reshape(leading + space.shape)


def _as_array(value: Any, what: str, xp: ModuleType) -> Any:
    try:
        array = xp.asarray(value)
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind in "OSU":
        raise InputError(f"{what} must be an array of numbers; got {value!r:.100}.")
    return array


def _of_kind(array: Any, space: spaces.Leaf, what: str) -> Any:
    is_index = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    if is_index and array.dtype.kind not in "biu":
        raise InputError(
            f"{what} is {array.dtype}, but its space is {type(space).__name__}, which holds "
            "integers."
        )
    return array.astype(spaces.dtype(space)) if isinstance(space, spaces.MultiBinary) else array


def _padded(
    value: Any, space: PyTree, what: str, leading: tuple[int, ...], xp: ModuleType
) -> PyTree:
    """A value of a Sequence as a padded list. A batch of them is a tuple, as in a vector env."""
    if leading:
        if not isinstance(value, tuple | list) or len(value) != leading[0]:
            raise InputError(
                f"{what} must be a tuple with a list for each of {leading[0]} observations, or a "
                f"dict of the padded {ITEMS!r} and {IS_ITEM!r}; got {value!r:.100}."
            )
        each = (arrange(x, space, f"{what}[{i}]", leading[1:], xp) for i, x in enumerate(value))
        return jax.tree.map(lambda *rows: xp.stack(rows), *each)
    (most,), counts = space[IS_ITEM].shape, set()
    # Only the space can tell a tuple of arrays from a list of tuples.
    is_stacked = isinstance(value, Mapping)
    if not isinstance(space[ITEMS], dict):
        is_stacked = bool(getattr(space[IS_ITEM], "stacked", None))

    def pad(rows: Any, part: PyTree, where: str) -> PyTree:
        if not isinstance(rows, Collection) or getattr(rows, "ndim", 1) == 0:
            raise InputError(f"{where} must be a list of items; got {rows!r:.100}.")
        if isinstance(part, dict | tuple):
            columns = _columns(rows, part, where, is_stacked)
            padded = {k: pad(x, part[k], f"{where}[{k!r}]") for k, x in columns.items()}
            return padded if isinstance(part, dict) else tuple(padded.values())
        counts.add(count := len(rows))
        if count > most:
            raise InputError(
                f"{what} has {count} items, but max_items allows it {most}. Train with a larger "
                "max_items, or have the environment show fewer."
            )
        if not count:
            return xp.zeros(part.shape, spaces.dtype(part))
        array = _as_array(rows if hasattr(rows, "shape") else list(rows), where, xp)
        own, shape = array.shape[1:], part.shape[1:]
        if own != shape and (len(own) > len(shape) or not same_layout(own, shape)):
            raise InputError(f"{where} has items of shape {own}, but its space says {shape}.")
        array = _of_kind(array, part, where).reshape(count, *shape)
        return xp.concatenate([array, xp.zeros((most - count, *shape), array.dtype)])

    items = pad(value, space[ITEMS], what)
    if len(counts) != 1:
        raise InputError(f"The parts of {what} must have one length, but have {sorted(counts)}.")
    return {ITEMS: items, IS_ITEM: (xp.arange(most) < min(counts)).astype(np.int32)}


def _columns(rows: Any, item: PyTree, what: str, is_stacked: bool) -> dict[Any, Any]:
    """For each part of an `item` that is a dict or a tuple, its values in all the `rows`."""
    names = item.keys() if isinstance(item, dict) else range(len(item))

    def parts_of(row: Any) -> Any:
        if isinstance(item, dict):
            if (parts := _named_parts(row)) is not None and parts.keys() == names:
                return parts
        elif isinstance(row, tuple | list | np.ndarray) and len(row) == len(item):
            return row
        expected = f"the keys {list(names)}" if isinstance(item, dict) else f"{len(item)} parts"
        raise InputError(f"The items of {what} must have {expected}; got {row!r:.100}.")

    if is_stacked and len(rows):
        parts = parts_of(rows)
        return {name: parts[name] for name in names}
    each = [*map(parts_of, rows)]
    return {name: [parts[name] for parts in each] for name in names}


def as_observations(
    obs: PyTree, space: PyTree, what: str, leading: tuple[int, ...], xp: ModuleType = jnp
) -> PyTree:
    """`obs` arranged, and in the dtypes of `space`. That matters, since uint8 is scaled."""

    def cast(path: Any, leaf: spaces.Leaf, x: jax.Array) -> jax.Array:
        dtype = spaces.dtype(leaf)
        rounds = x.dtype.kind not in "biu" and dtype.kind in "iu"
        if rounds and not isinstance(x, jax.core.Tracer) and not np.isfinite(x).all():
            raise InputError(f"{what}{jax.tree_util.keystr(path)} holds NaN or an infinity.")
        if rounds and not isinstance(x, jax.core.Tracer) and (np.asarray(x) % 1 > 0).any():
            raise InputError(
                f"{what}{jax.tree_util.keystr(path)} holds fractions, but the environment gives "
                f"{dtype} by its space, so they would be lost. Use raw observations of that space."
            )
        return x.astype(dtype)

    return jax.tree.map_with_path(cast, space, arrange(obs, space, what, leading, xp))


def unpack(outputs: Any, method: str, names: tuple[str, ...]) -> Any:
    """What an environment's `method` returned, if that is one value for each of `names`."""
    if not isinstance(outputs, (tuple, list)) or len(outputs) != len(names):
        found = f"{len(outputs)} values" if isinstance(outputs, tuple) else type(outputs).__name__
        raise InputError(f"its {method} must return ({', '.join(names)}), but returned {found}.")
    return outputs


def as_number(name: str, value: Any, xp: ModuleType = jnp) -> Any:
    """One step's reward or flag, as an array without axes."""
    shapes = [xp.shape(x) for x in jax.tree.leaves(value)]
    if isinstance(value, Mapping) or len(shapes) != 1 or math.prod(shapes[0]) != 1:
        found = jax.tree.map(xp.shape, value)
        raise InputError(f"its {name} has shape {found}, but must be one number for each step.")
    return xp.asarray(value).reshape(())


def as_containers(value: Any) -> PyTree:
    """`value` with plain dicts in place of its NamedTuples and dataclasses."""
    if hasattr(value, "shape"):
        return value
    if (parts := _named_parts(value)) is not None:
        return {name: as_containers(part) for name, part in parts.items()}
    return tuple(map(as_containers, value)) if isinstance(value, tuple | list) else value


def _named_parts(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else None


def same_layout(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether the shapes differ only by axes of length 1, or by one of them being flattened."""
    a, b = (tuple(n for n in shape if n != 1) for shape in (a, b))
    return a == b or (math.prod(a) == math.prod(b) and min(len(a), len(b)) == 1)
