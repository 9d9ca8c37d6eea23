"""The numbers that are traced, so that new values compile nothing again."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.names import unknown
from jppo.base.nodes import Node, describe
from jppo.base.types import Scalar, float_dtype
from jppo.config import parsers
from jppo.config.factors import factor
from jppo.config.fields import Fields
from jppo.config.foreign import unknown_field
from jppo.config.schedules import Schedule


class Hyperparams(Node):
    """A pytree of the config's fields of these names. One that is None is off, and is no leaf.

    `of_algorithm` holds those that an `Algorithm` adds. They are read and replaced like the others.
    """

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
    init_std: Scalar | None
    reward_scale: Scalar | None = None
    reward_clip: Scalar | None = None
    opponent_rate: Scalar | None = None
    of_algorithm: dict[str, Scalar] | None = None

    def __getattr__(self, name: str) -> Any:
        added = vars(self).get("of_algorithm")
        if isinstance(added, dict) and name in added:
            return added[name]
        raise AttributeError(str(unknown("hyperparameter", name, [*HYPERPARAMS, *(added or ())])))

    def __repr__(self) -> str:
        def show(x: Any) -> str:
            is_number = isinstance(x, float | np.ndarray | jax.Array) and not np.ndim(x)
            return f"{x:g}" if is_number and not isinstance(x, jax.core.Tracer) else describe(x)

        values = (f"{name}={show(x)}" for name, x in as_dict(self).items() if x is not None)
        return f"Hyperparams({', '.join(values)})"


HYPERPARAMS = tuple(name for name in Hyperparams.__dataclass_fields__ if name != "of_algorithm")


def as_dict(hyperparams: Hyperparams) -> dict[str, Any]:
    """PPO's and the algorithm's, by name."""
    own = {name: getattr(hyperparams, name) for name in HYPERPARAMS}
    return own | (hyperparams.of_algorithm or {})


def with_values(hyperparams: Hyperparams, values: Mapping[str, Any]) -> Hyperparams:
    """A copy with `values`, which are not checked."""
    added = hyperparams.of_algorithm and {
        name: values.get(name, x) for name, x in hyperparams.of_algorithm.items()
    }
    own = {name: x for name, x in values.items() if name in HYPERPARAMS}
    return dataclasses.replace(hyperparams, **own, of_algorithm=added)


def scheduled(
    hyperparams: Hyperparams, schedules: Mapping[str, Schedule], progress: jax.Array
) -> Hyperparams:
    """The values in force at `progress`."""
    values = {n: getattr(hyperparams, n) * factor(s, progress) for n, s in schedules.items()}
    return with_values(hyperparams, values)


def parse_hyperparam(name: str, value: Any) -> float | None:
    """One value, within the range of PPO's field `name`, or any finite one for an algorithm's."""
    if name in HYPERPARAMS:
        return Fields.parse_field(name, value)
    return parsers.parse_argument(name, parsers.real(), value)


def _replace(self: Hyperparams, **changes: Any) -> Hyperparams:
    """A copy with `changes`: numbers, arrays or tracers. Known values must be in range."""
    known = as_dict(self)
    if strangers := [name for name in changes if name not in known]:
        error = unknown_field("hyperparameter", strangers[0], known)
        if not self.of_algorithm:
            error.add_note(
                "For an algorithm's own, use make_ppo(config, algorithm=...).hyperparams."
            )
        raise error
    return with_values(self, {name: _checked(name, x) for name, x in changes.items()})


# flax would overwrite a `replace` that the class itself defines.
Hyperparams.replace = _replace  # type: ignore[method-assign, assignment]


def _checked(name: str, value: Any) -> Any:
    if value is None or isinstance(value, jax.core.Tracer):
        return value
    if np.ndim(value) == 0:
        return parse_hyperparam(name, value)
    for one in np.unique(value):
        parse_hyperparam(name, one)
    return jnp.asarray(value, float_dtype())
