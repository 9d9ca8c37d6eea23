"""The record through which the algorithm sees any network."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from flax import struct

from jppo.core.types import PyTree, Scalar


class Inputs(struct.PyTreeNode, kw_only=True):
    """`[T, B, ...]` steps of B environments. Acting is T = 1.

    `last_action` and `last_reward` are those of the step before, and are None unless the memory
    takes them. Where `episode_start` is set they belong to another episode, and are ignored.
    """

    obs: PyTree
    episode_start: jax.Array
    last_action: PyTree = None
    last_reward: jax.Array | None = None


class Outputs(struct.PyTreeNode, kw_only=True):
    """`policy` (see `actions.py`) and `value` are `[T, B, ...]`; `carry` follows the last step."""

    policy: PyTree
    value: jax.Array
    carry: PyTree


@dataclass(frozen=True, kw_only=True)
class Network:
    """An actor and a critic as pure functions.

    A caller that reads only the policy or only the value pays for that half alone, since XLA
    drops the other.

    Attributes:
        init: `(key, init_std) -> params`.
        initial_carry: `B -> carry`, with leaves `[B, ...]`. Without memory it has no leaves.
        apply: `(params, carry, inputs) -> Outputs`.
    """

    init: Callable[[jax.Array, Scalar], PyTree]
    initial_carry: Callable[[int], PyTree]
    apply: Callable[[PyTree, PyTree, Inputs], Outputs]
