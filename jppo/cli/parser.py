"""Reading the command line. A config field that was not given is absent from the result."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from jppo.base.errors import InputError
from jppo.cli.commands import COMMANDS, COMMON
from jppo.cli.options import Group, Option
from jppo.config.foreign import unknown_option


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Without the usage, which is long."""
        raise InputError(message)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="jppo", description="Proximal Policy Optimization in JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (operands, summary, options) in COMMANDS.items():
        usage = f"jppo {name} {operands} [--OPTION VALUE ...]"
        command = commands.add_parser(name, help=summary, usage=usage, allow_abbrev=False)
        _add(command, _common_first(options))

    args, extras = parser.parse_known_args(argv)
    if strangers := [word for word in extras if word.startswith("--")]:
        flags = commands.choices[args.command]._option_string_actions
        raise unknown_option(strangers[0].split("=")[0], [x for x in flags if "_" not in x])
    if extras:
        raise InputError(f"Unexpected argument {extras[0]!r}. Write a list with commas: 64,64.")
    return args


def _add(command: Any, options: Sequence[Option | Group]) -> None:
    for option in options:
        if isinstance(option, Option):
            command.add_argument(option.flag, **option.arguments)
        elif option.title is None:
            _add(command.add_mutually_exclusive_group(), option.options)
        else:
            _add(command.add_argument_group(option.title), option.options)


def _common_first(options: Sequence[Option | Group]) -> Sequence[Option | Group]:
    """A long list as its operands, the common options, the further ones, and its own groups."""
    groups = [x for x in options if isinstance(x, Group) and x.title]
    if not groups:
        return options
    loose = [x for x in options if x not in groups]
    operands = [x for x in loose if isinstance(x, Option) and not x.flag.startswith("-")]
    groups.insert(0, Group("further options", [x for x in loose if x not in operands]))
    by_flag = {x.flag: x for group in groups for x in group.options if isinstance(x, Option)}
    common = [by_flag[flag] for flag in COMMON if flag in by_flag]
    rest = [Group(title, [x for x in own if x not in common]) for title, own in groups]
    return [*operands, Group("common options", common), *rest]
