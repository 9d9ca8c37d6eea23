"""Checks of what `train` and `init` are called with."""

import jax
import jax.numpy as jnp
import numpy as np

from jppo.core.types import PyTree, float_dtype
from jppo.ppo.context import Context
from jppo.ppo.hyperparams import HYPERPARAMS, Hyperparams
from jppo.ppo.options import parse_field, unused_error, unused_fields
from jppo.ppo.state import as_key


def check_key(key: jax.Array) -> jax.Array:
    """A threefry key, from one typed or legacy key of any kind."""
    dtype, shape = getattr(key, "dtype", None), jnp.shape(key)
    is_typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if is_typed else dtype == jnp.uint32 and len(shape) == 1):
        raise ValueError(
            f"key must be one random key, such as jax.random.key(0); got {dtype or type(key)} of "
            f"shape {shape}. For several seeds, use make_sweep."
        )
    return as_key(jax.random.bits(key, (2,), jnp.uint32))


def check_hyperparams(
    ctx: Context, hyperparams: Hyperparams | None, runs: int | None = None
) -> Hyperparams:
    """`hyperparams`, or the config's own, as arrays: scalars, or in a sweep also `[runs]`."""
    if hyperparams is None:
        hyperparams = ctx.config.hyperparams
    if not isinstance(hyperparams, Hyperparams):
        raise ValueError(
            f"hyperparams must come from config.hyperparams.replace(...); got {type(hyperparams)}."
        )
    for name in HYPERPARAMS:
        value = getattr(hyperparams, name)
        if need := unused_fields(ctx.config).get(name):
            if value is not None:
                raise unused_error(name, need)
            continue
        if value is not None and jnp.shape(value) not in ((), (runs,)):
            takes = f"a sweep of {runs} keys takes one value or {runs}"
            if runs is None:
                takes = "one run takes one value. For several, use make_sweep"
            raise ValueError(f"hyperparams.{name} has shape {jnp.shape(value)}, but {takes}.")
        if not isinstance(value, jax.core.Tracer):
            for one in [None] if value is None else np.unique(value):
                _check_value(ctx, name, one)
    return jax.tree.map(lambda x: jnp.asarray(x, float_dtype()), hyperparams)


def _check_value(ctx: Context, name: str, value: float | None) -> None:
    value, own = parse_field(name, value), getattr(ctx.config, name)
    if name in ctx.unused and (value is None or not np.isclose(value, own, rtol=1e-6, atol=0)):
        raise unused_error(name, ctx.unused[name])


def check_env_params(ctx: Context, env_params: PyTree) -> PyTree:
    """`env_params`, if they are of the environment's kind."""
    if env_params is not None and ctx.env.params is None:
        raise ValueError(f"{ctx.env.name} has no parameters. Set it up through env_kwargs instead.")
    if env_params is not None and not isinstance(env_params, type(ctx.env.params)):
        raise ValueError(
            f"env_params must be like the default_params of {ctx.env.name}, "
            f"{type(ctx.env.params)}; got {type(env_params)}."
        )
    return env_params
