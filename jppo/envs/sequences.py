"""Lists of varying length in an observation, which are padded to a maximum.

In a space and in its values alike, a padded list is the dict `{"items": ..., "is_item": ...}`.
`items` has the structure of one item, with an axis of places in front of each array's own axes.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.spaces import (
    IS_ITEM,
    ITEMS,
    OBSERVATION,
    Box,
    Discrete,
    Leaf,
    MultiBinary,
    MultiDiscrete,
    is_padded,
)
from jppo.math.trees import zero_where

# The config's field: one maximum for all lists, or one for each by its name.
MaxItems = int | Mapping[str, int] | None


def padded_space(declared: Any, max_items: MaxItems, path: str = "") -> PyTree:
    """`spaces.from_gym` for an observation, in which each Sequence becomes a padded list."""
    if isinstance(parts := getattr(declared, "spaces", None), Mapping):
        return {k: padded_space(x, max_items, f"{path}/{k}") for k, x in parts.items()}
    if parts is not None:
        return tuple(padded_space(x, max_items, f"{path}/{i}") for i, x in enumerate(parts))
    if not hasattr(declared, "feature_space"):
        return spaces.from_gym(declared)
    most, item = _maximum(max_items, name_of(path)), spaces.from_gym(declared.feature_space)

    def repeated(leaf: Leaf) -> Leaf:
        shape = (most, *leaf.shape)
        if sizes := spaces.choices(leaf):
            return MultiDiscrete(sizes * most, shape)
        return dataclasses.replace(leaf, shape=shape)

    flags = MultiBinary((most,), stacked=declared.stack or None)
    return {ITEMS: jax.tree.map(repeated, item), IS_ITEM: flags}


def _maximum(max_items: MaxItems, name: str) -> int:
    if isinstance(max_items, int):
        return max_items
    if name in (given := {name_of(k): most for k, most in (max_items or {}).items()}):
        return given[name]
    found = "its observation" if name == OBSERVATION else f"the entry {name!r} of its observation"
    advice = "Set max_items=N, or on the command line --max-items N"
    if given:
        advice = f"max_items has only {list(max_items or {})}, so add {name!r}: N to it"
    raise InputError(
        f"{found} is a Sequence, which jppo pads to a fixed length. {advice}, where N is the most "
        "items that it can ever hold."
    )


def name_of(path: str) -> str:
    """What `max_items` calls the list at `path`, whether or not a mask has been put beside it."""
    return f"{path.strip('/')}/".removeprefix(f"{OBSERVATION}/").rstrip("/") or OBSERVATION


def maxima(space: PyTree) -> dict[str, int]:
    """The length of each padded list in `space`, as `max_items` would state it."""
    return {
        name_of(jax.tree_util.keystr(path, simple=True, separator="/")): spaces.size(x[IS_ITEM])
        for path, x in jax.tree.leaves_with_path(space, is_leaf=is_padded)
        if is_padded(x)
    }


def check_padded(space: PyTree) -> None:
    """Raise unless the parts of each padded list, which a user may have declared, fit together."""
    for part in filter(is_padded, jax.tree.leaves(space, is_leaf=is_padded)):
        places, items = getattr(part[IS_ITEM], "shape", ()), jax.tree.leaves(part[ITEMS])
        fits = len(places) == 1 and {leaf.shape[:1] for leaf in items} == {places}
        if not fits or 0 in places or maxima(part[ITEMS]):
            raise InputError(
                f"The observation has the padded list {spaces.outline(part)}. Its {IS_ITEM!r} must "
                f"be N flags, and its {ITEMS!r} arrays whose first axis is N, with no further list."
            )


def item_space(leaf: Leaf) -> Leaf:
    """From a leaf of a padded list's `items` to that of one item."""
    shape = leaf.shape[1:]
    if isinstance(leaf, MultiDiscrete):
        sizes = np.reshape(leaf.sizes, (leaf.shape[0], -1)).max(axis=0).tolist()
        return MultiDiscrete(tuple(sizes), shape) if shape else Discrete(*sizes)
    if isinstance(leaf, Box):
        return Box(np.min(leaf.low), np.max(leaf.high), shape, leaf.dtype)
    return MultiBinary(shape)


def map_padded(
    of_list: Callable[[dict[str, Any]], Any], of_other: Callable[[Any], Any], tree: PyTree
) -> PyTree:
    """`jax.tree.map` over a space or its values, with a function for each whole padded list."""
    return jax.tree.map(
        lambda x: (of_list if is_padded(x) else of_other)(x), tree, is_leaf=is_padded
    )


def item_flags(obs: PyTree) -> PyTree:
    """For each array of `obs`: if it holds items, which of its places do, and otherwise None."""

    def of_list(x: dict[str, Any]) -> PyTree:
        return {ITEMS: jax.tree.map(lambda _: x[IS_ITEM] != 0, x[ITEMS]), IS_ITEM: None}

    return map_padded(of_list, lambda _: None, obs)


def cleared(obs: PyTree) -> PyTree:
    """`obs` with zeros as all its padding."""
    return map_padded(
        lambda x: x | {ITEMS: zero_where(x[IS_ITEM] == 0, x[ITEMS])}, lambda x: x, obs
    )
