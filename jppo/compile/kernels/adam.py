"""A clipped and guarded step of Adam on one vector, in two passes where XLA takes a dozen."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from jppo.base.types import PyTree, Scalar, float_dtype
from jppo.compile.kernels.primitives import Arrays, Operation, Shapes, Work, call_forward
from jppo.math.derivatives import clip_by_global_norm
from jppo.math.trees import check_same_shape, select


def adam(rate: Scalar, eps: Scalar) -> optax.GradientTransformation:
    """Too small to change a step, `eps_root` keeps its derivative finite where a gradient is 0."""
    return optax.adam(rate, eps=eps, eps_root=float(jnp.finfo(float_dtype()).tiny))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step(Operation):
    """From `(params, grads, mu, nu, numbers)` to `(params, mu, nu, the gradient's norm)`."""

    name = "adam"
    in_place = {0: 0, 2: 1, 3: 2}  # noqa: RUF012

    clips: bool

    def plain(self, *arrays: jax.Array, saves: bool) -> tuple[Arrays, Arrays]:
        params, grads, mu, nu, (rate, eps, max_norm, count, may_step) = arrays
        grads, norm = clip_by_global_norm(grads, max_norm if self.clips else None)
        state = optax.ScaleByAdamState(count.astype(jnp.int32), mu, nu), optax.EmptyState()
        updates, (state, _) = adam(rate, eps).update(grads, state)
        stepped = optax.apply_updates(params, updates), state.mu, state.nu
        return [*select((may_step > 0) & jnp.isfinite(norm), stepped, (params, mu, nu)), norm], []

    def sizes(self, *shapes: tuple[int, ...]) -> tuple[Shapes, int]:
        return [shapes[0]] * 3 + [()], 0

    def work(self, *shapes: tuple[int, ...]) -> Work:
        return Work(1, 1, 16, [self.clips])  # a root and a quotient take as long as that many rows


def fused(
    instruction_set: str,
    params: jax.Array,
    state: PyTree,
    grads: jax.Array,
    *,
    rate: Scalar,
    eps: Scalar,
    max_norm: Scalar | None,
    may_step: jax.Array,
) -> tuple[jax.Array, PyTree, jax.Array]:
    """The next `params` and `state`, and the norm of `grads` before they were clipped.

    Both stay as they are unless it `may_step` and that norm is finite.
    """
    (count, mu, nu), rest = state
    check_same_shape(params=params, grads=grads, mu=mu, nu=nu)
    step = Step(instruction_set=instruction_set, clips=max_norm is not None)
    numbers = jnp.array([rate, eps, max_norm if step.clips else 0, count, may_step], jnp.float32)
    params, mu, nu, norm = call_forward(step, params, grads, mu, nu, numbers)
    count = jnp.where(may_step & jnp.isfinite(norm), optax.safe_increment(count), count)
    return params, (optax.ScaleByAdamState(count, mu, nu), rest), norm
