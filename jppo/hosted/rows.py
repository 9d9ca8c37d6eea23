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
from jppo.hosted.base import as_declared

_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


def batch_of(rows: Sequence[PyTree], space: PyTree) -> PyTree:
    """Values of `space` as one batch."""
    if isinstance(space, dict):
        return {name: batch_of([row[name] for row in rows], x) for name, x in space.items()}
    if isinstance(space, tuple):
        return tuple(batch_of([row[i] for row in rows], x) for i, x in enumerate(space))
    return np.array(rows, spaces.dtype(space))


def as_float(name: str, value: Any) -> float:
    """One agent's reward or flag."""
    return float(value if isinstance(value, _NUMBERS) else as_number(name, value, np))


def zeros(space: PyTree) -> PyTree:
    """`spaces.example` without JAX, which a worker need not start."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, spaces.dtype(leaf)), space)


def zero_action(declared: Any, space: PyTree) -> Any:
    """The member of Gymnasium's `declared` space, which is `space`, that is nearest to zero."""
    return as_rows(declared, batch_of([spaces.clip(space, zeros(space))], space))[0]


def as_rows(declared: Any, actions: PyTree) -> list[Any]:
    """A batch of actions as members of Gymnasium's `declared` space, and as copies.

    Environments often use a discrete action as an index or a key, so it must be a scalar.
    """
    actions = as_declared(declared, actions, clip=True)
    if isinstance(actions, np.ndarray):
        return list(actions)
    leaves, tree = jax.tree.flatten(actions)
    return [jax.tree.unflatten(tree, row) for row in zip(*leaves, strict=True)]


def member(env: Any, name: str) -> Any:
    """An attribute or None. Not every wrapper passes attributes on."""
    return getattr(env, name, getattr(env.unwrapped, name, None))


def picture_of(env: Any) -> Any:
    return env.render() if getattr(env, "render_mode", None) == "rgb_array" else None
