"""How time and memory grow with the envs, the seeds, the steps and the devices."""

import contextlib
import dataclasses
import sys

import numpy as np

from benchmarks.options import make_parser
from benchmarks.results import Table, ratio
from benchmarks.throughput import start
from benchmarks.workloads import WORKLOADS

TABLE = Table(
    "scaling",
    "What grows | Workload | Sizes | Steps a second | Time over the first | Program, MB | Peak, MB"
    " | Compile, s",
    "Each size has a process of its own, and the two take turns. The first row has one device.",
)
# What varies, the workload that it starts from, and the changes for each case.
SERIES = {
    "envs": ("wide", [{"num_envs": n, "updates": 4, "num_devices": 1} for n in (128, 1280)]),
    "seeds": ("sweep", [{"seeds": n, "updates": 16} for n in (4, 40)]),
    "steps": ("small", [{"updates": n} for n in (20, 200)]),
    "devices": ("wide", [{"num_devices": n, "updates": 4} for n in (1, 2)]),
}


def measure(name: str, repeats: int, scale: float) -> None:
    workload, cases = SERIES[name]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(start(sys.executable, "jppo", work, scale))
            for work in (dataclasses.replace(WORKLOADS[workload], **case) for case in cases)
        ]
        turns = [[worker.seconds() for worker in workers] for _ in range(repeats)]
    seconds, facts = np.transpose(turns), [worker.facts for worker in workers]
    TABLE.add(
        name,
        workload,
        [next(iter(case.values())) for case in cases],
        [x["steps"] for x in facts] / np.median(seconds, axis=1),
        ratio(*seconds[::-1]),
        *([round(x[key] / 1e6, 1) for x in facts] for key in ("program_bytes", "peak_bytes")),
        [round(x["compile_seconds"], 1) for x in facts],
    )


def main() -> None:
    parser = make_parser(__doc__, SERIES, repeats=7)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on each run's length")
    args = parser.parse_args()
    for name in args.names:
        measure(name, args.repeats, args.scale)


if __name__ == "__main__":
    main()
