"""One gradient step of any optax optimizer: clipped, and checked for NaN."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from jppo.base.errors import InputError
from jppo.base.types import PyTree, Scalar, float_dtype
from jppo.compile.kernels import adam
from jppo.compile.kernels.primitives import can_call
from jppo.config.hyperparams import Hyperparams
from jppo.math.derivatives import clip_by_global_norm
from jppo.math.trees import select, stays_finite
from jppo.policy.networks.base import Network
from jppo.policy.networks.probes import reads

MakeOptimizer = Callable[..., optax.GradientTransformation]
# From packed parameters to the gradient of the loss over all devices, and to a report that has that
# loss under "loss".
Gradient = Callable[[PyTree], tuple[PyTree, dict[str, Any]]]


class GradientStep(NamedTuple):
    """The outcome of a gradient step. `report` is the gradient's."""

    packed: PyTree
    opt_state: PyTree
    report: dict[str, Any]
    grad_norm: jax.Array
    is_finite: jax.Array


@dataclass(frozen=True)
class Optimizer:
    """The user's `make`, or Adam if that is None. `kernel` is the instruction set of that Adam.

    The transformation is built anew in each step, from the current learning rate and, if `make`
    has a parameter called `hyperparams`, from the current hyperparameters. That costs nothing once
    compiled, and keeps schedules out of the optimizer's state, where steps that are skipped would
    hold them back.
    """

    make: MakeOptimizer | None
    kernel: str | None = None

    def __post_init__(self) -> None:
        if self.make is not None and not callable(self.make):
            raise _make_error(f"got {type(self.make)}")

    def pack(self, params: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
        """`params` as the optimizer takes them, and the way back.

        Adam treats every element alike, so it gets one flat vector, which makes a step a few
        large operations rather than many small ones. Others may need the shapes and names.
        """
        return ravel_pytree(params) if self.make is None else (params, lambda packed: packed)

    def init(self, params: PyTree, hp: Hyperparams) -> PyTree:
        return self._build(hp).init(self.pack(params)[0])

    def follows_rate(self, network: Network, hp: Hyperparams) -> bool:
        """Whether a step depends on the learning rate that `make` is given."""

        def step(rate: jax.Array) -> PyTree:
            params, now = network.init(jax.random.key(0), 1.0), hp.replace(learning_rate=rate)
            done = self.guarded_step(gradient, params, self.init(params, now), now)
            return done.packed, done.opt_state

        def gradient(params: PyTree) -> tuple[PyTree, dict[str, Any]]:
            return params, {
                "loss": jnp.asarray(optax.tree.norm(params, squared=True) / 2, float_dtype())
            }

        return reads(step, np.ones((), float_dtype()))

    def guarded_step(
        self,
        gradient: Gradient,
        packed: PyTree,
        opt_state: PyTree,
        hp: Hyperparams,
        accept: Callable[[dict[str, Any]], jax.Array | bool] = lambda report: True,
    ) -> GradientStep:
        """One step, unless its loss, gradient or result is not finite or `accept(report)` is false.

        That is decided from sums over all devices, so all of them decide alike.
        """

        def pooled_loss(packed: PyTree) -> jax.Array:
            """For line searches: the loss over all devices, with the gradient over all devices."""
            fixed = jax.lax.stop_gradient(packed)
            grads, report = gradient(fixed)
            return report["loss"] + optax.tree.vdot(grads, optax.tree.sub(packed, fixed))

        grads, report = gradient(packed)
        is_finite = jnp.isfinite(report["loss"])
        if self.make is None and self.kernel and can_call(packed, opt_state[0].mu, opt_state[0].nu):
            packed, opt_state, norm = adam.fused(
                self.kernel,
                packed,
                opt_state,
                grads,
                rate=hp.learning_rate,
                eps=hp.adam_eps,
                max_norm=hp.max_grad_norm,
                may_step=is_finite & accept(report),
            )
            return GradientStep(packed, opt_state, report, norm, is_finite & jnp.isfinite(norm))
        grads, norm = clip_by_global_norm(grads, hp.max_grad_norm)
        stepped = self._step(
            packed, opt_state, grads, hp, value=report["loss"], value_fn=pooled_loss
        )
        is_finite &= jnp.isfinite(norm)
        if self.make is not None:  # Adam's step is finite if the gradient is
            is_finite &= stays_finite(packed, stepped[0]) | jnp.logical_not(accept(report))
        packed, opt_state = select(is_finite & accept(report), stepped, (packed, opt_state))
        return GradientStep(packed, opt_state, report, norm, is_finite)

    def _step(
        self, packed: PyTree, state: PyTree, grads: PyTree, hp: Hyperparams, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        if any(_is_injected(path) for path, _ in jax.tree.leaves_with_path(state)):
            state = self._inject(packed, state, hp)
        transform = optax.with_extra_args_support(self._build(hp))
        updates, state = transform.update(grads, state, packed, grad=grads, **extra)
        return optax.apply_updates(packed, updates), state

    def _inject(self, packed: PyTree, state: PyTree, hp: Hyperparams) -> PyTree:
        """`optax.inject_hyperparams` keeps the numbers that it was first given in its state.

        Those that `make` derives from the rate or from another hyperparameter are renewed.
        """

        def first(path: Any, hp: Hyperparams) -> jax.Array:
            return dict(jax.tree.leaves_with_path(self._build(hp).init(packed)))[path]

        def renew(path: Any, old: jax.Array) -> jax.Array:
            is_derived = _is_injected(path) and reads(functools.partial(first, path), hp)
            return first(path, hp).astype(old.dtype) if is_derived else old

        return jax.tree.map_with_path(renew, state)

    def _build(self, hp: Hyperparams) -> optax.GradientTransformation:
        if self.make is not None:
            return _made_by(self.make, hp)
        return adam.adam(hp.learning_rate, hp.adam_eps)


def muon(rate: Scalar, hyperparams: Hyperparams) -> optax.GradientTransformation:
    """Muon, with steps of about the size of Adam's, so that one learning rate serves both."""

    def as_matrix(x: jax.Array) -> Any:
        inputs = tuple(range(x.ndim - 1))
        return optax.contrib.MuonDimensionNumbers(inputs, x.ndim - 1) if inputs else None

    return optax.contrib.muon(
        rate,
        eps=hyperparams.adam_eps,
        muon_weight_dimension_numbers=functools.partial(jax.tree.map, as_matrix),
        consistent_rms=0.2,
    )


def _made_by(make: MakeOptimizer, hp: Hyperparams) -> optax.GradientTransformation:
    names = list(inspect.signature(make).parameters)
    rate = () if names[:1] == ["hyperparams"] else (hp.learning_rate,)
    transform = make(*rate, **({"hyperparams": hp} if "hyperparams" in names else {}))
    if not (hasattr(transform, "init") and hasattr(transform, "update")):
        raise _make_error(f"it returned {type(transform)}")
    return transform


def _make_error(found: str) -> InputError:
    return InputError(
        "optimizer must be a function from a learning rate to an optax transformation, such as "
        f"optax.adam or lambda lr: optax.sgd(lr, 0.9); {found}."
    )


def _is_injected(path: Any) -> bool:
    return len(path) > 1 and getattr(path[-2], "name", None) == "hyperparams"
