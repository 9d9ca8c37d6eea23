"""What a function can reach, and so whether a trace of it would freeze its state or its dice."""

import builtins
import collections
import dis
import enum
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

# What these compute follows from their arguments. Any other library may keep a state of its own.
_PURE = (
    *("jax", "jaxlib", "flax", "optax", "chex", "equinox", "distrax", "jppo", "numpy", "ml_dtypes"),
    *("math", "operator", "_operator", "functools", "typing", "dataclasses", "collections", "abc"),
)
_IMPURE_BUILTINS = {
    "print",
    "input",
    "open",
    "eval",
    "exec",
    "globals",
    "vars",
    "getattr",
    "setattr",
}
_VALUES = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice, enum.Enum)
_ABSENT = object()


class Reach:
    """It follows the names in the function's code, and runs none of it.

    Attributes:
        is_opaque: Whether it reaches something that can't be looked into, such as a generator of
            random numbers, a clock or an iterator.
        may_keep_state: Whether it is, or reaches anything that could change.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.is_opaque, self._sets_attributes = False, False
        self._names, self._seen = {"__call__", "__getitem__", "setup"}, dict[int, Any]()
        self._namespaces: list[Any] = []
        # For each thing that could change: how to get its content, and how to put that back.
        self._places: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = []
        self._waiting: list[Any] = [function]
        while self._waiting:
            while self._waiting:
                if id(x := self._waiting.pop()) not in self._seen:
                    self._seen[id(x)] = x
                    self._visit(x)
            named = (
                own[k] for own in map(_attributes, self._namespaces) for k in self._names & {*own}
            )
            self._waiting = [x for x in named if id(x) not in self._seen]
        self.may_keep_state = self.is_opaque or self._sets_attributes or bool(self._places)
        for x in self._namespaces:
            self._places.append((functools.partial(_attributes, x), functools.partial(_reset, x)))
        self._first = [get() for get, _ in self._places]

    def has_changed(self) -> bool:
        return bool(self._changed())

    def restore(self) -> None:
        """Put back what it reached when this was made."""
        for put, content in self._changed():
            put(content)

    def _changed(self) -> list[tuple[Callable[[Any], Any], Any]]:
        pairs = zip(self._places, self._first, strict=True)
        return [(put, first) for (get, put), first in pairs if not _is_same(get(), first)]

    def _visit(self, x: Any) -> None:
        if isinstance(x, _VALUES):
            return
        if isinstance(x, types.FunctionType) and not _is_library(x.__globals__.get("__name__")):
            self._namespaces.append(x)
            self._waiting += [*(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values()]
            self._read(x, x.__code__)
        elif isinstance(
            x, types.MethodType | functools.partial | property | staticmethod | classmethod
        ):
            parts = (
                getattr(x, name, None) for name in ("__func__", "__self__", "func", "fget", "args")
            )
            self._waiting += [*parts, *getattr(x, "keywords", {}).values()]
        elif isinstance(x, dict | list | set | collections.deque | tuple | frozenset):
            self._waiting += (
                [*x.values(), getattr(x, "default_factory", None)] if isinstance(x, dict) else x
            )
            if not isinstance(x, tuple | frozenset):
                self._places.append((x.copy, functools.partial(_refill, x)))
        elif isinstance(x, np.ndarray):
            self.is_opaque |= x.dtype == object
            self._places += [(x.copy, functools.partial(np.copyto, x))] * x.flags.writeable
        elif isinstance(x, types.BuiltinMethodType) and not inspect.ismodule(x.__self__):
            self._waiting.append(x.__self__)
        else:
            self._visit_object(x)

    def _visit_object(self, x: Any) -> None:
        is_code = inspect.isclass(x) or inspect.isroutine(x)
        module = x.__name__ if inspect.ismodule(x) else (x if is_code else type(x)).__module__
        if isinstance(x, types.FunctionType):
            module = x.__globals__.get("__name__")
        if not _is_library(module) or isinstance(x, types.SimpleNamespace):
            self.is_opaque |= not hasattr(x, "__dict__")
            self._namespaces += [x] * hasattr(x, "__dict__")
            self._names |= {"__init__"} if inspect.isclass(x) else set()
            kinds = x.__mro__[1:] if inspect.isclass(x) else type(x).__mro__
            self._namespaces += [kind for kind in kinds if not _is_library(kind.__module__)]
        elif module == "builtins":
            is_slot = inspect.isdatadescriptor(x)
            self.is_opaque |= not is_slot and (not is_code or x.__name__ in _IMPURE_BUILTINS)
        else:
            self.is_opaque |= not _is_pure(module) or (x is np and "random" in self._names)
            self._waiting.append(getattr(x, "__wrapped__", None) if callable(x) else None)

    def _read(self, function: types.FunctionType, code: types.CodeType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        known, steps = function.__globals__, list(dis.get_instructions(code))
        self._names |= set(code.co_names)
        for i, (op, name) in enumerate((x.opname, str(x.argval)) for x in steps):
            self._sets_attributes |= op in ("STORE_ATTR", "DELETE_ATTR") or name == "__dict__"
            if op == "IMPORT_NAME":
                draws = name.startswith("numpy") and "random" in code.co_names
                self.is_opaque |= draws or not _is_pure(name)
            elif op == "STORE_GLOBAL":
                self._note(functools.partial(known.get, name, _ABSENT), known.__setitem__, name)
            elif op == "STORE_DEREF" and name in cells:
                self._note(
                    functools.partial(_content, cells[name]), setattr, cells[name], "cell_contents"
                )
            elif op == "LOAD_GLOBAL":
                found = known.get(name, vars(builtins).get(name))
                self._waiting.append(_within_modules(found, steps[i + 1 :]))
            elif op == "LOAD_DEREF" and name in cells and _content(cells[name]) is not _ABSENT:
                self._waiting.append(_within_modules(_content(cells[name]), steps[i + 1 :]))
        for inner in filter(inspect.iscode, code.co_consts):
            self._read(function, inner)

    def _note(self, get: Callable[[], Any], put: Callable[..., Any], *where: Any) -> None:
        self._places.append((lambda: [get()], lambda content: put(*where, *content)))


def _within_modules(x: Any, following: list[dis.Instruction]) -> Any:
    """What `np.random.rand` stands for, from `np` and the instructions after it."""
    for step in itertools.takewhile(lambda s: s.opname in ("LOAD_ATTR", "LOAD_METHOD"), following):
        if not (inspect.ismodule(x) and _is_pure(x.__name__)):
            break
        x = getattr(x, step.argval, None)
    return x


def _is_pure(module: str) -> bool:
    return module.partition(".")[0] in _PURE and not module.startswith("numpy.random")


def _is_library(name: str | None) -> bool:
    root = (name or "builtins").partition(".")[0]
    file = getattr(sys.modules.get(root), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return root != "__main__" and (root in (*_PURE, *sys.stdlib_module_names) or is_installed)


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _attributes(x: Any) -> dict[str, Any]:
    return dict(vars(x))


def _reset(x: Any, attributes: dict[str, Any]) -> None:
    for name in vars(x).keys() - attributes.keys():
        delattr(x, name)
    for name, value in attributes.items():
        if vars(x).get(name, _ABSENT) is not value:
            setattr(x, name, value)


def _refill(x: Any, content: Any) -> None:
    x.clear()
    (x.update if isinstance(x, dict | set) else x.extend)(content)


def _is_same(now: Any, first: Any) -> bool:
    def members(x: Any) -> Iterator[int]:
        return map(id, itertools.chain(x, x.values()) if isinstance(x, dict) else x)

    if isinstance(now, np.ndarray):
        return now.tobytes() == first.tobytes()
    return [*members(now)] == [*members(first)]
