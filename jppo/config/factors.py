"""Computing a schedule's factor. Only this part of schedules needs JAX."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import float_dtype
from jppo.config.schedules import Schedule, warmup_of


def factor(schedule: Schedule, progress: jax.Array) -> jax.Array:
    """The schedule's factor at `progress`.

    >>> float(factor("warmup_cosine:0.5", jnp.array(0.25)))
    0.5
    """
    if callable(schedule):
        return jnp.asarray(schedule(progress), float_dtype())
    if not isinstance(schedule, str):
        return jnp.interp(progress, *np.array(schedule).T)
    if schedule == "linear":
        return 1 - progress
    if schedule == "cosine":
        return (1 + jnp.cos(math.pi * progress)) / 2
    warmup = warmup_of(schedule)
    decay = factor("cosine", (progress - warmup) / (1 - warmup))
    return jnp.where(progress < warmup, progress / warmup, decay)


def checked_function(name: str, schedule: Callable[[jax.Array], Any]) -> Schedule:
    try:
        shape = jax.eval_shape(lambda x: factor(schedule, x), 0.5).shape
    except (TypeError, ValueError) as error:
        raise InputError(
            f"has a function for {name} that JAX can't trace ({str(error).splitlines()[0]}). It "
            "gets the progress as an array, so use jax.numpy and jnp.where"
        ) from None
    if shape:
        raise InputError(f"has a function for {name} that returns shape {shape}, not one number")
    if getattr(schedule, "__module__", "").startswith("optax") and _counts_steps(schedule):
        raise InputError(
            f"has an optax schedule for {name} that counts steps, but it would get the progress "
            "from 0 to 1, and its result would be a factor. Write lambda progress: "
            "schedule(progress * its_steps) / its_peak"
        )
    return schedule


def _counts_steps(schedule: Callable[[Any], Any]) -> bool:
    with jax.ensure_compile_time_eval():
        return bool(schedule(1.0) != schedule(1e9))
