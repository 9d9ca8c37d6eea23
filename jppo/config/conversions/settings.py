"""`Settings`: another library's config while it is converted, with what has been lost."""

import functools
import os
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from jppo.config import parsers
from jppo.config.documents import read_entries
from jppo.config.fields import FIELDS, Fields
from jppo.config.model import ACTIVATIONS
from jppo.core.errors import InputError
from jppo.core.names import nearest


class Settings:
    """Each entry is either taken, or named by `report`. A nested group shares the report."""

    def __init__(self, entries: Any, name: str, outer: "Settings | None" = None) -> None:
        self._left, self._prefix = as_entries(entries, name), f"{name}." if outer else ""
        self._asked: list[str] = []
        self._lost: list[str] = outer._lost if outer else []
        self._groups: list[Settings] = outer._groups if outer else []
        self._groups.append(self)

    def take(self, name: str, default: Any = None, parser: parsers.Parser | None = None) -> Any:
        self._asked.append(name)
        value = self._left.pop(name, default)
        if parser is None or (value is None and default is None):
            return value
        return parsers.parse_argument(self._prefix + name, parser, value)

    def group(self, name: str, entries: Any) -> "Settings":
        return Settings({} if entries is None else entries, name, self)

    def lose(self, name: str, value: Any, instead: str = "") -> None:
        shown = getattr(value, "__name__", None) or f"{value!r:.80}"
        self._lost.append(f"{self._prefix}{name}={shown}" + f" ({instead})" * bool(instead))

    def lose_unless(self, name: str, harmless: Any, instead: str = "") -> None:
        """Take an entry that jppo has no counterpart of. It is lost if it has any other value."""
        if (value := self.take(name, harmless)) != harmless:
            self.lose(name, value, instead)

    def activation(self, name: str, default: str) -> str:
        """From a function, a class such as torch's, or the name of either."""
        value = self.take(name, default)
        spelled = str(getattr(value, "__name__", value)).rpartition(".")[2].lower()
        if (known := spelled.replace("silu", "swish")) in ACTIVATIONS:
            return known
        self.lose(name, value, f"jppo uses {default}")
        return default

    def report(self, library: str) -> None:
        for group in self._groups:
            for name, value in group._left.items():
                near = nearest(name, group._asked)
                group.lose(name, value, f"unknown, but close to {near}" if near else "")
        if self._lost:
            warnings.warn(
                f"Of the {library} config, this does not carry over: {'; '.join(self._lost)}.",
                stacklevel=4,
            )


def as_entries(source: Any, what: str) -> dict[str, Any]:
    """The entries of a file, of any kind of mapping, or of a `functools.partial`."""
    if isinstance(source, functools.partial):
        return dict(source.keywords)
    if not hasattr(source, "items"):
        raise InputError(f"{what} must be a mapping from names to values; got {source!r:.100}.")
    return {str(name): value for name, value in source.items()}


def opened(source: Any) -> Any:
    return read_entries(source) if isinstance(source, str | os.PathLike) else source


def overridden(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Converted `fields` under the user's `changes`, whose `env_kwargs` add to the converted.

    A converted field is left out if the changes take away its effect.
    """
    given = parsers.parse_argument("env_kwargs", parsers.mapping, changes.get("env_kwargs"))
    merged = {**fields, **changes, "env_kwargs": {**fields.get("env_kwargs", {}), **given}}
    values = SimpleNamespace(
        **{k: Fields.parse_field(k, merged.get(k, x.default)) for k, x in FIELDS.items()}
    )
    unused = {
        name for names, _, holds in Fields._REQUIREMENTS if not holds(values) for name in names
    }
    unused |= {"init_std", "scale_actions"} if values.action_distribution == "beta" else set()
    return {name: x for name, x in merged.items() if name in changes or name not in unused}
