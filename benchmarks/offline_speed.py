"""The gain of preprocessing once, how preprocessing grows, and TD3+BC beside Tianshou.

The data is random, with Hopper's sizes and episodes of up to 1,000 steps. The two sides of each
ratio take turns, and the ratio is the median over the turns.
"""

import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax

import jppo
from benchmarks.offline_trainers import EPISODE, random_columns
from benchmarks.options import make_parser
from benchmarks.per_minibatch import per_minibatch
from benchmarks.workers import TIANSHOU_PYTHON, Worker, timed


def compare(
    first: Callable[[], float], second: Callable[[], float], repeats: int
) -> tuple[float, float, str]:
    """The median seconds of each, and how many times as long the second takes."""
    pairs = [(first(), second()) for _ in range(repeats + 1)][1:]
    ratios = sorted(b / a for a, b in pairs)
    shown = f"x{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    return *map(statistics.median, zip(*pairs, strict=True)), shown


def compiled(config: Any, algorithm: Any, data: jppo.Dataset) -> tuple[Callable[[], float], Any]:
    arguments = (jax.random.key(0), jax.device_put(data))
    program = jax.jit(jppo.make_offline(config, algorithm=algorithm)).lower(*arguments).compile()
    return lambda: timed(lambda: jax.block_until_ready(program(*arguments))), program


def once(repeats: int, scale: float) -> None:
    data = jppo.load_dataset(random_columns(int(100_000 * scale)))
    for name, span, steps in (("awr", EPISODE, 200), ("td3bc", 3, 1000)):
        config = jppo.OfflineConfig(algorithm=name, gradient_steps=max(100, int(steps * scale)))
        again = per_minibatch(jppo.offline_algorithm(config), span)
        *seconds, ratio = compare(*(compiled(config, a, data)[0] for a in (None, again)), repeats)
        rates = (config.gradient_steps / x for x in seconds)
        print(
            "once      {}: {:,.0f} steps/s, and {:,.0f} if redone for each minibatch: {}".format(
                name, *rates, ratio
            ),
            flush=True,
        )


def growth(repeats: int, scale: float) -> None:
    """A run of one gradient step, which is preprocessing and the networks' initialization."""
    small, large = (random_columns(int(rows * scale)) for rows in (100_000, 1_000_000))
    *seconds, ratio = compare(
        *(lambda x=x: timed(lambda: jppo.load_dataset(x)) for x in (small, large)), repeats
    )
    print("growth    load_dataset: {:.3f} s to {:.3f} s, {}".format(*seconds, ratio))
    for name in ("awr", "td3bc"):
        config = jppo.OfflineConfig(
            algorithm=name, gradient_steps=1, steps_per_update=1, hidden_sizes=(8,)
        )
        runs, programs = zip(
            *(compiled(config, None, jppo.load_dataset(x)) for x in (small, large)), strict=True
        )
        *seconds, ratio = compare(*runs, repeats)
        plans = [program.memory_analysis() for program in programs]
        sizes = [(plan.argument_size_in_bytes + plan.temp_size_in_bytes) / 1e6 for plan in plans]
        print(
            "growth    {}: {:.3f} s to {:.3f} s, {}; {:.1f} MB to {:.1f} MB".format(
                name, *seconds, ratio, *sizes
            ),
            flush=True,
        )


def tianshou(repeats: int, scale: float) -> None:
    for width in (128, 256):
        work = {"hidden_sizes": [width] * 2, "rows": 100_000, "steps": max(100, int(500 * scale))}
        with (
            Worker(sys.executable, "offline_trainers", "jppo", work) as ours,
            Worker(TIANSHOU_PYTHON, "offline_trainers", "tianshou", work) as theirs,
        ):
            *seconds, ratio = compare(ours.seconds, theirs.seconds, repeats)
        rates = (work["steps"] / x for x in seconds)
        print(
            "tianshou  width {}: jppo {:,.0f} steps/s, Tianshou {:,.0f}: {}".format(
                width, *rates, ratio
            ),
            flush=True,
        )


def main() -> None:
    parts = {"once": once, "growth": growth, "tianshou": tianshou}
    parser = make_parser(__doc__, parts, repeats=5)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on rows and steps")
    args = parser.parse_args()
    jppo.setup()
    for name in args.names:
        parts[name](args.repeats, args.scale)


if __name__ == "__main__":
    main()
