"""Environment steps a second, beside a peer, on whatever backend JAX finds."""

import contextlib
import dataclasses
import sys
from pathlib import Path

import numpy as np

from benchmarks.options import make_parser
from benchmarks.results import Table, ratio
from benchmarks.workers import REJAX_PYTHON, ROOT, Worker
from benchmarks.workloads import WORKLOADS, Workload

RATES = Table(
    "throughput",
    "Workload | jppo | Without the kernel | Peer | Its rate | jppo over the peer | % of the peak",
    "Steps a second, as medians of alternating turns after an untimed run. jppo has `jppo.setup`, "
    "and Rejax none of its options. The peak is the rate if only the matrix products took time, at "
    "the best speed that large ones reach on all cores in the same turns.",
)
PROGRAMS = Table(
    "programs",
    "Workload | Compile, s | Program, MB | Peak, MB | Operations for an env step | For a minibatch",
    "Each cell has jppo's figure and then Rejax's, from one process each. Compiling includes "
    "tracing. Program memory is what XLA plans, and peak memory is the process's. Operations are "
    "counted in the optimized loops, where most of Rejax's are random draws that a GPU would fuse.",
)
PEERS = {"rejax": "Rejax", "sb3_contrib": "sb3-contrib", "jppo_lstm": "jppo's LSTM"}


def start(
    python: str, trainer: str, work: Workload, scale: float = 1.0, root: Path = ROOT
) -> Worker:
    work = dataclasses.replace(work, updates=max(1, round(work.updates * scale)))
    return Worker(python, "trainers", trainer, dataclasses.asdict(work), root)


def measure(name: str, peer_python: str | None, repeats: int, scale: float) -> None:
    work = WORKLOADS[name]
    with contextlib.ExitStack() as stack:
        ours = [start(sys.executable, x, work, scale) for x in ("peak", "jppo", "jppo_plain")]
        theirs = (
            [start(peer_python, work.peer, work, scale * work.peer_scale)] if peer_python else []
        )
        workers = [stack.enter_context(x) for x in ours + theirs]
        turns = [[x.facts["steps"] / x.seconds() for x in workers] for _ in range(repeats)]
    (peak, fast, plain, *peer), facts = np.transpose(turns), [x.facts for x in (ours[1], *theirs)]
    beside = [PEERS[work.peer], np.median(peer), ratio(fast, peer)] if peer else [None] * 3
    share = 100 * np.median(fast) * facts[0]["flops_per_step"] / peak.max()
    versions = {k: x for each in facts for k, x in each["versions"].items()}
    RATES.add(name, np.median(fast), np.median(plain), *beside, round(share), versions=versions)
    if work.peer == "rejax":
        sizes = [
            [
                x["compile_seconds"],
                x["program_bytes"] / 1e6,
                x["peak_bytes"] / 1e6,
                *x["operations"],
            ]
            for x in facts
        ]
        PROGRAMS.add(name, *np.transpose(sizes).round(1), versions=versions)


def main() -> None:
    parser = make_parser(__doc__, WORKLOADS, repeats=7)
    parser.add_argument("--no-peers", action="store_true", help="time jppo alone")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on each run's length")
    args = parser.parse_args()
    for name in args.names:
        python = REJAX_PYTHON if WORKLOADS[name].peer == "rejax" else sys.executable
        measure(name, None if args.no_peers else python, args.repeats, args.scale)


if __name__ == "__main__":
    main()
