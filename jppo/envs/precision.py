"""The precision under which an environment's own code is traced."""

import contextlib

import jax


def full_precision() -> contextlib.AbstractContextManager[None]:
    """Full float32 for products, unless the user has chosen a precision.

    GPUs would round the factors to TF32, and TPUs to bfloat16, which changes the physics.
    """
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return jax.default_matmul_precision(chosen or "highest")
