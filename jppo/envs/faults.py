"""Telling when an environment has blown up. These take NumPy's arrays as well as JAX's."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jppo.core.types import PyTree


def is_unusable(obs: PyTree, allows_inf: bool) -> Any:
    """For each of B observations, whether it holds NaN, or an infinity unless `allows_inf`.

    It is just False if no part of the observation could.
    """
    flags = [
        (x != x if allows_inf else ~(abs(x) < jnp.inf)).reshape(len(x), -1).any(axis=1)
        for x in jax.tree.leaves(obs)
        if x.size and x.dtype.kind not in "biu"
    ]
    return functools.reduce(operator.or_, flags) if flags else False


def is_faulty(reward: Any, terminated: Any, obs_is_bad: Any, next_obs_is_bad: Any) -> Any:
    """Whether each step spoils its episode. Nothing reads the observation after a termination."""
    return ~(abs(reward) < jnp.inf) | obs_is_bad | (~terminated & next_obs_is_bad)
