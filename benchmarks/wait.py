"""What a person waits for: compiling, the command line, and a second run in the same process."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.options import make_parser
from benchmarks.release import RELEASE, checkout
from benchmarks.results import Table, ratio
from benchmarks.throughput import start
from benchmarks.workers import REJAX_PYTHON, ROOT, timed
from benchmarks.workloads import WORKLOADS

TABLE = Table(
    "wait",
    "What | Seconds | Beside | Its seconds | Ratio",
    "Medians of alternating turns, each in a new process. A second call in a process has another "
    "seed, length and learning rate.",
    packages=("brax",),
)
# Prints the seconds of two calls.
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


def report(what: str, beside: str, pairs: list[Any], **versions: str) -> None:
    ours, theirs = np.transpose(pairs)
    cells = np.median(ours), beside, np.median(theirs), ratio(ours, theirs)
    TABLE.add(what, *cells, versions=versions)


def in_turns(ours: Callable[[], float], theirs: Callable[[], float], turn: int) -> Any:
    """Which goes first alternates."""
    return (ours(), theirs()) if turn % 2 == 0 else (theirs(), ours())[::-1]


def python(line: str, root: Path = ROOT, **variables: str) -> Callable[[], float]:
    """Like an installed package, a checkout has Python's bytecode."""
    subprocess.run([sys.executable, "-m", "compileall", "-q", root / "jppo"], check=True)
    command, env = [sys.executable, *shlex.split(line)], os.environ | variables
    return lambda: timed(lambda: subprocess.check_output(command, cwd=root, env=env))


def helping(repeats: int) -> None:
    for line in ("jppo --help", "jppo train --help"):
        both = python(f"-m {line}"), python("-c 'import jax'")
        report(f"`{line}`", "`import jax`", [in_turns(*both, i) for i in range(repeats)])


def compiling(repeats: int) -> None:
    versions: dict[str, str] = {}

    def seconds(python: str, trainer: str) -> float:
        with start(python, trainer, WORKLOADS["small"]) as worker:
            versions.update(worker.facts["versions"])
            return worker.facts["compile_seconds"]

    both = lambda: seconds(sys.executable, "jppo"), lambda: seconds(REJAX_PYTHON, "rejax")
    pairs = [in_turns(*both, i) for i in range(repeats)]
    report("tracing and compiling `small`", "Rejax", pairs, **versions)


def beside_release(line: str, caches: tuple[str, ...], repeats: int) -> None:
    pairs: dict[str, list[Any]] = {cache: [] for cache in caches}
    with checkout(RELEASE) as release:
        for turn in range(repeats):
            with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
                sides = (ROOT, ours), (release, theirs)
                both = [python(f"-m {line}", root, XDG_CACHE_HOME=x) for root, x in sides]
                for found in pairs.values():
                    found.append(in_turns(*both, turn))
    for cache, found in pairs.items():
        report(f"`{line}`, {cache} cache", RELEASE, found)


def command(repeats: int) -> None:
    beside_release("jppo train CartPole-v1", ("empty", "full"), repeats)


def robot(repeats: int) -> None:
    """It needs `.venv-extras`. The one evaluation is that after the last update."""
    beside_release("jppo train brax/inverted_pendulum --eval-every 1000000", ("empty",), repeats)


def again(repeats: int) -> None:
    for name, call in _CALLS.items():
        line = [sys.executable, "-c", _TWICE.format(call=call)]
        outputs = (subprocess.check_output(line, cwd=ROOT).split() for _ in range(repeats))
        report(f"a second `{name}`", "the first", [(float(b), float(a)) for a, b in outputs])


def main() -> None:
    parts = {x.__name__: x for x in (helping, compiling, command, robot, again)}
    args = make_parser(__doc__, parts, repeats=7).parse_args()
    for name in args.names:
        parts[name](args.repeats)


if __name__ == "__main__":
    main()
