"""What one PettingZoo agent is given and gives, and a batch of such rows.

These run for each agent at each step, where `jax.tree` would take longer than a cheap game.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.arrange import as_number
from jppo.hosted.base import as_declared, checked_obs

_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


def checked_row(raw: Any, space: PyTree, agent: Any) -> PyTree:
    """`checked_obs` of that agent's observation."""
    row = _if_plain(raw, space)
    return checked_obs(raw, space, what=f"the observation of {agent}") if row is None else row


def stacked(rows: Sequence[PyTree], space: PyTree) -> PyTree:
    """Values of `space` as one batch."""
    if isinstance(space, dict):
        return {name: stacked([row[name] for row in rows], x) for name, x in space.items()}
    if isinstance(space, tuple):
        return tuple(stacked([row[i] for row in rows], x) for i, x in enumerate(space))
    return np.array(rows, spaces.dtype(space))


def as_float(name: str, value: Any) -> float:
    """One agent's reward or flag."""
    return float(value if isinstance(value, _NUMBERS) else as_number(name, value, np))


def as_action(space: Any, action: PyTree) -> Any:
    """Environments often use a discrete action as an index or a key, so it must be a scalar."""
    declared = as_declared(space, action, clip=True)
    if isinstance(declared, np.ndarray):
        return declared[()]
    return jax.tree.map(lambda x: x[()], declared)


def member(env: Any, name: str) -> Any:
    """An attribute or None. Not every wrapper passes attributes on."""
    return getattr(env, name, getattr(env.unwrapped, name, None))


def picture_of(env: Any) -> Any:
    return env.render() if getattr(env, "render_mode", None) == "rgb_array" else None


def _if_plain(raw: Any, space: PyTree) -> PyTree:
    """A copy of `raw` if it is a dict of arrays or one array that needs no checks, or else None."""
    if type(space) is dict:
        if type(raw) is not dict or raw.keys() != space.keys():
            return None
        row = {}
        for name, part in space.items():
            if (x := _if_plain(raw[name], part)) is None:
                return None
            row[name] = x
        return row
    if isinstance(space, spaces.Discrete) and isinstance(raw, int | np.integer):
        return np.array(raw, np.int32)
    if type(raw) is not np.ndarray or not isinstance(space, spaces.Leaf):
        return None
    dtype = spaces.dtype(space)
    fits = raw.shape == space.shape and (raw.dtype.kind in "biu" or raw.dtype.kind == dtype.kind)
    return raw.astype(dtype) if fits else None
