"""From the values to try to the arguments of a sweep.

In a sweep, a setting maps names to numbers. A name is a hyperparameter, or `env.NAME` for a
parameter of the environment.
"""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.base.types import PyTree
from jppo.checks.hyperparams import default_hyperparams
from jppo.config.config import Config
from jppo.config.fields import FIELDS
from jppo.config.hyperparams import Hyperparams, as_dict
from jppo.config.limits import MOST_RUNS
from jppo.config.parsers import parse_argument, whole
from jppo.envs import parameters
from jppo.envs.make import adapt_env
from jppo.extending.algorithm import Algorithm
from jppo.extending.parts import with_fields_of
from jppo.train.trainers import algorithm_of

Setting = Mapping[str, Any]
_ENV = "env."


def grid(values: Mapping[str, Iterable[Any]]) -> list[Setting]:
    """Every combination of `values`, as the settings of a sweep or an experiment.

    Args:
        values: For each name of a setting, the list of values to try.

    >>> grid({"gamma": [0.9, 0.99], "env.gravity": [9.8]})
    [{'gamma': 0.9, 'env.gravity': 9.8}, {'gamma': 0.99, 'env.gravity': 9.8}]
    """
    lists = [_listed(name, options) for name, options in values.items()]
    _check_count("The grid has", math.prod(map(len, lists)), "settings")
    return [dict(zip(values, row, strict=True)) for row in itertools.product(*lists)]


def random_search(values: Mapping[str, Any], count: int, *, seed: int = 0) -> list[Setting]:
    """`count` settings, each value sampled from a list or from a `scipy.stats` distribution.

    Args:
        values: For each name of a setting, the list or the distribution.
        count: The number of settings.
        seed: The same seed gives the same settings.

    >>> from scipy.stats import loguniform
    >>> len(random_search({"learning_rate": loguniform(1e-4, 1e-2), "gamma": [0.9, 0.99]}, 5))
    5
    """
    rng = np.random.default_rng(seed)

    def sample(name: str, source: Any) -> Any:
        if hasattr(source, "rvs"):
            return np.asarray(source.rvs(random_state=rng)).item()
        options = _listed(name, source)
        return options[rng.integers(len(options))]

    count = parse_argument("count", whole(1, MOST_RUNS), count)
    return [{name: sample(name, source) for name, source in values.items()} for _ in range(count)]


def _listed(name: str, options: Any) -> list[Any]:
    if hasattr(options, "tolist"):
        options = options.tolist()
    is_list = isinstance(options, Iterable) and not isinstance(options, str)
    if not is_list or not (found := [*itertools.islice(options, MOST_RUNS + 1)]):
        raise InputError(f"The values of {name!r} must be a list of one or more; got {options!r}.")
    _check_count(f"{name} has at least", len(found), "values")
    return found


def _check_count(subject: str, count: int, things: str) -> None:
    if count > MOST_RUNS:
        raise InputError(f"{subject} {count:,} {things}, but a sweep may have {MOST_RUNS:,} runs.")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """The three arguments of a sweep, and for each run a label: its setting and its `seed`."""

    keys: jax.Array
    hyperparams: Hyperparams
    env_params: PyTree
    labels: list[dict[str, Any]]

    def __repr__(self) -> str:
        return f"Plan({len(self.labels):,} runs, which differ in {', '.join(self.labels[0])})"


def plan_sweep(
    config: Config | Mapping[str, Any],
    settings: Sequence[Setting] = ({},),
    *,
    seeds: int | Iterable[int],
    env: Any = None,
    algorithm: Algorithm | None = None,
) -> Plan:
    """One run for each setting and seed. A repeated setting runs once.

    A run with seed s is the run `train(jax.random.key(s))` on one device.

    Args:
        config: A `Config`, or a mapping of its fields. It has the values that no setting names.
        settings: A list of dicts with the same names, such as `grid` and `random_search` give. A
            name is a hyperparameter of PPO or of the algorithm, or `env.NAME` for a scalar
            parameter of the environment.
        seeds: Those that every setting gets: a list, or a number of them from 0.
        env: The sweep's environment object, if it has one in place of `config.env`.
        algorithm: The sweep's `Algorithm`, if it has one besides those that the config names.

    Returns:
        The `keys`, `hyperparams` and `env_params` for the function of `make_sweep`, and the
        `labels` for `summarize`.
    """
    config, seeds, names = Config.of(config), parse_seeds(seeds), _shared_names(settings)
    rows = dict.fromkeys(tuple(_number(name, s[name]) for name in names) for s in settings)
    _check_count("The settings and seeds make", len(rows) * len(seeds), "runs")
    labels = [dict(zip(names, row, strict=True)) | {"seed": seed} for row in rows for seed in seeds]
    return plan_runs(config, labels, env, algorithm)


def parse_seeds(seeds: int | Iterable[int]) -> list[int]:
    """A list of them, each once, or a number of them from 0."""
    if not isinstance(seeds, Iterable):
        return list(range(parse_argument("seeds", whole(1, MOST_RUNS), seeds)))
    listed = (parse_argument("a seed", whole(0, 2**32 - 1), x) for x in _listed("seeds", seeds))
    return list(dict.fromkeys(listed))


def plan_runs(config: Config, labels: list[dict[str, Any]], env: Any, algorithm: Any) -> Plan:
    """A run for each label, which has a `seed` and the same names as the others."""
    names = [name for name in labels[0] if name != "seed"]
    columns = {name: np.array([label[name] for label in labels]) for name in (*names, "seed")}
    of_env = {name: columns[name] for name in names if name.startswith(_ENV)}
    of_config = {name: columns[name] for name in names if name not in of_env}
    algorithm = algorithm_of(config, algorithm)
    config = with_fields_of(algorithm, config)
    hyperparams = default_hyperparams(config, algorithm)
    if fixed := [name for name in of_config if name in FIELDS.keys() - as_dict(hyperparams)]:
        raise InputError(
            f"{fixed[0]} sets a shape or a branch, so it can't vary within one program. Use "
            f"jppo.run_experiment for that. These can vary: {', '.join(as_dict(hyperparams))} and "
            "env.NAME."
        )
    return Plan(
        keys=jax.vmap(jax.random.key)(columns["seed"].astype(np.uint32)),
        hyperparams=hyperparams.replace(**of_config),
        env_params=_env_params(config, env, of_env) if of_env else None,
        labels=labels,
    )


def _shared_names(settings: Sequence[Setting]) -> list[str]:
    if isinstance(settings, Mapping) or not settings:
        raise InputError("settings must be a list of one or more dicts, such as jppo.grid gives.")
    for setting in settings:
        if set(setting) != set(settings[0]):
            raise InputError(f"Settings must name the same things: {settings[0]} and {setting}.")
    return list(settings[0])


def _number(name: str, value: Any) -> float | int:
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, numbers.Real) or not np.isfinite(float(number)):
        raise InputError(f"Every value of {name!r} must be a finite number; got {value!r}.")
    return number if isinstance(number, int) else float(number)


def _env_params(config: Config, env: Any, columns: Mapping[str, np.ndarray]) -> PyTree:
    made = adapt_env(config.env, config.env_kwargs, env)
    params = made.params
    scalars = {_ENV + name: x for name, x in parameters.named(params).items() if not jnp.ndim(x)}
    changes = {}
    for name, column in columns.items():
        if name not in scalars:
            raise unknown("scalar parameter of the environment", name, scalars)
        # The default's dtype, where that loses nothing.
        cast = column.astype(np.asarray(scalars[name]).dtype)
        changes[name.removeprefix(_ENV)] = cast if (cast == column).all() else column
    parameters.refuse_unread(made, {name: column[0] for name, column in changes.items()})
    return parameters.with_values(params, changes)
