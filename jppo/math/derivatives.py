"""Keeping `jax.grad` working through operations that have no derivative, or no finite one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jppo.base.types import PyTree, Scalar


def with_derivative_of(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, differentiated as `plain`. The two must be equal, and close over no tracers."""
    function = jax.custom_jvp(fast)
    function.defjvp(lambda args, tangents: (function(*args), jax.jvp(plain, args, tangents)[1]))
    return function


def one_seed_at_a_time(init: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`init(*args)`, which under `vmap` runs as a loop on a CPU.

    Orthogonal initializers make QR factorizations, and batched ones can deadlock in XLA's CPU
    thread pool.
    """
    closed, captured = jax.closure_convert(init, *args)
    plain = jax.jit(closed)  # so that it is traced only once
    looping = with_derivative_of(plain, jax.custom_batching.sequential_vmap(plain))
    return jax.lax.platform_dependent(*args, *captured, cpu=looping, default=plain)


@jax.custom_jvp
def safe_sqrt(x: jax.Array) -> jax.Array:
    """The square root, with a derivative of 0 at 0, where the true one is infinite."""
    return jnp.sqrt(x)


@safe_sqrt.defjvp
def _safe_sqrt_jvp(args: tuple[jax.Array], tangents: tuple[jax.Array]) -> PyTree:
    root = safe_sqrt(args[0])
    return root, jnp.where(root > 0, 0.5 / jnp.where(root > 0, root, 1), 0) * tangents[0]


def clip_by_global_norm(grads: PyTree, max_norm: Scalar | None) -> tuple[PyTree, jax.Array]:
    """`grads` scaled down to `max_norm` if they are longer, and their norm before."""
    norm = safe_sqrt(optax.tree.norm(grads, squared=True))
    if max_norm is None:
        return grads, norm
    scale = max_norm / jnp.maximum(norm, max_norm)
    return jax.tree.map(lambda g: g * scale.astype(g.dtype), grads), norm


def ratio_or_nan(total: jax.Array, count: jax.Array) -> jax.Array:
    """`total / count`, or NaN where `count` is 0. That NaN does not reach any gradient."""
    return jnp.where(count > 0, total / jnp.where(count > 0, count, 1), jnp.nan)
