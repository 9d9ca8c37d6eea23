"""Any object as the code and the values that it is made of, in terms that outlast the process.

The user's code is followed to all that it reads. A library's code is only named, since a newer
version must not look like another part, but the arguments that it holds are described.
"""

import argparse
import collections
import dataclasses
import enum
import functools
import importlib.util
import inspect
import os
import re
import sys
import time
import types
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jppo.agent.policy import Policy
from jppo.core.keys import is_typed_key
from jppo.core.trees import checksum
from jppo.envs.catalog import SUITES
from jppo.runs.describing.code import Chain, Key, digest, digests, is_library, package_of, uses
from jppo.train.algorithm import Algorithm

# The objects of other libraries, such as loggers and files, are known only by their class.
_OPENED = {"flax", "equinox", "ml_collections", *(suite.package for suite in SUITES.values())}
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice)
_WITHOUT_EFFECT = re.compile(r"render|close|__repr__|__str__|__del__|_*np_random.*|_abc_impl")
# The items of a longer container share one entry. The walk ends after that many objects.
_MOST_ITEMS, _MOST_KEYS, _MOST_OBJECTS, _MOST_NUMBERS = 8, 64, 100_000, 2**21


@dataclasses.dataclass
class Entries:
    """By a path such as `.policy_loss.weight`.

    Attributes:
        code: The `digests` of each function of the user's.
        values: Numbers, and digests of text and arrays. No text is kept, since it may be secret.
        names: What another version of a library may call otherwise.
        passing: The paths of what belongs to this one process, such as its starting time.
        packages: The libraries that were met.
    """

    code: dict[str, Any] = dataclasses.field(default_factory=dict)
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    names: dict[str, Any] = dataclasses.field(default_factory=dict)
    passing: set[str] = dataclasses.field(default_factory=set)
    packages: set[str] = dataclasses.field(default_factory=set)


def describe(part: Any, weights: Collection[Any] = ()) -> Entries:
    """`weights` are arrays in `part` that a checkpoint replaces, so only their shapes count."""
    return _Walk(weights).through(part)


class _Walk:
    def __init__(self, weights: Collection[Any]) -> None:
        self._weights, self._found = set(map(id, weights)), Entries()
        # A path, what is there, and whether the user's code has put it there.
        self._waiting: collections.deque[tuple[str, Any, bool]] = collections.deque()
        self._seen: dict[Any, tuple[str, Any]] = {}

    def through(self, part: Any) -> Entries:
        self._waiting.append(("", part, True))
        for _ in range(_MOST_OBJECTS):
            if not self._waiting:
                break
            path, x, is_chosen = self._waiting.popleft()
            try:
                self._visit(path, x, is_chosen)
            except Exception:  # any object may be met here, and none may keep a run from starting
                _add(self._found.names, path, type(x).__name__)
        return self._found

    def _visit(self, path: str, x: Any, is_chosen: bool) -> None:
        found, kind = self._found, type(x)
        if isinstance(x, enum.Enum):
            _add(found.values, path, x.name)
        elif isinstance(x, (*_SCALARS, os.PathLike)):
            _add(found.values, path, _scalar(x))
            found.passing.update([path] * _is_passing(path, x))
        elif isinstance(x, np.ndarray | np.generic | jax.Array):
            _add(found.values, path, str(x.shape) if id(x) in self._weights else _array(x))
        elif isinstance(x, Policy):
            _add(found.values, path, f"the weights {checksum((x.params, x.obs_moments)):08x}")
        elif isinstance(x, tuple | frozenset):
            self._items(path, x, is_chosen)
        elif isinstance(x, functools.partial):
            self._put(path, x.func, is_chosen)
            for name, value in [*enumerate(x.args), *x.keywords.items()]:
                self._put(f"{path}({name})", value, is_chosen)
        elif isinstance(x, staticmethod | classmethod | property | functools.cached_property):
            inner = (getattr(x, name, None) for name in ("__func__", "fget", "func"))
            self._put(path, next(filter(None, inner)), is_chosen)
        elif not self._is_new(path, x):
            return
        elif isinstance(x, list | set | collections.deque) or _is_mapping(x):
            self._items(path, x, is_chosen)
            if not is_library(kind.__module__):
                self._class(path, kind)
        elif inspect.ismethod(x) and _is_users(
            function := inspect.unwrap(x.__func__, stop=_is_users)
        ):
            self._function(path, function, x.__self__)
        elif _is_users(x):
            self._function(path, x, None)
        elif inspect.ismodule(x):
            _add(found.names, path, x.__name__ if is_library(x.__name__) else "a module")
            if not is_library(x.__name__):
                self._attributes(path, vars(x), True)
        elif inspect.isclass(x):
            self._name(path, x, is_chosen)
            self._class(path, x)
        elif not is_library(kind.__module__):
            self._instance(path, x)
        else:
            self._of_library(path, x, is_chosen)

    def _put(self, path: str, x: Any, is_chosen: bool = True) -> None:
        self._waiting.append((path, x, is_chosen))

    def _is_new(self, path: str, x: Any) -> bool:
        key = (id(x.__func__), id(x.__self__)) if inspect.ismethod(x) else id(x)
        is_named = inspect.isroutine(x) and not _is_users(x) and not getattr(x, "__closure__", ())
        if key in self._seen and not (is_named or inspect.isclass(x)):
            _add(self._found.names, path, f"the same as {self._seen[key][0]}")
            return False
        self._seen[key] = path, x  # which keeps its id from being used again
        return True

    def _items(self, path: str, x: Any, is_chosen: bool) -> None:
        items: list[tuple[str, Any]]
        if is_mapping := _is_mapping(x):
            items = sorted(((_label(k), v) for k, v in x.items()), key=lambda item: item[0])
            _add(self._found.names, path, digest([label for label, _ in items]))
        else:
            ordered = sorted(x, key=_label) if isinstance(x, set | frozenset) else x
            items = list(zip(getattr(x, "_fields", map(str, range(len(x)))), ordered, strict=True))
            _add(self._found.values if is_chosen else self._found.names, path, f"{len(x)} items")
        is_long = len(items) > (_MOST_KEYS if is_mapping or hasattr(x, "_fields") else _MOST_ITEMS)
        if is_long and all(isinstance(item, int | float) for _, item in items):
            _add(self._found.values, f"{path}[*]", digest([item for _, item in items]))
            return
        for label, item in items:
            self._put(f"{path}[{'*' if is_long else label}]", item, is_chosen)

    def _attributes(self, path: str, attributes: Mapping[str, Any], is_chosen: bool) -> None:
        for name in sorted(attributes):
            if not (_is_special(name) or _WITHOUT_EFFECT.fullmatch(name)):
                self._put(f"{path}.{name}", attributes[name], is_chosen)

    def _function(self, path: str, function: Any, owner: Any) -> None:
        code, used = function.__code__, uses(function.__code__)
        _add(self._found.code, path, digests(code))
        local = _captured(function)
        if owner is not None and code.co_argcount:
            local[code.co_varnames[0]] = owner
        if owner is not None and ("__class__" in local or not code.co_argcount):  # as for super()
            self._put(f"{path}.self", owner)
        for (name, is_global), chains in sorted(used.reads.items()):
            scope = function.__globals__ if is_global else local
            if name in scope and name not in used.outer_writes and not _is_special(name):
                self._read(f"{path}.{name}", scope[name], chains)
        for name, taken in used.imports:
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            if name in sys.modules and not is_library(name):
                self._read(f"{path}.{name}", sys.modules[name], [(x,) for x in taken] or [()])
        for name, value in _defaults(function).items():
            self._put(f"{path}({name})", value)

    def _read(self, path: str, x: Any, chains: Iterable[Chain]) -> None:
        """Only what `chains` take from `x`. The rest, as of a script's arguments, may change."""
        ends = dict(filter(None, (_follow(path, x, chain) for chain in chains)))
        for end in sorted(ends):
            self._put(end, ends[end])

    def _class(self, path: str, kind: type) -> None:
        for depth, base in enumerate(x for x in kind.__mro__ if not is_library(x.__module__)):
            if ("class", id(base)) not in self._seen:
                self._seen["class", id(base)] = path, base
                where = f"{path}.{'super.' * depth}class"
                self._attributes(where, vars(base), True)
                for name, method in _methods(base).items():
                    if _is_special(name):
                        self._put(f"{where}.{name}", method)
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            if _is_users(field.default_factory):
                self._put(f"{path}.class.{field.name}", field.default_factory)

    def _instance(self, path: str, x: Any) -> None:
        self._class(path, type(x))
        attributes, chains = _state(x), collections.defaultdict(list)
        for base in (base for base in type(x).__mro__ if not is_library(base.__module__)):
            for name, method in _methods(base).items():
                used, first = uses(method.__code__), "".join(method.__code__.co_varnames[:1])
                for written in used.attribute_writes if name in ("reset", "step") else ():
                    attributes.pop(written, None)
                for chain in used.reads.get((first, False), ()) if name != "__init__" else ():
                    chains[chain[:1]].append(chain[1:])
        for name, value in list(attributes.items()):
            if (name,) in chains and (
                _is_mapping(value) or isinstance(value, (*_NAMESPACES, list))
            ):
                self._read(f"{path}.{name}", attributes.pop(name), chains[name,])
        self._attributes(path, attributes, True)

    def _of_library(self, path: str, x: Any, is_chosen: bool) -> None:
        inner = inspect.getattr_static(x, "__wrapped__", None)
        if callable(x) and inner is not None and not inspect.ismethod(x):  # as under jit
            self._put(path, inner, is_chosen)
            return
        self._name(path, x, is_chosen)
        kind = type(x)
        is_env = all(callable(getattr(kind, name, None)) for name in ("reset", "step"))
        is_plain = dataclasses.is_dataclass(x) or isinstance(x, _NAMESPACES)
        if inspect.ismethod(x):
            self._put(f"{path}.self", x.__self__, is_chosen)
        elif inspect.isfunction(x):
            self._attributes(path, _captured(x), False)
        elif is_env or is_plain or package_of(kind.__module__) in _OPENED:
            attributes = _state(x)
            if isinstance(x, Algorithm):  # those in force are in the record
                del attributes["hyperparams"], attributes["ranges"]
            self._attributes(path, attributes, False)

    def _name(self, path: str, x: Any, is_chosen: bool) -> None:
        """A name that the user has chosen from a library is public, and so is there to stay."""
        named = x if isinstance(inspect.getattr_static(x, "__name__", None), str) else type(x)
        named = (
            x if inspect.isroutine(x) or inspect.isclass(x) or isinstance(x, np.ufunc) else named
        )
        if not is_library(module := getattr(named, "__module__", None) or "builtins"):
            return
        self._found.packages.add(package := package_of(module))
        name = getattr(named, "__qualname__", named.__name__).partition(".<locals>")[0]
        is_public = is_chosen and package != "jppo" and named is x
        _add(self._found.values if is_public else self._found.names, path, name.rpartition(".")[2])
        if not is_public:
            _add(self._found.names, path, module)


def _add(entries: dict[str, Any], path: str, value: Any) -> None:
    """The items of a long container share a path, and so become one digest."""
    if path not in entries:
        entries[path] = value
    elif isinstance(value, list) and isinstance(entries[path], list):
        entries[path] = [
            a and b and digest((a, b)) for a, b in zip(entries[path], value, strict=True)
        ]
    else:
        entries[path] = f"#{digest((entries[path], value))}"


def _follow(path: str, x: Any, chain: Chain) -> tuple[str, Any] | None:
    """As far along `chain` as is certain without running code, or None for a mere log."""
    for step in chain:
        name = step.value if isinstance(step, Key) else step
        if isinstance(x, list | set | collections.deque) and step in ("append", "extend", "add"):
            return None
        if _is_mapping(x) and (isinstance(step, Key) or not hasattr(type(x), step)):
            path, x = f"{path}[{_label(name)}]", x[name] if name in x.keys() else None  # noqa: SIM118
            continue
        if isinstance(step, Key) or (inspect.ismodule(x) and is_library(x.__name__)):
            break
        member = getattr(type(x), step, None)
        if (
            inspect.isfunction(member)
            and step not in _state(x)
            and not is_library(member.__module__)
        ):
            return f"{path}.{step}", types.MethodType(member, x) if _is_bound(x, step) else member
        if inspect.isclass(x) or step not in _state(x):
            break
        path, x = f"{path}.{step}", _state(x)[step]
    return path, x


def _is_bound(x: Any, name: str) -> bool:
    return not isinstance(inspect.getattr_static(x, name), staticmethod)


def _is_users(x: Any) -> bool:
    return inspect.isfunction(x) and not is_library(x.__globals__.get("__name__"))


def _is_mapping(x: Any) -> bool:
    return isinstance(x, Mapping) or type(x).__name__.endswith("ConfigDict")


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _methods(kind: type) -> dict[str, Any]:
    """The functions that the user wrote for a class, and not those that were generated."""
    found = {}
    for name, member in vars(kind).items():
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function) and not _WITHOUT_EFFECT.fullmatch(name):
            function = inspect.unwrap(function, stop=_is_users)
            written = function.__code__.co_qualname if _is_users(function) else ""
            is_own = written.endswith(f".{name}") and "__create_fn__" not in written
            if is_own or (written and not _is_special(name) and not written.startswith("__")):
                found[name] = function
    return found


def _state(x: Any) -> dict[str, Any]:
    names = [n for base in type(x).__mro__ for n, member in vars(base).items() if _is_slot(member)]
    attributes = {name: getattr(x, name) for name in names if hasattr(x, name)}
    attributes |= getattr(x, "__dict__", {})
    if dataclasses.is_dataclass(x) and hasattr(x, "apply"):  # linen numbers its modules
        return {f.name: attributes[f.name] for f in dataclasses.fields(x) if f.name in attributes}
    return attributes


def _is_slot(member: Any) -> bool:
    return isinstance(member, types.MemberDescriptorType)


def _captured(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _defaults(function: Any) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)
    return {**dict(positional), **(function.__kwdefaults__ or {})}


def _label(key: Any) -> str:
    """Text for a key that holds no address."""
    if isinstance(key, tuple | frozenset):
        labels = list(map(_label, key))
        return f"({', '.join(labels if isinstance(key, tuple) else sorted(labels))})"
    if isinstance(key, enum.Enum):
        return key.name
    is_plain = isinstance(key, (*_SCALARS, np.generic))
    return repr(key) if is_plain else getattr(key, "__name__", type(key).__name__)


def _scalar(x: Any) -> str:
    if isinstance(x, os.PathLike | str):
        text = os.fspath(x)
        return f"#{digest(os.path.basename(text) if os.path.isabs(text) else text)}"
    if isinstance(x, bytes):
        return f"#{digest(x)}"
    return f"{x:.12g}" if isinstance(x, float) else repr(x)


def _is_passing(path: str, x: Any) -> bool:
    """Whether `x` tells of when or where this process runs."""
    now = time.time()
    if isinstance(x, int | float):
        return now - 86_400 < x <= now or (x == os.getpid() and "pid" in path)
    if not isinstance(x, os.PathLike | str):
        return False
    if os.path.isabs(text := os.fspath(x)) and not os.path.isfile(text):
        return True
    today = time.strftime("%Y[-_.]?%m[-_.]?%d")
    return bool(re.search(rf"(?<!\d)({today}|{now // 1e5:.0f}\d{{5}}|{os.getpid():03}\b)", text))


def _array(x: Any) -> Any:
    """Floats become three sums, which are `alike` in spite of another machine's rounding."""
    x = np.asarray(jax.random.key_data(x) if is_typed_key(x) else x)
    if x.dtype.kind == "O":
        return str(x.shape)
    is_float = jax.numpy.issubdtype(x.dtype, np.floating)
    if not x.shape:
        return f"{float(x):.6g}" if is_float else _scalar(x.item())
    numbers = x.ravel()[:: 2 * (x.size // _MOST_NUMBERS) + 1]
    if not is_float:
        return f"#{digest((x.shape, zlib.crc32(numbers.tobytes())))}"
    numbers = np.arcsinh(np.nan_to_num(numbers.astype(float), nan=1e300))
    total = np.sum(numbers * np.exp(1j * (np.arange(len(numbers)) ** 2 % 1_000_003)))
    sums = np.sqrt(np.sum(numbers**2)), total.real, total.imag
    return {"shape": list(x.shape), "sums": [float(f"{x:.9g}") for x in sums]}


def alike(one: Any, other: Any) -> bool:
    """Whether two of `Entries.values` stand for the same."""
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return bool(one == other)
    close = np.allclose(one["sums"], other["sums"], 0, 1e-6 * one["sums"][0])
    return close and one["shape"] == other["shape"]
