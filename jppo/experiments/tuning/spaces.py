"""What a search may try: the user's space or the usual one, as Optuna's distributions."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jppo import algorithms
from jppo.base.errors import InputError
from jppo.base.optional import require
from jppo.config.fields import FIELDS
from jppo.experiments.jobs import Checked
from jppo.experiments.specs import ENV, METHOD, Spec, shown

# They change what a score means, or what it may cost.
_NOT_TUNED = ("env", "env_kwargs", "env_params", "total_timesteps", "seed", METHOD)


class Range(NamedTuple):
    """With `is_near_one`, the scale is that of the distance from 1."""

    low: float
    high: float
    is_log: bool = True
    is_near_one: bool = False


# All are hyperparameters, so all trials share one program.
_USUAL = {
    "learning_rate": Range(3e-5, 3e-2),
    "gamma": Range(0.8, 0.999, is_near_one=True),
    "gae_lambda": Range(0.5, 0.99, is_near_one=True),
    "clip_eps": Range(0.05, 0.5),
    "entropy_coef": Range(1e-5, 0.1),
    "value_coef": Range(0.1, 2),
    "init_std": Range(0.1, 3),
    "spo_eps": Range(0.05, 0.5),
    "kl_target": Range(1e-3, 0.1),
    "epsilon_end": Range(1e-3, 0.2),
    "epsilon_decay": Range(0.02, 0.8),
    "clone_coef": Range(0.1, 10),
    "rnd_weight": Range(0.05, 5),
    "multiplier_rate": Range(5e-3, 0.5),
}


@dataclasses.dataclass(frozen=True)
class Dimension:
    """`value_of` takes what Optuna has drawn from the `distribution`.

    Attributes:
        text: The same for the same dimension, in any process.
        choices: Its values, if it is a list of them.
    """

    distribution: Any
    value_of: Callable[[Any], Any]
    text: str
    choices: tuple[Any, ...] = ()


def optuna_module() -> Any:
    return require("optuna", "Tuning", "tune")


def usual_space(spec: Spec, checked: Checked) -> dict[str, Range]:
    """Those hyperparameters that have an effect in this environment and algorithm."""
    algorithm, config = spec.algorithm, vars(spec.config) | dict(checked.chosen)
    members = set((algorithm.name or "").split("+"))
    without_effect = {
        "clip_eps": members & {"spo", "kl_penalty", "pqn"},
        "entropy_coef": "pqn" in members,
        "value_coef": not config["shared_torso"] or "pqn" in members,  # Adam undoes a scale
        "init_std": config["scale_actions"],  # whose unit is then the actions' own
    }
    own = algorithm.hyperparams if members & algorithms.SHIPPED.keys() else ()
    return {
        name: x
        for name, x in _USUAL.items()
        if (name in FIELDS or name in own)
        and not (without_effect.get(name) or name in checked.unused)
    }


def dimensions_of(space: Any) -> dict[str, Dimension]:
    if not isinstance(space, Mapping) or not space:
        raise InputError(f"space must be a dict from names to what they may be; got {space!r}.")
    if fixed := [name for name in space if name in _NOT_TUNED or str(name).startswith(ENV)]:
        raise InputError(f"{fixed[0]} can't be tuned, since scores could then not be compared.")
    return {name: _dimension(name, source) for name, source in space.items()}


def _dimension(name: str, source: Any) -> Dimension:
    kinds = optuna_module().distributions
    if isinstance(source, kinds.CategoricalDistribution):
        source = list(source.choices)
    if isinstance(source, kinds.BaseDistribution):
        return Dimension(source, lambda x: x, repr(source))
    if hasattr(source, "ppf"):  # one of scipy.stats, which is searched by its quantile
        text = repr(np.round(source.ppf([0.01, 0.25, 0.5, 0.99]), 12).tolist())
        return Dimension(
            kinds.FloatDistribution(1e-6, 1 - 1e-6), lambda x: source.ppf(x).item(), text
        )
    if (found := _as_range(name, source)) is not None:
        return _of_range(name, found, kinds)
    source = source.tolist() if hasattr(source, "tolist") else source
    if (
        isinstance(source, str | Mapping)
        or not isinstance(source, Iterable)
        or not (values := tuple(source))
    ):
        raise InputError(
            f"The space of {name} must be a list of values, a range (low, high), or a distribution "
            f"of scipy.stats or Optuna; got {source!r}."
        )
    distribution = kinds.CategoricalDistribution(range(len(values)))
    return Dimension(distribution, values.__getitem__, repr([*map(shown, values)]), values)


def _as_range(name: str, source: Any) -> Range | None:
    if isinstance(source, Range):
        return source
    if not isinstance(source, tuple) or source[2:] not in ((), ("log",), ("linear",)):
        return None
    if len(source) < 2 or not all(type(x) in (int, float) for x in source[:2]):
        return None
    low, high, *scale = source
    is_log = scale == ["log"] if scale else 0 < 10 * low <= high
    if not (0 if is_log else -np.inf) < low < high < np.inf:
        raise InputError(
            f"The range of {name} must rise, and on a log scale be above 0; got {source!r}."
        )
    return Range(low, high, is_log)


def _of_range(name: str, given: Range, kinds: Any) -> Dimension:
    low, high, is_log, is_near_one = given
    if name in FIELDS and FIELDS[name].type in (int, int | None):
        return Dimension(kinds.IntDistribution(int(low), int(high), is_log), int, repr(given))

    def value_of(x: float) -> float:
        """With three digits, or more in a narrow range."""
        digits = 3 + max(0, int(np.log10(max(abs(low), abs(high)) / (high - low))))
        short = float(f"{x:.{digits}g}")
        return float(np.clip(round(1 - short, 12) if is_near_one else short, low, high))

    ends = (1 - high, 1 - low) if is_near_one else (low, high)
    return Dimension(kinds.FloatDistribution(*ends, log=is_log), value_of, repr(given))
