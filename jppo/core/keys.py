"""PRNG keys. States store them as `uint32` arrays, so that any tool that reads arrays can."""

import jax
import jax.numpy as jnp

from jppo.core.errors import InputError
from jppo.core.types import PyTree


def is_typed_key(x: PyTree) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", int), jax.dtypes.prng_key)


def as_key(key_data: jax.Array) -> jax.Array:
    """The inverse of `jax.random.key_data`, for the keys that jppo stores."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def check_key(key: jax.Array) -> jax.Array:
    """A threefry key, from one typed or legacy key of any kind."""
    dtype, shape = getattr(key, "dtype", None), jnp.shape(key)
    if not (shape == () if is_typed_key(key) else dtype == jnp.uint32 and len(shape) == 1):
        raise InputError(
            f"key must be one random key, such as jax.random.key(0); got {dtype or type(key)} of "
            f"shape {shape}. For several seeds, use make_sweep."
        )
    return as_key(jax.random.bits(key, (2,), jnp.uint32))
