"""How time and memory grow with the envs, the seeds, the steps and the devices.

Each case runs in a process of its own, so that its peak memory is its own. The cases of one series
take turns, and each ratio is the median over the turns. "Program" is the memory that XLA plans
for; "peak" is that of the whole process on a CPU, and of the first device on an accelerator.
"""

import contextlib
import dataclasses
import statistics
import sys

from benchmarks.options import make_parser
from benchmarks.throughput import start
from benchmarks.workloads import WORKLOADS

# What varies, the workload that it starts from, and the changes for each case.
SERIES = {
    "envs": ("wide", [{"num_envs": n, "updates": 4, "num_devices": 1} for n in (128, 1280)]),
    "seeds": ("sweep", [{"seeds": n, "updates": 16} for n in (4, 40)]),
    "steps": ("small", [{"updates": n} for n in (20, 200)]),
    "devices": ("wide", [{"updates": 4, "num_devices": n} for n in (1, None)]),
}


def measure(name: str, repeats: int, scale: float) -> None:
    workload, cases = SERIES[name]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(start(sys.executable, "jppo", work, scale))
            for work in (dataclasses.replace(WORKLOADS[workload], **case) for case in cases)
        ]
        turns = [[worker.seconds() for worker in workers] for _ in range(repeats)]
    first = workers[0].facts
    for i, (case, worker) in enumerate(zip(cases, workers, strict=True)):
        facts = worker.facts
        rate = facts["steps"] / statistics.median(turn[i] for turn in turns)
        cells = [
            f"{name:<8}{case!s:<54}{rate:>10,.0f} steps/s",
            f"time x{statistics.median(turn[i] / turn[0] for turn in turns):5.2f}",
            f"compile {facts['compile_seconds']:4.1f} s",
        ]
        for label, key in (("program", "program_bytes"), ("peak", "peak_bytes")):
            cells.append(f"{label} {facts[key] / 1e6:6.1f} MB x{facts[key] / first[key]:5.2f}")
        print(" | ".join(cells), flush=True)


def main() -> None:
    parser = make_parser(__doc__, SERIES, repeats=7)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on each run's length")
    args = parser.parse_args()
    for name in args.names:
        measure(name, args.repeats, args.scale)


if __name__ == "__main__":
    main()
