"""What an object or a function holds, found without running the user's code."""

import argparse
import collections
import dataclasses
import inspect
import re
import types
from collections.abc import Mapping
from typing import Any

from jppo.describing.code import Chain, Key, is_library, uses
from jppo.describing.values import label

NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
WITHOUT_EFFECT = re.compile(
    r"render|close|__(repr|str|del)__|_*np_random.*|(low|high)_repr|_abc_impl"
)
# Whatever has such an entry holds the settings of a whole script, and not just those of one part.
_OF_A_LAUNCH = re.compile(
    r"resume.*|total_?timesteps|(run|exp|experiment)_name|job_id|wandb.*"
    r"|(out|output|log|save|checkpoint|ckpt)_?(dir|path)",
    re.IGNORECASE,
)


def script_settings(x: Any) -> dict[str, Any] | None:
    """The entries of `x`, if it is a script's arguments or its config."""
    if isinstance(x, argparse.Namespace):
        return vars(x)
    is_record = dataclasses.is_dataclass(type(x)) and not (callable(x) or hasattr(x, "step"))
    if is_mapping(x) and any(_OF_A_LAUNCH.fullmatch(str(key)) for key in x.keys()):  # noqa: SIM118
        return {str(key): value for key, value in x.items()}
    if is_record or isinstance(x, types.SimpleNamespace):
        return found if any(map(_OF_A_LAUNCH.fullmatch, found := attributes_of(x))) else None
    return None


def episode_state(kind: type) -> set[str]:
    """The attributes that an environment's `reset` and `step` assign to."""
    bases = (base for base in kind.__mro__ if not is_library(base.__module__))
    moves = (x for base in bases for name, x in methods(base).items() if name in ("reset", "step"))
    return {name for method in moves for name in uses(method.__code__).attribute_writes}


def follow(path: str, x: Any, chain: Chain) -> tuple[str, Any] | None:
    """As far along `chain` as is certain without running code, or None for a mere log."""
    for step in chain:
        name = step.value if isinstance(step, Key) else step
        if isinstance(x, list | set | collections.deque) and step in ("append", "extend", "add"):
            return None
        if is_mapping(x) and (isinstance(step, Key) or not hasattr(type(x), step)):
            path, x = f"{path}[{label(name)}]", x[name] if name in x.keys() else None  # noqa: SIM118
            continue
        if isinstance(step, Key) or (inspect.ismodule(x) and is_library(x.__name__)):
            break
        member = getattr(type(x), step, None)
        if (
            inspect.isfunction(member)
            and step not in attributes_of(x)
            and not is_library(member.__module__)
        ):
            return f"{path}.{step}", types.MethodType(member, x) if _is_bound(x, step) else member
        if inspect.isclass(x) or step not in attributes_of(x):
            break
        path, x = f"{path}.{step}", attributes_of(x)[step]
    return path, x


def _is_bound(x: Any, name: str) -> bool:
    return not isinstance(inspect.getattr_static(x, name), staticmethod)


def is_users(x: Any) -> bool:
    return inspect.isfunction(x) and not is_library(x.__globals__.get("__name__"))


def is_mapping(x: Any) -> bool:
    return isinstance(x, Mapping) or type(x).__name__.endswith("ConfigDict")


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def methods(kind: type) -> dict[str, Any]:
    """The functions that the user wrote for a class, and not those that were generated."""
    found = {}
    for name, member in vars(kind).items():
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function) and not WITHOUT_EFFECT.fullmatch(name):
            function = inspect.unwrap(function, stop=is_users)
            written = function.__code__.co_qualname if is_users(function) else ""
            is_own = written.endswith(f".{name}") and "__create_fn__" not in written
            if is_own or (written and not is_special(name) and not written.startswith("__")):
                found[name] = function
    return found


def attributes_of(x: Any) -> dict[str, Any]:
    names = [n for base in type(x).__mro__ for n, member in vars(base).items() if _is_slot(member)]
    attributes = {name: getattr(x, name) for name in names if hasattr(x, name)}
    attributes |= getattr(x, "__dict__", {})
    if dataclasses.is_dataclass(x) and hasattr(x, "apply"):  # linen numbers its modules
        return {f.name: attributes[f.name] for f in dataclasses.fields(x) if f.name in attributes}
    return attributes


def _is_slot(member: Any) -> bool:
    return isinstance(member, types.MemberDescriptorType)


def captured(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def defaults(function: Any) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)
    return {**dict(positional), **(function.__kwdefaults__ or {})}
