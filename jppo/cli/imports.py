"""The parts that options name: a shipped one, or `module:name` for the user's code.

Only what is typed on the command line is imported here, and never what a run's folder names.
"""

import functools
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn

from jppo import algorithms
from jppo.base.errors import InputError
from jppo.base.names import SUITES_RANDOMIZER, unknown
from jppo.cli.commands import NETWORKS
from jppo.config.plain import PathLike
from jppo.envs import catalog
from jppo.envs.arguments import as_meant
from jppo.envs.make import adapt_env
from jppo.extending.algorithm import Algorithm
from jppo.extending.combining import combine
from jppo.hosted.make import VECTORIZATION
from jppo.offline.agent import OfflineAlgorithm


def names_code(text: str | None) -> bool:
    """Whether `text` has the form `module:name`."""
    return text is not None and re.fullmatch(r"[\w.]+:[\w.]+", text) is not None


def names_function(path: PathLike | None) -> bool:
    """Whether what stands for a run's folder is `module:name`, and no such folder."""
    return path is not None and names_code(os.fspath(path)) and not os.path.exists(path)


def load_player(flag: str, path: PathLike | None) -> Any:
    """The function that `path` names, or else `path`. A class is called first."""
    if path is None or not names_function(path):
        return path
    found = load(flag, text := os.fspath(path))
    return _call(flag, text, found) if inspect.isclass(found) else found


def lists_code(text: str | None) -> bool:
    """Whether any of the names that `text` lists with commas has that form."""
    return text is not None and any(map(names_code, text.split(",")))


def shipped(name: str) -> Callable[..., Algorithm]:
    if name not in algorithms.SHIPPED:
        raise unknown("algorithm", name, [*algorithms.SHIPPED, "module:name"])
    if name == "distill":
        raise InputError("Distillation needs a teacher. Use `jppo distill TEACHER`.")
    return algorithms.SHIPPED[name]


def load_algorithm(text: str) -> Algorithm:
    """The algorithms that `text` lists, combined."""
    members = []
    for name in text.split(","):
        found = load("--algorithm", name) if names_code(name) else shipped(name)
        members.append(_instance("--algorithm", name, found, Algorithm))
    return combine(*members)


def load_offline_algorithm(text: str) -> OfflineAlgorithm:
    return _instance("--algorithm", text, load("--algorithm", text), OfflineAlgorithm)


def load_network(text: str) -> Any:
    """What `network=` takes. A linen class, or a function without arguments, is called first."""
    if not names_code(text):
        raise unknown("network", text, [*NETWORKS, "module:name"])
    found = load("--network", text)
    if inspect.isclass(found) and issubclass(found, nn.Module):
        return _call("--network", text, found)
    return found() if inspect.isfunction(found) and _takes_nothing(found) else found


def load_randomizer(text: str) -> Any:
    """What `randomize=` takes."""
    if text == SUITES_RANDOMIZER:
        return True
    if not names_code(text):
        raise InputError(
            f"--randomize takes module:name, or none, or no value for the task's own; got {text!r}."
        )
    return load("--randomize", text)


def load_env(text: str, kwargs: Mapping[str, Any]) -> Any:
    """What `env=` takes. A class or a function is called with those `kwargs` that it accepts."""
    found = load("--env", text)
    if not (inspect.isclass(found) or (callable(found) and not hasattr(found, "reset"))):
        return found
    accepted = inspect.signature(found).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    own = {k: v for k, v in kwargs.items() if k in accepted or (takes_any and k != VECTORIZATION)}
    own = as_meant(own, found)
    env = _call("--env", text, found, **own)
    if not catalog.is_host(None, env):
        return adapt_env(None, {k: v for k, v in kwargs.items() if k not in own}, env)
    if hasattr(env, "num_envs"):
        return env
    env.close()  # jppo makes one for each of `num_envs`
    return functools.update_wrapper(functools.partial(found, **own), found, updated=())


def import_module(flag: str, text: str) -> Any:
    """That of `module:name`, or of `module`."""
    if os.getcwd() not in sys.path:  # as `python -m` has it, and an installed command does not
        sys.path.append(os.getcwd())
    module = text.partition(":")[0]
    try:
        return pkgutil.resolve_name(f"{module}:")
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # one that the user's module imports
            raise
        advice = f"Write {module[:-3]} without .py" if module.endswith(".py") else "Check its name"
        raise InputError(
            f"{flag} {text}: there is no module {module} in this folder or among the installed "
            f"packages. {advice}."
        ) from None


def load(flag: str, text: str) -> Any:
    imported, module = import_module(flag, text), text.partition(":")[0]
    try:
        return pkgutil.resolve_name(text)
    except AttributeError:
        public = [name for name in vars(imported) if not name.startswith("_")]
        raise unknown(f"name in {module}:", text.partition(":")[2], public) from None


def _instance(flag: str, text: str, found: Any, kind: type[Any]) -> Any:
    found = _call(flag, text, found) if callable(found) else found
    if not isinstance(found, kind):
        raise InputError(
            f"{flag} {text} must be a jppo.{kind.__name__}, or a function that returns one; got "
            f"{type(found).__name__}."
        )
    return found


def _takes_nothing(function: Any) -> bool:
    return all(p.default is not p.empty for p in inspect.signature(function).parameters.values())


def _call(flag: str, text: str, function: Any, **kwargs: Any) -> Any:
    try:
        inspect.signature(function).bind(**kwargs)
    except TypeError as error:
        raise InputError(
            f"{flag} {text} can't be called as it is ({error}). Name an instance, or a function "
            "that needs no arguments."
        ) from None
    return function(**kwargs)
