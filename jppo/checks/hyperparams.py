"""Checks of the hyperparameters that `train` is called with."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.base.types import float_dtype
from jppo.config.base import unused_error
from jppo.config.config import Config
from jppo.config.fields import FIELDS
from jppo.config.hyperparams import HYPERPARAMS, Hyperparams, as_dict
from jppo.config.schedules import factor_range
from jppo.ppo.trainer import Trainer

if TYPE_CHECKING:
    from jppo.extending.algorithm import Algorithm

_NEARLY_ZERO = 1e-6


def default_hyperparams(config: Config, algorithm: "Algorithm") -> Hyperparams:
    """The config's and the algorithm's."""
    return dataclasses.replace(config.hyperparams, of_algorithm=dict(algorithm.hyperparams) or None)


def check_hyperparams(
    trainer: Trainer, hyperparams: Hyperparams | None, runs: int | None = None
) -> Hyperparams:
    """`hyperparams`, or the defaults, as arrays: scalars, or in a sweep also `[runs]`."""
    config, algorithm, unused = trainer.config, trainer.algorithm, trainer.unused
    if hyperparams is None:
        hyperparams = default_hyperparams(config, algorithm)
    if not isinstance(hyperparams, Hyperparams):
        raise InputError(
            f"hyperparams must come from config.hyperparams.replace(...); got {type(hyperparams)}."
        )
    given = hyperparams.of_algorithm or {}
    if strangers := [name for name in given if name not in algorithm.hyperparams]:
        raise InputError(
            f"hyperparams has {strangers[0]}, which this algorithm does not. Give the same "
            "algorithm= here as where they were made."
        )
    added = {**algorithm.hyperparams, **given}
    hyperparams = dataclasses.replace(hyperparams, of_algorithm=added or None)
    if hyperparams.init_std is None and not config.scale_actions:
        hyperparams = dataclasses.replace(hyperparams, init_std=1.0)
    hyperparams, switched_off = _as_resolved(hyperparams, config), config.unused_fields()
    for name, value in as_dict(hyperparams).items():
        if name in switched_off:
            if value is not None:
                raise unused_error(name, switched_off[name])
            continue
        _check_shape(name, value, runs)
        for one in _known_values(value):
            pair = np.array([parse_value(algorithm, name, one), vars(config).get(name)], float)
            if name in unused and not np.isclose(pair[0], pair[1], 1e-6, 0, equal_nan=True):  # None
                raise unused_error(name, unused[name])
    check_schedules(hyperparams, config, algorithm, unused)
    return jax.tree.map(
        lambda x: (jnp if isinstance(x, jax.Array) else np).asarray(x, float_dtype()), hyperparams
    )


def check_schedules(
    hyperparams: Hyperparams, config: Config, algorithm: "Algorithm", unused: Mapping[str, str]
) -> None:
    """Raise if a schedule would have no effect, or would take its hyperparameter out of range."""
    values = as_dict(hyperparams)
    for name, schedule in config.schedules.items():
        if name not in values:
            raise unknown("hyperparameter in schedules", name, values)
        if name in unused:
            raise unused_error(f"The schedule of {name}", unused[name])
        if name == "init_std":
            raise InputError("init_std is read only at the start, so it can't have a schedule.")
        if name == "obs_clip" and callable(schedule):
            raise InputError(
                "A saved policy needs the schedule of obs_clip, and a folder holds no code. Give "
                "points [[progress, factor], ...] in place of the function."
            )
        if values[name] is None:
            raise InputError(f"{name} has a schedule, but is None and so is off. Give it a value.")
        for value in _known_values(values[name]):
            for factor in factor_range(schedule):
                _check_scheduled(algorithm, name, value, factor)


def parse_value(algorithm: "Algorithm", name: str, value: Any) -> Any:
    """One value of PPO's or the algorithm's hyperparameter `name`, within its range."""
    if name in HYPERPARAMS:
        return Config.parse_field(name, value)
    return algorithm._parse_own(name, value)


def _as_resolved(hyperparams: Hyperparams, config: Config) -> Hyperparams:
    """From those of the user's own config to those under jppo's and the algorithm's choices."""
    asked, resolved = as_dict(config.replace().hyperparams), as_dict(config.hyperparams)
    changed = [name for name, x in asked.items() if (x is None) != (resolved[name] is None)]
    untouched = [n for n in changed if _known_values(getattr(hyperparams, n)) == [asked[n]]]
    # A config has its default until the spaces, the parts or a stored run show that it is unused.
    clips = _known_values(hyperparams.obs_clip)
    if clips == [FIELDS["obs_clip"].default] or (not clips and "obs_clip" in changed):
        untouched += ["obs_clip"] * (resolved["obs_clip"] is None)
    return dataclasses.replace(hyperparams, **{name: resolved[name] for name in untouched})


def _known_values(value: Any) -> list[Any]:
    """Each distinct value of a number or an array, and none of a traced one."""
    if isinstance(value, jax.core.Tracer):
        return []
    return [None] if value is None else np.unique(value).tolist()


def _check_shape(name: str, value: Any, runs: int | None) -> None:
    if value is not None and jnp.shape(value) not in ((), (runs,)):
        takes = f"a sweep of {runs} keys takes one value or {runs}"
        if runs is None:
            takes = "one run takes one value. For several, use make_sweep"
        raise InputError(f"hyperparams.{name} has shape {jnp.shape(value)}, but {takes}.")


def _check_scheduled(algorithm: "Algorithm", name: str, value: float, factor: float) -> None:
    with contextlib.suppress(ValueError):
        if factor == 0:  # a hyperparameter that must stay above 0 may still decay toward it
            parse_value(algorithm, name, _NEARLY_ZERO)
            return
    try:
        parse_value(algorithm, name, value * factor)
    except ValueError as error:
        raise InputError(
            f"The schedule of {name} multiplies {value:g} by {factor:g}, but {error}"
        ) from None
