"""The command line: from arguments to a call in `runs/commands.py`."""

import argparse
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jppo.core.names import unknown
from jppo.ppo.config import Config
from jppo.ppo.options import FIELDS
from jppo.ppo.parsers import boolean, whole
from jppo.runs import commands, hosts
from jppo.runs.process import setup
from jppo.sweeps.plans import Setting, grid, random_search


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, without the usage, which is long."""
        self.exit(2, f"jppo: error: {message}\n")


def _whole(least: int, most: int = 2**31) -> Any:
    def parse(text: str) -> int:
        try:
            return whole(least, most)(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}; got {text!r}") from None

    return parse


def _add_command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    """A command that takes an environment, a seed, every config field and the hosts."""
    usage = f"jppo {name} ENV [--OPTION VALUE ...]"
    command = commands.add_parser(name, help=summary, usage=usage, allow_abbrev=False)
    command.add_argument("env", metavar="ENV", help=FIELDS["env"].metadata["help"])
    command.add_argument("--seed", type=_whole(0), default=0, help="The (first) seed. Default: 0.")

    fields = command.add_argument_group("config", argument_default=argparse.SUPPRESS)
    for field in (field for field in FIELDS.values() if field.name != "env"):
        flag = field.name.replace("_", "-")
        is_switch = field.metadata["parser"] is boolean or field.name == "finite_horizon"
        bare = {"nargs": "?", "const": True} if is_switch else {}
        text = f"{field.metadata['help']} Default: {field.default}."
        fields.add_argument(f"--{flag}", metavar="VALUE", help=text, **bare)
        if flag != field.name:
            fields.add_argument(f"--{field.name}", help=argparse.SUPPRESS, **bare)
        if is_switch:
            off = {"dest": field.name, "action": "store_false", "help": argparse.SUPPRESS}
            fields.add_argument(f"--no-{flag}", **off)

    add = command.add_argument_group("several hosts").add_argument
    add("--distributed", action="store_true", help="Find the other hosts from Slurm or a TPU pod.")
    add("--coordinator", metavar="HOST:PORT", help="By hand: an address of the first host.")
    add("--num-hosts", metavar="N", type=_whole(1), help="By hand: how many hosts there are.")
    add("--host-index", metavar="I", type=_whole(0), help="By hand: which this is, from 0.")
    return command


def _make_parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    parser = _Parser(prog="jppo", description="Proximal Policy Optimization in JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_command(commands, "train", "train an agent, and show its return as it learns")
    add = _add_command(
        commands, "sweep", "train many seeds and settings, and rank them"
    ).add_argument
    add("--seeds", metavar="N", type=_whole(1), default=8, help="For each setting. Default: 8.")
    add(
        "--vary",
        metavar="NAME=VALUES",
        action="append",
        default=[],
        help="A hyperparameter or env.PARAMETER, and its values: 0.9,0.99, or with --samples also "
        "LOW:HIGH or LOW:HIGH:log. Repeat it for more.",
    )
    add("--samples", metavar="N", type=_whole(1), help="Draw N random settings in place of a grid.")
    add("--runs-per-batch", metavar="N", type=_whole(1), help="Default: as many as fit in memory.")
    add("--out", metavar="DIR", type=Path, help="Where the table goes. Default: runs/sweep-TIME.")
    return parser, commands.choices


def _settings(varied: Sequence[str], samples: int | None, seed: int) -> list[Setting]:
    values = {}
    for text in varied:
        name, _, spec = text.partition("=")
        name = name.strip().replace("-", "_")
        if name in values:
            raise ValueError(f"--vary names {name} twice. Give all its values in one list.")
        if ":" in spec and samples is None:
            raise ValueError(f"--vary {text} is a range, which needs --samples N.")
        try:
            values[name] = _range(spec) if ":" in spec else [float(x) for x in spec.split(",")]
        except ValueError:
            raise ValueError(
                f"--vary takes NAME=A,B,... or NAME=LOW:HIGH[:log] with LOW below HIGH (and above "
                f"0 for log); got {text!r}."
            ) from None
    if samples is not None and not values:
        raise ValueError("--samples needs something to --vary.")
    return grid(values) if samples is None else random_search(values, samples, seed=seed)


def _range(spec: str) -> Any:
    from scipy import stats  # slow to import

    is_log = spec.endswith(":log")
    low, high = map(float, spec.removesuffix(":log").split(":"))
    if not (0 if is_log else -math.inf) < low < high < math.inf:
        raise ValueError(spec)
    return stats.loguniform(low, high) if is_log else stats.uniform(low, high - low)


def _refuse_extras(command: argparse.ArgumentParser, extras: Sequence[str]) -> None:
    flags = [flag for flag in command._option_string_actions if "_" not in flag]
    for word in extras:
        if word.startswith("--"):
            raise unknown("option", word.split("=")[0], flags)
    if extras:
        raise ValueError(f"Unexpected argument {extras[0]!r}. Write a list with commas: 64,64.")


def _run(args: argparse.Namespace) -> None:
    config = Config(**{name: value for name, value in vars(args).items() if name in FIELDS})
    settings = _settings(args.vary, args.samples, args.seed) if args.command == "sweep" else []
    setup()
    by_hand = (args.coordinator, args.num_hosts, args.host_index)
    if args.distributed or by_hand != (None, None, None):
        hosts.join(*by_hand)
    with hosts.leaving_on_failure():
        if args.command == "train":
            commands.train(config, args.seed)
        else:
            seeds = range(args.seed, args.seed + args.seeds)
            commands.sweep(config, settings, seeds, args.out, args.runs_per_batch)


def main(argv: Sequence[str] | None = None) -> int:
    parser, by_name = _make_parsers()
    args, extras = parser.parse_known_args(argv)
    try:
        _refuse_extras(by_name[args.command], extras)
        _run(args)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        print("jppo: interrupted", file=sys.stderr)
        return 130
    return 0
