"""The command line."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

from jppo.core.names import unknown
from jppo.ppo.config import Config
from jppo.ppo.entry import make_ppo
from jppo.ppo.options import FIELDS
from jppo.ppo.parsers import boolean
from jppo.runs.process import setup
from jppo.runs.progress import Progress

_OPTIONS = [name for name in FIELDS if name != "env"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, without the usage, which is long."""
        self.exit(2, f"jppo: error: {message}\n")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**32):  # without x64, a larger one would wrap
        raise argparse.ArgumentTypeError(f"must be a whole number below 2**32; got {text!r}")
    return int(text)


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jppo", description="Proximal Policy Optimization in JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="train an agent, and show its return as it learns",
        usage="jppo train ENV [--FIELD VALUE ...]",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    train.add_argument("env", metavar="ENV", help=FIELDS["env"].metadata["help"])
    train.add_argument("--seed", type=_seed, default=0, help="The random seed. Default: 0.")
    for name in _OPTIONS:
        field = FIELDS[name]
        help_text = f"{field.metadata['help']} Default: {field.default}."
        bare = {"nargs": "?", "const": True} if _is_switch(name) else {}
        train.add_argument(_flag(name), metavar="VALUE", help=help_text, **bare)  # type: ignore[arg-type]
        if "_" in name:
            train.add_argument(f"--{name}", help=argparse.SUPPRESS, **bare)  # type: ignore[arg-type]
        if bare:
            off = _flag(f"no_{name}")
            train.add_argument(off, dest=name, action="store_false", help=argparse.SUPPRESS)
    return parser


def _is_switch(name: str) -> bool:
    return FIELDS[name].metadata["parser"] is boolean or name == "finite_horizon"


def _describe(config: Config) -> str:
    return (
        f"{config.env} on {config.num_devices} x {jax.devices()[0].device_kind}\n"
        f"rollout    {config.num_envs:,} envs x {config.num_steps:,} steps = "
        f"{config.batch_size:,} samples\n"
        f"update     {config.num_epochs} epochs x {config.num_minibatches:,} minibatches of "
        f"{config.minibatch_size:,} samples\n"
        f"run        {config.num_updates:,} updates = {config.actual_timesteps:,} steps "
        f"({config.total_timesteps:,} asked for)"
    )


def _train(config: Config, seed: int) -> int:
    setup()
    ppo = make_ppo(config)
    print(_describe(ppo.config), "Compiling...", sep="\n", flush=True)
    state = ppo.init(jax.random.key(seed))
    train_step = jax.jit(ppo.train_step).lower(state).compile()

    progress = Progress(ppo.config)
    try:
        for _ in range(config.num_updates):
            state, metrics = train_step(state)
            progress.update(metrics)
    finally:
        progress.close()
    print(progress.summary())
    if progress.skipped:
        print(
            f"jppo: warning: {progress.skipped:,} gradient steps were not finite and were "
            "skipped. Look for NaN or infinity in the rewards and observations, or lower the "
            "learning rate.",
            file=sys.stderr,
        )
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = _make_parser()
    arguments, extra = parser.parse_known_args(argv)
    fields = vars(arguments)
    del fields["command"]
    seed = fields.pop("seed")
    try:
        for word in extra:
            if word.startswith("--"):
                raise unknown("option", word.split("=")[0], map(_flag, ["seed", *_OPTIONS]))
        if extra:
            raise ValueError(f"Unexpected argument {extra[0]!r}. Write a list with commas: 64,64.")
        return _train(Config(**fields), seed)
    except ValueError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        print("jppo: interrupted", file=sys.stderr)
        return 130
