"""Environment steps a second, beside a peer, on whatever backend JAX finds.

Each trainer compiles alone and runs once untimed. They then take turns, so that both meet the
same noise, and the ratio is the median of the ratios of neighbouring runs.
"""

import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.options import make_parser
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parent.parent


class Worker(contextlib.AbstractContextManager):
    """A compiled trainer that waits in another process."""

    def __init__(
        self, python: str, trainer: str, workload: str, scale: float, changes: dict | None = None
    ) -> None:
        work = dataclasses.asdict(WORKLOADS[workload]) | (changes or {})
        work["updates"] = max(1, round(work["updates"] * scale))
        self.trainer = trainer
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.trainers", trainer, json.dumps(work)],
            cwd=ROOT,
            env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},  # two share one GPU
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.facts = self._reply()

    def seconds(self) -> float:
        """Time one run."""
        print(file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"{self.trainer} ended with status {self._process.wait()}; see above.")
        return json.loads(line)

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def measure(name: str, pythons: dict[str, str], repeats: int, scale: float) -> dict[str, Any]:
    """The results of jppo and of the workload's peer, if `pythons` has an interpreter for it."""
    trainers = [trainer for trainer in ("jppo", WORKLOADS[name].peer) if trainer in pythons]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Worker(pythons[t], t, name, scale)) for t in trainers]
        rounds = [[w.facts["steps"] / w.seconds() for w in workers] for _ in range(repeats)]
    result: dict[str, Any] = {
        worker.trainer: worker.facts | {"steps_per_second": statistics.median(rates)}
        for worker, rates in zip(workers, zip(*rounds, strict=True), strict=True)
    }
    if len(workers) == 2:
        result["ratios"] = sorted(ours / theirs for ours, theirs in rounds)
    return result


def row(name: str, result: dict[str, Any]) -> str:
    cells = [f"{name:<10}"]
    for trainer in ("jppo", WORKLOADS[name].peer):
        if found := result.get(trainer):
            rate, seconds = found["steps_per_second"], found["compile_seconds"]
            cells.append(f"{trainer} {rate:>11,.0f} steps/s, compile {seconds:4.1f} s")
    if ratios := result.get("ratios"):
        cells.append(f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    return " | ".join(cells)


def main() -> None:
    parser = make_parser(__doc__, WORKLOADS, repeats=7)
    parser.add_argument("--rejax-python", default=str(ROOT / ".venv-rejax/bin/python"))
    parser.add_argument("--no-peers", action="store_true", help="time jppo alone")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on each run's length")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()

    pythons = {"jppo": sys.executable}
    if not args.no_peers:
        if not Path(args.rejax_python).exists():
            parser.error(f"{args.rejax_python} is missing: run `make benchmark`, or --no-peers")
        pythons |= {"rejax": args.rejax_python, "sb3_contrib": sys.executable}
    results = {}
    for name in args.names:
        results[name] = measure(name, pythons, args.repeats, args.scale)
        print(row(name, results[name]), flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
