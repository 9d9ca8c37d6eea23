"""Any object as the code and the values that it is made of, in terms that outlast the process.

The user's code is followed to all that it reads. A library's code is only named, since a newer
version must not look like another part, but the arguments that it holds are described.
"""

import collections
import dataclasses
import enum
import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jppo.describing import members, values
from jppo.describing.code import Chain, digest, digests, is_library, package_of, uses
from jppo.envs.catalog import SUITES
from jppo.math.trees import checksum

# The objects of other libraries, such as loggers and files, are known only by their class.
_OPENED = {"flax", "equinox", "ml_collections", *(suite.package for suite in SUITES.values())}
# Of these, the record has the values that are in force.
_RECORDED = ("hyperparams", "ranges", "needs", "total_timesteps", "num_devices")
# The items of a longer container share one entry. The walk ends after that many objects.
_MOST_ITEMS, _MOST_KEYS, _MOST_OBJECTS = 8, 64, 100_000


@dataclasses.dataclass
class Entries:
    """By a path such as `.policy_loss.weight`.

    Attributes:
        code: The `digests` of each function of the user's.
        values: Numbers, and digests of text and arrays. No text is kept, since it may be secret.
        names: What another version of a library may call otherwise.
        passing: The paths of what belongs to this one process, such as its starting time.
        packages: The libraries that were met.
        modules: The user's modules that were met.
        imports: Those of them that a function imports when it runs.
    """

    code: dict[str, Any] = dataclasses.field(default_factory=dict)
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    names: dict[str, Any] = dataclasses.field(default_factory=dict)
    passing: set[str] = dataclasses.field(default_factory=set)
    packages: set[str] = dataclasses.field(default_factory=set)
    modules: set[str] = dataclasses.field(default_factory=set)
    imports: set[str] = dataclasses.field(default_factory=set)


def describe(part: Any, weights: Collection[Any] = ()) -> Entries:
    """`weights` are arrays in `part` that a checkpoint replaces, so only their shapes count."""
    return _Walk(weights).through(part)


class _Walk:
    def __init__(self, weights: Collection[Any]) -> None:
        self._weights, self._found = set(map(id, weights)), Entries()
        # A path, what is there, and whether the user's code has put it there.
        self._waiting: collections.deque[tuple[str, Any, bool]] = collections.deque()
        self._seen: dict[Any, tuple[str, Any]] = {}
        self._settings: dict[str, tuple[str, Any]] = {}
        self._words: set[str] = set()

    def through(self, part: Any) -> Entries:
        self._waiting.append(("", part, True))
        for _ in range(_MOST_OBJECTS):
            if not self._waiting:
                self._take_up_settings()
            if not self._waiting:
                break
            path, x, is_chosen = self._waiting.popleft()
            try:
                self._visit(path, x, is_chosen)
            except Exception:  # any object may be met here, and none may keep a run from starting
                _add(self._found.names, path, type(x).__name__)
        return self._found

    def _take_up_settings(self) -> None:
        """Of a script's settings only those count that the part's code has a word for."""
        for path, (name, value) in list(self._settings.items()):
            if name in self._words:
                del self._settings[path]
                self._put(path, value)

    def _visit(self, path: str, x: Any, is_chosen: bool) -> None:
        found, kind = self._found, type(x)
        if isinstance(x, enum.Enum):
            _add(found.values, path, x.name)
        elif isinstance(x, (*values.SCALARS, os.PathLike)):
            _add(found.values, path, values.of_scalar(x))
            found.passing.update([path] * values.is_passing(path, x))
        elif isinstance(x, np.ndarray | np.generic | jax.Array):
            _add(found.values, path, str(x.shape) if id(x) in self._weights else values.of_array(x))
        elif _is_jppos(x, "Policy"):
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
        elif is_chosen and (settings := members.script_settings(x)) is not None:
            settings = settings | ({} if is_library(kind.__module__) else members.methods(kind))
            self._settings |= {f"{path}.{k}": (k, settings[k]) for k in sorted(settings)}
        elif isinstance(x, list | set | collections.deque) or members.is_mapping(x):
            self._items(path, x, is_chosen)
            if not is_library(kind.__module__):
                self._class(path, kind)
        elif inspect.ismethod(x) and members.is_users(
            function := inspect.unwrap(x.__func__, stop=members.is_users)
        ):
            self._function(path, function, x.__self__)
        elif members.is_users(x):
            self._function(path, x, None)
        elif inspect.ismodule(x):
            _add(found.names, path, x.__name__ if is_library(x.__name__) else "a module")
            if not is_library(x.__name__):
                found.modules.add(x.__name__)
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
        is_named = (
            inspect.isroutine(x) and not members.is_users(x) and not getattr(x, "__closure__", ())
        )
        if key in self._seen and not (is_named or inspect.isclass(x)):
            _add(self._found.names, path, f"the same as {self._seen[key][0]}")
            return False
        self._seen[key] = path, x  # which keeps its id from being used again
        return True

    def _items(self, path: str, x: Any, is_chosen: bool) -> None:
        items: list[tuple[str, Any]]
        if has_keys := members.is_mapping(x):
            items = sorted(((values.label(k), v) for k, v in x.items()), key=lambda item: item[0])
            _add(self._found.names, path, digest([key for key, _ in items]))
        else:
            ordered = sorted(x, key=values.label) if isinstance(x, set | frozenset) else x
            items = list(zip(getattr(x, "_fields", map(str, range(len(x)))), ordered, strict=True))
            _add(self._found.values if is_chosen else self._found.names, path, f"{len(x)} items")
        is_long = len(items) > (_MOST_KEYS if has_keys or hasattr(x, "_fields") else _MOST_ITEMS)
        if is_long and all(isinstance(item, int | float) for _, item in items):
            _add(self._found.values, f"{path}[*]", digest([item for _, item in items]))
            return
        for key, item in items:
            self._put(f"{path}[{'*' if is_long else key}]", item, is_chosen)

    def _attributes(self, path: str, attributes: Mapping[str, Any], is_chosen: bool) -> None:
        for name in sorted(attributes):
            if not (members.is_special(name) or members.WITHOUT_EFFECT.fullmatch(name)):
                self._put(f"{path}.{name}", attributes[name], is_chosen)

    def _function(self, path: str, function: Any, owner: Any) -> None:
        code, used = function.__code__, uses(function.__code__)
        _add(self._found.code, path, digests(code))
        self._found.modules.add(function.__globals__.get("__name__"))
        self._words |= used.words
        local = members.captured(function)
        if owner is not None and code.co_argcount:
            local[code.co_varnames[0]] = owner
        if owner is not None and ("__class__" in local or not code.co_argcount):  # as for super()
            self._put(f"{path}.self", owner)
        for (name, is_global), chains in sorted(used.reads.items()):
            scope = function.__globals__ if is_global else local
            if name in scope and name not in used.outer_writes and not members.is_special(name):
                self._read(f"{path}.{name}", scope[name], chains)
        for name, taken in used.imports:
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            if name in sys.modules and not is_library(name):
                self._found.imports.add(name)
                self._read(f"{path}.{name}", sys.modules[name], [(x,) for x in taken] or [()])
        for name, value in members.defaults(function).items():
            self._put(f"{path}({name})", value)

    def _read(self, path: str, x: Any, chains: Iterable[Chain]) -> None:
        """Only what `chains` take from `x`. The rest, as of a script's arguments, may change."""
        if inspect.ismodule(x) and not is_library(x.__name__):
            self._found.modules.add(x.__name__)
        ends = dict(filter(None, (members.follow(path, x, chain) for chain in chains)))
        for end in sorted(ends):
            self._put(end, ends[end])

    def _class(self, path: str, kind: type) -> None:
        for depth, base in enumerate(x for x in kind.__mro__ if not is_library(x.__module__)):
            if ("class", id(base)) not in self._seen:
                self._seen["class", id(base)] = path, base
                self._found.modules.add(base.__module__)
                where = f"{path}.{'super.' * depth}class"
                self._attributes(where, vars(base), True)
                for name, method in members.methods(base).items():
                    if members.is_special(name):
                        self._put(f"{where}.{name}", method)
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            if members.is_users(field.default_factory):
                self._put(f"{path}.class.{field.name}", field.default_factory)

    def _instance(self, path: str, x: Any) -> None:
        self._class(path, type(x))
        state = members.episode_state(type(x))
        attributes = {k: value for k, value in members.attributes_of(x).items() if k not in state}
        self._attributes(path, attributes, True)

    def _of_library(self, path: str, x: Any, is_chosen: bool) -> None:
        inner = inspect.getattr_static(x, "__wrapped__", None)
        if callable(x) and inner is not None and not inspect.ismethod(x):  # as under jit
            self._put(path, inner, is_chosen)
            return
        self._name(path, x, is_chosen)
        kind = type(x)
        is_env = all(callable(getattr(kind, name, None)) for name in ("reset", "step"))
        is_plain = dataclasses.is_dataclass(x) or isinstance(x, members.NAMESPACES)
        if inspect.ismethod(x):
            self._put(f"{path}.self", x.__self__, is_chosen)
        elif inspect.isfunction(x):
            self._attributes(path, members.captured(x), False)
        elif is_env or is_plain or package_of(kind.__module__) in _OPENED:
            attributes = members.attributes_of(x)
            if _is_jppos(x, "Algorithm", "BaseConfig", "Stream"):  # a newer one may fill a None
                given = (name for name, value in attributes.items() if value is not None)
                attributes = {name: attributes[name] for name in given if name not in _RECORDED}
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


def _is_jppos(x: Any, *names: str) -> bool:
    """`isinstance`, without the imports that would slow the start of a worker."""
    return any(k.__name__ in names and package_of(k.__module__) == "jppo" for k in type(x).__mro__)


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
