"""Sending the user's objects to another process, so that they act there as they would here.

A module is first sent by its name. But what a script has changed in it since its import is then
lost, so the receiver compares what it got with a description. If they differ, the user's modules
are sent whole, as what a notebook or a script defines always is.
"""

import contextlib
import dataclasses
import importlib
import io
import pickle
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import cloudpickle
import gymnasium

from jppo.base.errors import InputError
from jppo.describing import members, values
from jppo.describing.code import is_library
from jppo.describing.objects import Entries, describe
from jppo.hosted.workers.pickling import Pickler, sent_whole

_IN_A_MODULE = "Defining it in a module of its own, or opening files in its constructor, may help"


class CannotSend(InputError):
    """Another process can't have the same objects. The message goes on from "since"."""


@dataclass(frozen=True)
class Parcel:
    """Any content, and Gymnasium's registry, in which that may look a name up."""

    data: bytes
    description: Entries = dataclasses.field(compare=False)
    is_whole: bool

    @classmethod
    def of(cls, content: Any, code: Any, *, is_whole: bool = False) -> "Parcel":
        """`code` is the part of the `content` that the user has written."""
        specs = _registered()
        with sent_whole(describe(users_code(code, specs)).modules if is_whole else ()):
            specs = {name: x for name, x in specs.items() if _can_pickle(x)}
            try:
                Pickler(data := io.BytesIO()).dump((content, code, specs))
            except Exception as error:
                raise CannotSend(f"it can't be pickled ({error}). {_IN_A_MODULE}") from error
        return cls(data.getvalue(), describe(users_code(code, specs)), is_whole)

    def unpack(self) -> Any:
        try:
            content, code, specs = pickle.loads(self.data)
            for name in self.description.imports:
                importlib.import_module(name)
        except Exception as error:
            raise CannotSend(f"it can't be loaded there ({error!r}). {_IN_A_MODULE}") from error
        gymnasium.registry.update(specs)
        sent, found = self.description, describe(users_code(code, specs))
        differing = [path for path, x in sent.code.items() if found.code.get(path, [0])[0] != x[0]]
        differing += [
            path
            for path, x in sent.values.items()
            if path not in sent.passing and not values.alike(x, found.values.get(path))
        ]
        if differing:
            raise CannotSend(
                f"its {differing[0].rpartition('.')[2]} would differ there. {_IN_A_MODULE}"
            )
        return content


def users_code(code: Any, specs: dict[str, Any] | None = None) -> tuple[Any, ...]:
    """`code`, and each entry point of the user's that it may look up."""
    entries = ((x.entry_point, x.kwargs) for x in (specs or _registered()).values())
    own = (x for x in entries if callable(x[0]) and not is_library(getattr(x[0], "__module__", "")))
    return code, *own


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


def _can_pickle(spec: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(cloudpickle.dumps(spec))
    return False
