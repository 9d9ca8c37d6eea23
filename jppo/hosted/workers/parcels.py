"""Sending a `Recipe` to a worker, so that it makes the very environments that this process would.

A module is first sent by its name. But what a script has changed in it since its import is then
lost, so the worker compares what it got with a description. If they differ, the user's modules are
sent whole, as what a notebook or a script defines always is.
"""

import contextlib
import dataclasses
import importlib
import io
import os
import pickle
import random
import sys
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from jppo.base.errors import InputError
from jppo.describing import members, values
from jppo.describing.code import is_library
from jppo.describing.objects import Entries, describe
from jppo.hosted.make import Recipe


class CannotSend(InputError):
    """A worker can't have the same environment. The message goes on from "since"."""


@dataclass(frozen=True)
class Parcel:
    """A recipe and Gymnasium's registry, in which it may look a name up."""

    data: bytes
    description: Entries
    is_whole: bool

    @classmethod
    def of(cls, recipe: Recipe, *, is_whole: bool = False) -> "Parcel":
        specs = _registered()
        with _sent_whole(_describe(recipe, specs).modules if is_whole else ()):
            specs = {name: x for name, x in specs.items() if _can_pickle(x)}
            try:
                _Pickler(data := io.BytesIO()).dump((recipe, specs))
            except Exception as error:
                raise CannotSend(f"it can't be pickled ({error})") from error
        return cls(data.getvalue(), _describe(recipe, specs), is_whole)

    def unpack(self) -> Recipe:
        try:
            recipe, specs = pickle.loads(self.data)
            for name in self.description.imports:
                importlib.import_module(name)
        except Exception as error:
            raise CannotSend(f"it can't be loaded there ({error!r})") from error
        gymnasium.registry.update(specs)
        sent, found = self.description, _describe(recipe, specs)
        differing = [x for x, code in sent.code.items() if found.code.get(x, [0])[0] != code[0]]
        differing += [
            path
            for path, x in sent.values.items()
            if path not in sent.passing and not values.alike(x, found.values.get(path))
        ]
        if differing:
            raise CannotSend(f"its {differing[0].rpartition('.')[2]} would differ there")
        return recipe


def shared_state(recipe: Recipe) -> int:
    """A checksum of what the environments of one process have in common, such as a counter."""
    specs = _registered()
    found, own = _describe(recipe, specs), _of_users(specs)
    with _sent_whole(found.modules):
        for _ in range(2):  # pickling an object leaves a note in its class
            checksum = _Checksum(zlib.crc32(repr((found.code, found.values)).encode()))
            with contextlib.suppress(Exception):  # the description alone is then what is known
                _Viewer(checksum, protocol=5).dump((recipe.make, own))
    return checksum.value


def modules_of(env: Any) -> set[str]:
    """The libraries' modules that define an environment and its wrappers."""
    layers = [env]
    while (inner := vars(layers[-1]).get("env")) is not None and hasattr(inner, "__dict__"):
        if any(inner is layer for layer in layers):
            break
        layers.append(inner)
    bases = (base for layer in layers for base in type(layer).__mro__ if hasattr(base, "step"))
    return {base.__module__ for base in bases if is_library(base.__module__)}


def settings_of(modules: Collection[str]) -> dict[str, str]:
    """Their public constants and those of their classes, and the user's functions among them."""
    found = {}
    for module in filter(None, map(sys.modules.get, modules)):
        classes = [x for x in vars(module).values() if isinstance(x, type)]
        owners: list[Any] = [module, *(x for x in classes if x.__module__ == module.__name__)]
        for owner in owners:
            for name, x in vars(owner).items():
                if members.is_users(x) and x.__globals__.get("__name__"):
                    found[f"{owner.__name__}.{name}"] = x.__code__.co_qualname
                elif isinstance(x, int | float | str) and not name.startswith("_"):
                    found[f"{owner.__name__}.{name}"] = repr(x)
    return found


def check_settings(theirs: dict[str, dict[str, str]]) -> None:
    """Raise if a library's module has been changed here. `theirs` has a worker's by module."""
    for module, found in theirs.items():
        if changed := settings_of([module]).items() - found.items():
            raise CannotSend(f"{min(changed)[0]} has been changed in this process")


def _registered() -> dict[str, Any]:
    """The registry, with the objects in place of the names of the user's entry points."""
    specs = dict(gymnasium.registry)
    for name, spec in specs.items():
        module, _, attribute = str(spec.entry_point).partition(":")
        if hasattr(sys.modules.get(module), attribute) and not is_library(module):
            specs[name] = dataclasses.replace(
                spec, entry_point=getattr(sys.modules[module], attribute)
            )
    return specs


def _of_users(specs: dict[str, Any]) -> dict[str, Any]:
    entries = {name: (spec.entry_point, spec.kwargs) for name, spec in specs.items()}
    return {
        name: x
        for name, x in entries.items()
        if callable(x[0]) and not is_library(getattr(x[0], "__module__", None))
    }


def _describe(recipe: Recipe, specs: dict[str, Any]) -> Entries:
    return describe((recipe.make, *_of_users(specs).values()))


def _can_pickle(spec: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(cloudpickle.dumps(spec))
    return False


@contextlib.contextmanager
def _sent_whole(names: Collection[str]) -> Iterator[None]:
    fresh = set(names) - cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, fresh)):
            if str(getattr(module, "__file__", "")).endswith(".py"):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _global_generator(index: int) -> Any:
    return (random.random.__self__, np.random.rand.__self__)[index]  # type: ignore[attr-defined]


class _Pickler(cloudpickle.Pickler):
    """After `from random import choice`, each worker would get a copy of one generator."""

    def reducer_override(self, x: Any) -> Any:
        for index in range(2):
            if x is _global_generator(index):
                return _global_generator, (index,)
        return super().reducer_override(x)


class _Viewer(_Pickler):
    """Its pickles are never loaded. An iterator that hides its state may have changed."""

    def reducer_override(self, x: Any) -> Any:
        if (found := super().reducer_override(x)) is not NotImplemented:
            return found
        if not (isinstance(x, type) or callable(x) or type(x) in self.dispatch_table):
            try:
                x.__reduce_ex__(5)
            except Exception:
                return str, (os.urandom(8) if isinstance(x, Iterator) else type(x).__name__,)
        return NotImplemented


@dataclass
class _Checksum:
    value: int

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(pickle.PickleBuffer(data).raw(), self.value)
