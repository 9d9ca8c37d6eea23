"""The kinds of option that the commands are made of."""

import argparse
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from jppo.base.paths import local_path
from jppo.config.parsers import whole


class Option(NamedTuple):
    """A `flag` or an operand's name, and the other `arguments` of argparse's `add_argument`."""

    flag: str
    arguments: dict[str, Any]


class Group(NamedTuple):
    """Options that the help lists under a `title`. Without one, they exclude each other."""

    title: str | None
    options: Sequence["Option | Group"]


def text(usage: str, help: str | None = None, **more: Any) -> Option:
    """`usage` is the flag and what the help calls its value, as in `--out DIR`."""
    flag, metavar = usage.split()
    return Option(flag, {"metavar": metavar, "help": help, **more})


def repeated(usage: str, help: str, **more: Any) -> Option:
    return text(usage, f"{help} Repeat it for more.", action="append", default=[], **more)


def switch(flag: str, help: str, **more: Any) -> Option:
    return Option(flag, {"action": "store_true", "help": help, **more})


def path(usage: str, help: str, **more: Any) -> Option:
    return text(usage, help, type=_as_type(lambda value: local_path(value, "it")), **more)


def count(usage: str, help: str, least: int = 1, most: int = 2**62, **more: Any) -> Option:
    return text(usage, help, type=_as_type(whole(least, most), "; got {!r}"), **more)


def of_fields(fields: Mapping[str, dataclasses.Field[Any]], *but: str) -> Group:
    """An option for each field of a config, `but` those. A flag's value may be left out."""
    options, absent = [], {"default": argparse.SUPPRESS}
    hidden: dict[str, Any] = absent | {"help": argparse.SUPPRESS}
    for name in (name for name in fields if name not in but):
        field, flag = fields[name], name.replace("_", "-")
        bare = {"nargs": "?", "const": True} if bool in (field.type, *get_args(field.type)) else {}
        help = f"{field.metadata['help']} Default: {field.default}."
        options.append(text(f"--{flag} VALUE", help, **absent, **bare))
        if flag != name:
            options.append(Option(f"--{name}", hidden | bare))
        if bare:
            options.append(Option(f"--no-{flag}", hidden | {"dest": name, "action": "store_false"}))
    return Group("config", options)


def _as_type(parser: Callable[[str], Any], ending: str = "") -> Callable[[str], Any]:
    """argparse shows the message of no other error than its own."""

    def read(value: str) -> Any:
        try:
            return parser(value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}{ending.format(value)}") from None

    return read
