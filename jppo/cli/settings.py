"""Options of the form NAME=VALUE: a sweep's settings, its population, and hyperparameters."""

import contextlib
import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from jppo.base.errors import InputError
from jppo.sweeps.plans import Setting, grid, random_search
from jppo.sweeps.population import Population

_GENERATIONS = 20


def read_pairs(flag: str, texts: Sequence[str]) -> dict[str, str]:
    """The name and the value of each use of `flag`."""
    pairs = {}
    for text in texts:
        name, _, value = text.partition("=")
        name = name.strip().replace("-", "_")
        if name in pairs:
            raise InputError(f"{flag} names {name} twice. Give it once.")
        pairs[name] = value
    return pairs


def read_population(
    args: Namespace, stored: Mapping[str, Any] | None, total_timesteps: int
) -> Population | None:
    """The population of the options, over that of the run which is resumed."""
    ranges = read_pairs("--population-range", args.population_range)
    given = {
        "ranges": {name: text.split(":") for name, text in ranges.items()},
        "every": args.population_every,
        "metric": args.population_metric,
    }
    fields = {**(stored or {}), **{name: value for name, value in given.items() if value}}
    if not fields:
        return None
    if "ranges" not in fields:
        raise InputError("A population needs --population-range NAME=LOW:HIGH.")
    return Population(**{"every": max(1, total_timesteps // _GENERATIONS), **fields})


def read_settings(varied: Sequence[str], samples: int | None, seed: int) -> list[Setting]:
    values = {}
    for name, spec in read_pairs("--vary", varied).items():
        if ":" in spec and samples is None:
            raise InputError(f"--vary {name}={spec} is a range, which needs --samples N.")
        try:
            values[name] = (
                as_distribution(name, spec) if ":" in spec else [*map(float, spec.split(","))]
            )
        except ValueError:
            raise _misspelt("--vary", name, spec) from None
    if samples is not None and not values:
        raise InputError("--samples needs something to --vary.")
    return grid(values) if samples is None else random_search(values, samples, seed=seed)


def read_space(varied: Sequence[str]) -> dict[str, Any]:
    """That of `tune`. The config's own parsers read the values of a list."""
    pairs = read_pairs("--vary", varied).items()
    return {name: _range("--vary", name, x) if ":" in x else x.split(",") for name, x in pairs}


def as_distribution(name: str, spec: str) -> Any:
    from scipy import stats  # slow to import

    low, high, scale = _range("A range", name, spec)
    return stats.loguniform(low, high) if scale == "log" else stats.uniform(low, high - low)


def _range(what: str, name: str, spec: str) -> tuple[float, float, str]:
    is_log = spec.endswith(":log")
    with contextlib.suppress(ValueError):
        low, high = map(float, spec.removesuffix(":log").split(":"))
        if (0 if is_log else -math.inf) < low < high < math.inf:
            return low, high, "log" if is_log else "linear"
    raise _misspelt(what, name, spec)


def _misspelt(what: str, name: str, spec: str) -> InputError:
    return InputError(
        f"{what} takes NAME=A,B,... or NAME=LOW:HIGH[:log] with LOW below HIGH (and above 0 for "
        f"log); got {f'{name}={spec}' if spec else name!r}."
    )
