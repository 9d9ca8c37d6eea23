"""Plain PPO in this checkout beside an earlier commit: steps a second, and seconds to compile.

In each round both compile in a new process, one after the other, and then take turns to run. Which
goes first alternates. A ratio is this checkout's figure over the commit's, as a median with its
range.
"""

import contextlib
import dataclasses
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.options import make_parser
from benchmarks.workers import ROOT, Worker
from benchmarks.workloads import WORKLOADS, Workload

RELEASE = "ea2e56c"


def measure(work: Workload, other: Path, rounds: int, turns: int) -> dict[str, list[float]]:
    ratios: dict[str, list[float]] = {"steps a second": [], "compile time": []}
    for i in range(rounds):
        roots = (ROOT, other) if i % 2 == 0 else (other, ROOT)
        with contextlib.ExitStack() as stack:
            workers = {
                root: stack.enter_context(
                    Worker(sys.executable, "trainers", "jppo", dataclasses.asdict(work), root)
                )
                for root in roots
            }
            for _ in range(turns):
                seconds = {root: worker.seconds() for root, worker in workers.items()}
                ratios["steps a second"].append(seconds[other] / seconds[ROOT])
        if "compile_seconds" in (facts := workers[ROOT].facts):
            theirs = workers[other].facts["compile_seconds"]
            ratios["compile time"].append(facts["compile_seconds"] / theirs)
    return ratios


def main() -> None:
    parser = make_parser(__doc__, WORKLOADS, repeats=3)
    parser.add_argument("--commit", default=RELEASE)
    parser.add_argument("--rounds", type=int, default=6, help="how often each compiles")
    args = parser.parse_args()
    archive = subprocess.check_output(["git", "archive", args.commit], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for name in args.names:
            ratios = measure(WORKLOADS[name], Path(folder), args.rounds, args.repeats)
            cells = (
                f"{what} {statistics.median(found):.3f}x ({min(found):.2f} to {max(found):.2f})"
                for what, found in ratios.items()
                if found
            )
            print(f"{name:<10}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
