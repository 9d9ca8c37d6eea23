"""On a GPU or TPU: check the results against the CPU's, time jppo beside Rejax, and try settings.

All of it goes into one JSON file. Only one process uses the device at a time, as a TPU demands. No
case starts that would be likely to end after `--minutes`, and the most telling ones come first. The
exit status is 1 if the results differ from the CPU's, or if jppo fails in a case.
"""

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.results import conditions, median, shown
from benchmarks.throughput import start
from benchmarks.workers import REJAX_PYTHON, Worker
from benchmarks.workloads import WORKLOADS, Workload

_GRAPHS = "--xla_gpu_enable_command_buffer=+WHILE"
# None is a default until it has been measured. Each is compared with the case `_BASE`.
CANDIDATES: dict[str, dict[str, Any]] = {
    "loops in command buffers": {"xla_flags": _GRAPHS},
    "loops unrolled in command buffers": {
        "xla_flags": f"{_GRAPHS} --xla_gpu_command_buffer_unroll_loops=true"
    },
    "every loop unrolled once": {
        "xla_flags": "--xla_gpu_enable_while_loop_unrolling=WHILE_LOOP_UNROLLING_DOUBLE_BUFFER"
    },
    "GAE not unrolled": {"unroll": 1},
    "bfloat16": {"compute_dtype": "bfloat16"},
}
_BASE = "4,096 envs"


def cases(toy: bool, has_peer: bool, platform: str) -> Iterator[tuple[str, str, Workload]]:
    """Each one's name, trainer and workload. A `toy` has a 32nd of the envs or seeds."""

    def sized(workload: str, **sizes: int) -> Workload:
        sizes = {name: x // 32 if toy else x for name, x in sizes.items()}
        return dataclasses.replace(WORKLOADS[workload], updates=1 if toy else 16, **sizes)

    def both(name: str, work: Workload) -> Iterator[tuple[str, str, Workload]]:
        return ((name, trainer, work) for trainer in ("jppo", "rejax")[: 1 + has_peer])

    for count in (4096, 65_536, 64):
        yield from both(f"{count:,} envs", sized("wide", num_envs=count))
    for name, changes in CANDIDATES.items():
        if platform != "tpu" or "xla_flags" not in changes:
            yield name, "jppo", dataclasses.replace(sized("wide", num_envs=4096), **changes)
    yield from both("2,048 seeds", sized("sweep", seeds=2048))
    yield from both("4,096 envs of pixels", sized("pixels", num_envs=4096))
    for count in (512, 16_384):
        yield from both(f"{count:,} envs", sized("wide", num_envs=count))


def measure(trainer: str, work: Workload) -> dict[str, Any]:
    try:
        with start(REJAX_PYTHON if trainer == "rejax" else sys.executable, trainer, work) as worker:
            rates = [worker.facts["steps"] / worker.seconds() for _ in range(3)]
    except ChildProcessError as error:  # most likely out of memory
        return {"failed": str(error)}
    return worker.facts | {"steps_per_second": median(rates)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator.json"))
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--toy", action="store_true", help="small sizes, to rehearse on a CPU")
    parser.add_argument("--no-peers", action="store_true", help="time jppo alone")
    args = parser.parse_args()
    deadline, longest = time.monotonic() + 60 * args.minutes, 0.0
    args.out.parent.mkdir(parents=True, exist_ok=True)

    with Worker(sys.executable, "agreement", "check", None) as worker:
        results = conditions((), None) | {"method": __doc__, "cases": []} | worker.facts
    verdict = "agrees with" if results["agrees"] else "DIFFERS from"
    print(f"{results['device']} {verdict} plain XLA on the CPU: {results['differences']}")
    rates: dict[tuple[str, str], float] = {}
    for name, trainer, work in cases(args.toy, not args.no_peers, results["platform"]):
        began = time.monotonic()
        has_time = began + 1.2 * longest < deadline
        found = measure(trainer, work) if has_time else {"skipped": "out of time"}
        longest, line = max(longest, time.monotonic() - began), f"{found}"
        if rate := found.get("steps_per_second"):
            rates[name, trainer], line = rate["value"], f"{shown(rate)} steps/s"
            base = rates.get((_BASE if name in CANDIDATES else name, "jppo"))
            if base and (name in CANDIDATES or trainer != "jppo"):
                found["over_jppo"] = rate["value"] / base
                line += f", which is {found['over_jppo']:.2f} of jppo's under its defaults"
        print(f"{name}, {trainer}: {line}", flush=True)
        row = {"name": name, "trainer": trainer, "workload": dataclasses.asdict(work)}
        results["cases"].append(row | found)
        args.out.write_text(json.dumps(results, indent=2) + "\n")
    print(f"{len(rates)} of {len(results['cases'])} cases ran. See {args.out}.")
    own = (x for x in results["cases"] if x["trainer"] == "jppo" and x["name"] not in CANDIDATES)
    return int(not results["agrees"] or any("failed" in x for x in own))


if __name__ == "__main__":
    sys.exit(main())
