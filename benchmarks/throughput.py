"""Environment steps a second, beside a peer, on whatever backend JAX finds.

Each trainer compiles alone and runs once untimed. They then take turns, so that both meet the
same noise, and the ratio is the median of the ratios of neighbouring runs.
"""

import contextlib
import dataclasses
import json
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.options import make_parser, spread
from benchmarks.workers import REJAX_PYTHON, Worker
from benchmarks.workloads import WORKLOADS, Workload


def start(python: str, trainer: str, work: Workload, scale: float = 1.0) -> Worker:
    work = dataclasses.replace(work, updates=max(2, round(work.updates * scale)))
    return Worker(python, "trainers", trainer, dataclasses.asdict(work))


def measure(
    work: Workload, peer_python: str | None, repeats: int, scale: float = 1.0, plain: bool = False
) -> dict[str, Any]:
    """The results of jppo, and of the workload's peer if there is an interpreter for it.

    With `plain`, jppo also runs without its CPU kernel. `ratios` are each one's over the peer's.
    """
    ours = ["jppo", "jppo_plain"] if plain else ["jppo"]
    trainers = dict.fromkeys(ours, sys.executable) | (
        {work.peer: peer_python} if peer_python else {}
    )
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(start(p, name, work, scale)) for name, p in trainers.items()]
        rounds = [[w.facts["steps"] / w.seconds() for w in workers] for _ in range(repeats)]
    result: dict[str, Any] = {
        worker.name: worker.facts | {"steps_per_second": statistics.median(rates)}
        for worker, rates in zip(workers, zip(*rounds, strict=True), strict=True)
    }
    if peer_python:
        result["ratios"] = {n: sorted(r[i] / r[-1] for r in rounds) for i, n in enumerate(ours)}
    return result


def report(name: str, result: dict[str, Any]) -> str:
    lines = []
    for trainer, found in result.items():
        if trainer == "ratios":
            lines += [f"{name:<10}{ours:<12}{spread(ratios)}" for ours, ratios in found.items()]
            continue
        cells = [f"{name:<10}{trainer:<12}{found['steps_per_second']:>13,.0f} steps/s"]
        if "compile_seconds" in found:
            cells.append(f"compile {found['compile_seconds']:4.1f} s")
            cells.append(
                f"program {found['program_bytes'] / 1e6:.1f} MB, peak "
                f"{found['peak_bytes'] / 1e6:.0f} MB"
            )
        if found.get("operations"):
            cells.append(
                "operations: {env_step} for each env step, {minibatch} for each minibatch".format(
                    **found["operations"]
                )
            )
        lines.append(" | ".join(cells))
    return "\n".join(lines)


def main() -> None:
    parser = make_parser(__doc__, WORKLOADS, repeats=7)
    parser.add_argument("--rejax-python", default=REJAX_PYTHON)
    parser.add_argument("--no-peers", action="store_true", help="time jppo alone")
    parser.add_argument("--plain", action="store_true", help="also time jppo without its kernel")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on each run's length")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()

    results = {}
    for name in args.names:
        work = WORKLOADS[name]
        python = args.rejax_python if work.peer == "rejax" else sys.executable
        python = None if args.no_peers else python
        results[name] = measure(work, python, args.repeats, args.scale, args.plain)
        print(report(name, results[name]), flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
