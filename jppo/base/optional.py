"""Importing packages that may be absent, or that may never be needed."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from jppo.base.errors import InputError


class MissingExtra(ImportError, InputError):
    """Also an InputError, since it is often a config that asks for the package."""


def missing(what: str, extra: str) -> MissingExtra:
    return MissingExtra(
        f"{what} needs a package that is not installed. In jppo's folder, run: "
        f'pip install ".[{extra}]"'
    )


def require(module: str, what: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing(what, extra) from error


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextlib.contextmanager
def postponed(*modules: str) -> Iterator[None]:
    """Code that imports `modules` within this block gets stand-ins, which import them on use."""
    stand_ins = {name: _StandIn(name) for name in modules if name not in sys.modules}
    sys.modules.update(stand_ins)
    for name, stand_in in stand_ins.items():
        package, _, own = name.rpartition(".")
        if package in stand_ins:
            setattr(stand_ins[package], own, stand_in)
    try:
        yield
    finally:
        for stand_in in stand_ins.values():
            stand_in.withdraw()
