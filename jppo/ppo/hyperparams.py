"""The floats of a config that are traced, so that new values compile nothing again."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.core.names import unknown
from jppo.core.types import Scalar, float_dtype
from jppo.ppo.options import parse_field


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Hyperparams:
    """A pytree of the config's fields of these names. One that is None is off, and no leaf."""

    learning_rate: Scalar
    adaptive_kl: Scalar | None
    target_kl: Scalar | None
    max_grad_norm: Scalar | None
    adam_eps: Scalar
    gamma: Scalar
    gae_lambda: Scalar
    advantage_clip: Scalar | None
    advantage_momentum: Scalar | None
    advantage_eps: Scalar | None
    clip_eps: Scalar
    dual_clip: Scalar | None
    value_clip: Scalar | None
    value_coef: Scalar
    entropy_coef: Scalar
    obs_clip: Scalar | None
    init_std: Scalar

    def replace(self, **changes: Any) -> "Hyperparams":
        """A copy with `changes`: numbers, arrays or tracers. Known values must be in range."""
        return dataclasses.replace(self, **{k: _checked(k, v) for k, v in changes.items()})


HYPERPARAMS = tuple(field.name for field in dataclasses.fields(Hyperparams))


def _checked(name: str, value: Any) -> Any:
    if name not in HYPERPARAMS:
        raise unknown("hyperparameter", name, HYPERPARAMS)
    if value is None or isinstance(value, jax.core.Tracer):
        return value
    if np.ndim(value) == 0:
        return parse_field(name, value)
    for one in np.unique(value):
        parse_field(name, one)
    return jnp.asarray(value, float_dtype())
