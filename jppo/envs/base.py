"""The record that every environment is adapted to."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from flax import struct

from jppo.core.types import PyTree


class Step(struct.PyTreeNode, kw_only=True):
    """What one action led to, in one environment.

    `obs` is the observation that the action really led to, also at the end of an episode. A raw
    environment leaves `reset_obs` as None, and jppo resets it. One that can't be kept from
    resetting itself returns the new episode's `state`, and its first observation as `reset_obs`.
    """

    obs: PyTree
    state: PyTree
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: PyTree
    reset_obs: PyTree = None


@dataclass(frozen=True, kw_only=True)
class Env:
    """One environment as pure functions.

    Attributes:
        reset: `(key, params) -> (obs, state)`.
        step: `(key, state, action, params) -> Step`.
        action_space_for: `params -> space`, since bounds may depend on traced parameters.
        params: The parameters to use when the caller gives none. The two spaces are theirs.
        finite_horizon: Whether the time limit is part of the task, so that nothing follows it.
    """

    name: str
    reset: Callable[[jax.Array, PyTree], tuple[PyTree, PyTree]]
    step: Callable[[jax.Array, PyTree, PyTree, PyTree], Step]
    observation_space: PyTree
    action_space: PyTree
    action_space_for: Callable[[PyTree], PyTree]
    params: PyTree
    finite_horizon: bool = False
