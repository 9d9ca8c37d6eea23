"""The error for an optional package that is not installed."""

import importlib
from types import ModuleType

from jppo.core.errors import InputError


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
