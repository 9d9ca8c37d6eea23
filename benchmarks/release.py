"""Plain PPO in this checkout beside an earlier commit, in steps a second."""

import contextlib
import dataclasses
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.options import make_parser
from benchmarks.results import Table, ratio
from benchmarks.throughput import start
from benchmarks.workers import ROOT, Worker
from benchmarks.workloads import WORKLOADS, Workload

RELEASE = "aabaea9"
TABLE = Table(
    "release",
    "Setting | Workload | jppo | The release | jppo over the release",
    f"Steps a second beside {RELEASE}, as medians of alternating turns. An instruction set holds "
    "both the kernel and XLA. Several runs at once are separate processes, and their rates add up.",
    keys=2,
)


@contextlib.contextmanager
def checkout(commit: str) -> Iterator[Path]:
    """A folder with that commit's package, its kernel if it has one, and today's benchmarks."""
    archive = subprocess.check_output(["git", "archive", commit, "jppo"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for build in Path(folder, "jppo").rglob("kernels/build.py"):
            subprocess.run([sys.executable, build], check=True, stdout=subprocess.DEVNULL)
        shutil.copytree(ROOT / "benchmarks", Path(folder, "benchmarks"))
        yield Path(folder)


def rates(work: Workload, other: Path, copies: int, turns: int, scale: float) -> list[list[float]]:
    """For each turn, those of this checkout and of the `other`. Which goes first alternates."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2 * copies) as threads:
        roots = [ROOT] * copies + [other] * copies
        started = threads.map(lambda x: start(sys.executable, "jppo", work, scale, x), roots)
        workers = [stack.enter_context(x) for x in started]
        steps, sides = copies * workers[0].facts["steps"], (workers[:copies], workers[copies:])
        return [
            [steps / max(threads.map(Worker.seconds, side)) for side in sides[::order]][::order]
            for order in ((-1) ** turn for turn in range(turns))
        ]


def main() -> None:
    parser = make_parser(__doc__, WORKLOADS, repeats=5)
    parser.add_argument("--rounds", type=int, default=2, help="of turns, each in new processes")
    parser.add_argument("--instruction-set", help="such as avx2. By default the CPU's best")
    parser.add_argument("--copies", type=int, default=1, help="the runs that share the machine")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on each run's length")
    args = parser.parse_args()
    setting = args.instruction_set or "the CPU's best"
    setting += f", {args.copies} runs at once" * (args.copies > 1)
    with checkout(RELEASE) as folder:
        for name in args.names:
            work = dataclasses.replace(WORKLOADS[name], instruction_set=args.instruction_set)
            sizes = args.copies, args.repeats, args.scale
            ours, theirs = np.vstack([rates(work, folder, *sizes) for _ in range(args.rounds)]).T
            TABLE.add(setting, name, np.median(ours), np.median(theirs), ratio(ours, theirs))


if __name__ == "__main__":
    main()
