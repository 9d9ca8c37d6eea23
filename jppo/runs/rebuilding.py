"""The parts of a network that an algorithm brings: how a record names them, and their return.

A folder holds no code. So it names a shipped algorithm and its arguments, or else nothing, and then
the user gives the algorithm again.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Collection
from typing import Any

from jppo import algorithms
from jppo.base.errors import InputError
from jppo.config.config import Config
from jppo.config.parsers import FrozenMapping
from jppo.config.plain import from_json, to_json
from jppo.describing.objects import describe
from jppo.envs.base import Env
from jppo.extending.algorithm import Algorithm, as_algorithm
from jppo.extending.parts import parts_of
from jppo.policy.parts import NETWORK_PARTS, Parts
from jppo.runs.storage.record import Record
from jppo.train.trainers import algorithm_of

# The `name` and the `kwargs` of the shipped algorithm that makes a part, or None if none does.
Maker = dict[str, Any] | None


def makers(config: Any, parts: Parts, env: Env, before: Record | None) -> dict[str, Maker]:
    """For each part of a run's network that it was not given, what makes it.

    `before` is the run that it resumes or starts from, whose parts it keeps.
    """
    if not isinstance(config, Config):
        return {}
    kept = {k: x for k, x in (before.brought if before else {}).items() if k not in parts.names()}
    algorithm = algorithm_of(config, parts.algorithm)
    own = _brought(algorithm, env).items()
    return kept | {name: _maker(name, part, algorithm, config, env) for name, part in own}


def for_loading(record: Record, parts: Parts, folder: object) -> Parts:
    """The network's `parts`, with those that algorithms brought to the run of `record`.

    A shipped algorithm's are as the record has them, whatever algorithm is given.
    """
    own = _brought(as_algorithm(parts.algorithm), record.env())
    if strangers := [name for name in own if name not in (*record.brought, *record.parts)]:
        raise InputError(
            f"The algorithm brings a {strangers[0]}, but the run in {folder} had none. Give the "
            "algorithm of that run, or leave it out."
        )
    own = {name: part for name, part in own.items() if not record.brought.get(name)}
    given = {name: getattr(parts, name) for name in NETWORK_PARTS if name in parts.names()}
    how = "call jppo.load_policy with algorithm="
    return _completed(record, Parts(**own | given), (), f"The run in {folder}", how)


def for_training(record: Record | None, config: Any, parts: Parts) -> Parts:
    """`parts` for a run that resumes or starts from that of `record`, and so needs its network."""
    if record is None or not record.brought or not isinstance(config, Config):
        return parts
    own = _brought(algorithm_of(config, parts.algorithm), record.env())
    who = "The run that this one resumes or starts from"
    return _completed(record, parts, own, who, "give it again as algorithm=")


def _completed(record: Record, parts: Parts, present: Collection[str], who: str, how: str) -> Parts:
    for name, maker in record.brought.items():
        if name in (*parts.names(), *present):
            continue
        if maker is None:
            typed = (record.part_names or {}).get("algorithm", "module:name")
            raise InputError(
                f"{who} had a {name} that its own algorithm brought, and a folder holds no code. "
                f"In Python, {how}. On the command line, add --algorithm {typed}."
            )
        if (part := _made(maker, record.env()).get(name)) is None:
            raise InputError(f"{who} had a {name} from {maker['name']}, which brings none.")
        parts = dataclasses.replace(parts, **{name: part})
    return parts


def _brought(algorithm: Algorithm, env: Env) -> dict[str, Any]:
    parts = parts_of(algorithm, env.observation_space, env.action_space)
    return {name: parts[name] for name in NETWORK_PARTS if parts.get(name) is not None}


def _made(maker: dict[str, Any], env: Env) -> dict[str, Any]:
    (algorithm,) = algorithms.named([maker["name"]], FrozenMapping(maker["kwargs"]))
    return _brought(algorithm, env)


def _maker(name: str, part: Any, algorithm: Algorithm, config: Config, env: Env) -> Maker:
    """A shipped part has its algorithm's arguments as attributes. They count if they remake it."""
    for member in algorithms.SHIPPED.keys() & (algorithm.name or "").split("+"):
        taken = inspect.signature(algorithms.SHIPPED[member]).parameters
        kwargs = {k: getattr(part, k) for k in taken if hasattr(part, k)}
        if member in config.algorithm:
            kwargs |= {k: x for k, x in config.algorithm_kwargs.items() if k in taken}
        maker = from_json(to_json({"name": member, "kwargs": kwargs}))
        with contextlib.suppress(InputError, TypeError):  # it needs what JSON can't hold
            if describe(_made(maker, env).get(name)) == describe(part):
                return maker
    return None
