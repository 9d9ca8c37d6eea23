"""Schedules: a factor on a hyperparameter, as a function of the run's progress from 0 to 1."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jppo.base.errors import InputError
from jppo.config import parsers
from jppo.config.plain import Unstored

# A name, points `((progress, factor), ...)` that lines join, or a function of the progress.
Schedule = str | tuple[tuple[float, float], ...] | Callable[[Any], Any]

_WARMUP_COSINE = "warmup_cosine"
_DEFAULT_WARMUP = 0.05
_FORMS = (
    "'linear', 'cosine', 'warmup_cosine', 'warmup_cosine:FRACTION', points [[progress, factor], "
    "...] with rising progress from 0 to 1 and no negative factor, or a function of the progress"
)


def factor_range(schedule: Schedule) -> tuple[float, ...]:
    """The schedule's lowest and highest factor. Those of a function are not known."""
    if callable(schedule):
        return ()
    factors = (0.0, 1.0) if isinstance(schedule, str) else [y for _, y in schedule]
    return min(factors), max(factors)


def parse_schedules(value: Any) -> parsers.FrozenMapping:
    """A mapping from the names of hyperparameters to their schedules."""
    try:
        schedules = parsers.mapping(value)
    except ValueError:
        raise InputError('must map names to schedules, as in {"entropy_coef": "linear"}') from None
    return parsers.FrozenMapping({name: _parse(name, x) for name, x in schedules.items()})


def with_annealing(schedules: Mapping[str, Schedule], anneal_lr: bool) -> dict[str, Schedule]:
    """`anneal_lr` is the linear schedule, unless the learning rate has one of its own."""
    return {"learning_rate": "linear", **schedules} if anneal_lr else dict(schedules)


def _parse(name: str, schedule: Any) -> Schedule:
    if isinstance(schedule, Unstored):
        raise InputError(
            f"had a Python function for {name}, and a file holds no code. In Python, pass the "
            "function again in schedules="
        )
    if callable(schedule):
        from jppo.config.factors import checked_function

        return checked_function(name, schedule)
    try:
        if not isinstance(schedule, str):
            return _points(schedule)
        if schedule not in ("linear", "cosine"):
            warmup_of(schedule)
    except (ValueError, TypeError):
        raise InputError(f"must give {name} one of {_FORMS}") from None
    return schedule


def warmup_of(schedule: str) -> float:
    name, colon, fraction = schedule.partition(":")
    warmup = float(fraction) if colon else _DEFAULT_WARMUP
    if name != _WARMUP_COSINE or not 0 < warmup < 1:
        raise InputError(schedule)
    return warmup


def _points(pairs: Sequence[Any]) -> tuple[tuple[float, float], ...]:
    points = tuple((parsers.real(0, 1)(x), parsers.real(0)(y)) for x, y in pairs)
    if not points or any(a[0] >= b[0] for a, b in itertools.pairwise(points)):
        raise InputError(pairs)
    return points
