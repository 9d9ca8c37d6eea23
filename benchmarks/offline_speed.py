"""How preprocessing grows, and TD3+BC beside Tianshou."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jppo
from benchmarks.offline_trainers import random_columns
from benchmarks.options import make_parser
from benchmarks.results import Table, ratio
from benchmarks.workers import TIANSHOU_PYTHON, Worker, timed

_DATA = "The data is random, with Hopper's sizes, and the two sides take turns."
GROWTH = Table(
    "offline_growth",
    "What | Seconds for 100k rows | For 1M | Ratio | Program, MB",
    f"A learner's time is that of a run with one gradient step. {_DATA}",
)
PEER = Table(
    "offline_speed",
    "Width of two layers | jppo | Tianshou | Ratio",
    f"Gradient steps a second of TD3+BC, with minibatches of 256. {_DATA}",
)


def in_turns(first: Callable[[], float], second: Callable[[], float], repeats: int) -> np.ndarray:
    """The seconds of each, after an untimed turn."""
    return np.transpose([(first(), second()) for _ in range(repeats + 1)][1:])


def compiled(config: Any, data: jppo.Dataset) -> tuple[Callable[[], float], Any]:
    arguments = (jax.random.key(0), jax.device_put(data))
    program = jax.jit(jppo.make_offline(config)).lower(*arguments).compile()
    return lambda: timed(lambda: jax.block_until_ready(program(*arguments))), program


def growth(repeats: int, scale: float) -> None:
    def report(name: str, runs: Any, sizes: list[float] | None = None) -> None:
        seconds = in_turns(*runs, repeats)
        GROWTH.add(f"`{name}`", *np.median(seconds, axis=1), ratio(*seconds[::-1]), sizes)

    both = [random_columns(int(rows * scale)) for rows in (100_000, 1_000_000)]
    report("load_dataset", [lambda x=x: timed(lambda: jppo.load_dataset(x)) for x in both])
    for name in ("awr", "td3bc"):
        config = jppo.OfflineConfig(
            algorithm=name, gradient_steps=1, steps_per_update=1, hidden_sizes=(8,)
        )
        runs, programs = zip(*(compiled(config, jppo.load_dataset(x)) for x in both), strict=True)
        plans = [program.memory_analysis() for program in programs]
        report(name, runs, [(x.argument_size_in_bytes + x.temp_size_in_bytes) / 1e6 for x in plans])


def tianshou(repeats: int, scale: float) -> None:
    for width in (128, 256):
        work = {"hidden_sizes": [width] * 2, "rows": 100_000, "steps": max(100, int(500 * scale))}
        with (
            Worker(sys.executable, "offline_trainers", "jppo", work) as ours,
            Worker(TIANSHOU_PYTHON, "offline_trainers", "tianshou", work) as theirs,
        ):
            rates = work["steps"] / in_turns(ours.seconds, theirs.seconds, repeats)
        versions = {"tianshou": theirs.facts["version"]}
        PEER.add(width, *np.median(rates, axis=1), ratio(*rates), versions=versions)


def main() -> None:
    parts = {"growth": growth, "tianshou": tianshou}
    parser = make_parser(__doc__, parts, repeats=5)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on rows and steps")
    args = parser.parse_args()
    jppo.setup()
    for name in args.names:
        parts[name](args.repeats, args.scale)


if __name__ == "__main__":
    main()
