"""What a person waits for: compiling, the command line, and a second run in the same process."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.options import make_parser, spread
from benchmarks.release import RELEASE, checkout
from benchmarks.throughput import start
from benchmarks.workers import REJAX_PYTHON, ROOT, timed
from benchmarks.workloads import WORKLOADS

# Prints the seconds of two calls. The second has another seed, length and learning rate.
_TWICE = """
import time, jax, jppo
jppo.setup(compilation_cache=False)
import gymnax
for seed, steps, rate in ((0, 32_768, 1e-3), (1, 40_960, 3e-4)):
    config = jppo.Config.preset("CartPole-v1", total_timesteps=steps, learning_rate=rate)
    began = time.perf_counter()
    jax.block_until_ready({call})
    print(time.perf_counter() - began)
"""
_CALLS = {
    "run": "jppo.run(config, seed, progress=False)",
    "make_train": "jppo.make_train(config)(jax.random.key(seed))",
    "make_sweep": "jppo.make_sweep(config)(jax.random.split(jax.random.key(seed), 2))",
}


def report(what: str, pairs: list[tuple[float, float]]) -> None:
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{what:<52}{ours:.2f} s / {theirs:.2f} s = {spread([a / b for a, b in pairs])}", flush=True
    )


def in_turns(
    ours: Callable[[], float], theirs: Callable[[], float], turn: int
) -> tuple[float, float]:
    """Which goes first alternates."""
    return (ours(), theirs()) if turn % 2 == 0 else (theirs(), ours())[::-1]


def compiling(repeats: int) -> None:
    def seconds(python: str, trainer: str) -> Callable[[], float]:
        def measure() -> float:
            with start(python, trainer, WORKLOADS["small"]) as worker:
                return worker.facts["compile_seconds"]

        return measure

    for ours in ("jppo", "jppo_plain"):
        both = seconds(sys.executable, ours), seconds(REJAX_PYTHON, "rejax")
        report(
            f"tracing and compiling, {ours} / Rejax", [in_turns(*both, i) for i in range(repeats)]
        )


def command(repeats: int) -> None:
    def seconds(root: Path, cache: str) -> Callable[[], float]:
        line = [sys.executable, "-m", "jppo", "train", "CartPole-v1"]
        env = os.environ | {"XDG_CACHE_HOME": cache}
        return lambda: timed(lambda: subprocess.check_output(line, cwd=root, env=env))

    pairs: dict[str, list[tuple[float, float]]] = {"an empty": [], "a full": []}
    with checkout(RELEASE) as release:
        for turn in range(repeats + 1):
            with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
                for found in pairs.values():
                    found.append(in_turns(seconds(ROOT, ours), seconds(release, theirs), turn))
    for cache, found in pairs.items():  # the first turn has written Python's bytecode
        report(f"jppo train from {cache} cache, now / {RELEASE}", found[1:])


def again(repeats: int) -> None:
    for name, call in _CALLS.items():
        line = [sys.executable, "-c", _TWICE.format(call=call)]
        outputs = (subprocess.check_output(line, cwd=ROOT).split() for _ in range(repeats))
        report(f"{name}, second call / first", [(float(b), float(a)) for a, b in outputs])


def main() -> None:
    parts = {"compiling": compiling, "command": command, "again": again}
    args = make_parser(__doc__, parts, repeats=5).parse_args()
    for name in args.names:
        parts[name](args.repeats)


if __name__ == "__main__":
    main()
