"""Any optax optimizer under a traced learning rate, and gradient clipping."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jppo.core.types import PyTree, Scalar
from jppo.ppo.hyperparams import Hyperparams

MakeOptimizer = Callable[[Any], optax.GradientTransformation]


@dataclass(frozen=True)
class Optimizer:
    """The user's `make`, or Adam if that is None.

    The transformation is built anew from the current rate in each step. That costs nothing once
    compiled, and keeps the schedule out of the optimizer's state, where steps that are skipped
    would hold it back.
    """

    make: MakeOptimizer | None

    def __post_init__(self) -> None:
        if self.make is not None and not (
            callable(self.make) and hasattr(self.make(1e-3), "update")
        ):
            raise ValueError(
                "optimizer must be a function from a learning rate to an optax transformation, "
                f"such as optax.adam or lambda lr: optax.sgd(lr, 0.9); got {type(self.make)}."
            )

    def pack(self, params: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
        """`params` as the optimizer takes them, and the way back.

        Adam treats every element alike, so it gets one flat vector, which makes a step a few
        large operations rather than many small ones. Others may need the shapes and names.
        """
        return ravel_pytree(params) if self.make is None else (params, lambda packed: packed)

    def init(self, params: PyTree, hp: Hyperparams) -> PyTree:
        return self._build(hp.learning_rate, hp).init(self.pack(params)[0])

    def step(
        self,
        packed: PyTree,
        state: PyTree,
        grads: PyTree,
        rate: Scalar,
        hp: Hyperparams,
        **extra: Any,
    ) -> tuple[PyTree, PyTree]:
        """The parameters and the state after one step. Line searches read `extra`."""
        # `optax.inject_hyperparams` keeps the rate that it was first given in its state.
        if optax.tree_utils.tree_get_all_with_path(state, "learning_rate", _is_hyperparam):
            state = optax.tree_utils.tree_set(state, _is_hyperparam, learning_rate=rate)
        transform = optax.with_extra_args_support(self._build(rate, hp))
        updates, state = transform.update(grads, state, packed, grad=grads, **extra)
        return optax.apply_updates(packed, updates), state

    def _build(self, rate: Scalar, hp: Hyperparams) -> optax.GradientTransformation:
        return optax.adam(rate, eps=hp.adam_eps) if self.make is None else self.make(rate)


def _is_hyperparam(path: Any, _: Any) -> bool:
    return len(path) > 1 and getattr(path[-2], "name", None) == "hyperparams"


def clip_by_global_norm(grads: PyTree, max_norm: Scalar | None) -> tuple[PyTree, jax.Array]:
    """`grads` scaled down to `max_norm` if they are longer, and their norm before."""
    norm = optax.tree.norm(grads)
    if max_norm is None:
        return grads, norm
    scale = max_norm / jnp.maximum(norm, max_norm)
    return jax.tree.map(lambda g: g * scale.astype(g.dtype), grads), norm
