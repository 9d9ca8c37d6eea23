"""What an object or a function holds, found without running the user's code."""

import argparse
import collections
import dataclasses
import inspect
import re
import types
from collections.abc import Mapping
from typing import Any

from jppo.runs.describing.code import Chain, Key, is_library, uses
from jppo.runs.describing.values import label

NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
WITHOUT_EFFECT = re.compile(r"render|close|__repr__|__str__|__del__|_*np_random.*|_abc_impl")
# jppo reads all of these, whatever an environment's own methods do.
_DECLARED = re.compile(r"default_params|\w*agents|\w+_spaces?")


def settings_of(x: Any) -> tuple[dict[str, Any], dict[str, list[Chain]]]:
    """The attributes of the user's object that are no state of an episode.

    For those that are settings of which it reads only some, also the chains by which it does.
    """
    attributes, chains = attributes_of(x), collections.defaultdict(list)
    theirs: set[str] = set()
    for base in type(x).__mro__:
        if is_library(base.__module__):
            functions = filter(
                inspect.isfunction, (getattr(f, "fget", f) for f in vars(base).values())
            )
            theirs.update(name for function in functions for name in function.__code__.co_names)
            continue
        for name, method in methods(base).items():
            used, first = uses(method.__code__), "".join(method.__code__.co_varnames[:1])
            for written in used.attribute_writes if name in ("reset", "step") else ():
                attributes.pop(written, None)
            for chain in used.reads.get((first, False), ()) if name != "__init__" else ():
                chains[chain[:1]].append(chain[1:])
    if () in chains:  # it hands itself on, to code that may read anything
        return attributes, {}
    return attributes, {
        name: chains[name,]
        for name, value in attributes.items()
        if (name,) in chains and name not in theirs and not _DECLARED.fullmatch(name)
        if is_mapping(value) or isinstance(value, (*NAMESPACES, list)) or _is_plain_record(value)
    }


def _is_plain_record(x: Any) -> bool:
    return dataclasses.is_dataclass(x) and not callable(x)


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
