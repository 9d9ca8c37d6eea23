"""Brax's own PPO beside jppo under the converted config. They take turns, seed by seed.

The exit status is 1 on a miss.
"""

import statistics
import sys

from benchmarks import published
from benchmarks.options import make_parser
from benchmarks.results import Table, ratio
from benchmarks.workers import BRAX_PYTHON, Worker

TABLE = Table(
    "brax",
    "Task | Steps | jppo's returns | Seconds | Brax's returns | Its seconds | Time over Brax's",
    "Brax's own PPO, and jppo under the converted config, take turns in new processes. A time is a "
    "median with compiling, and a return is one seed's mean of 128 greedy episodes.",
    packages=("brax",),
)
PYTHONS = {"jppo": sys.executable, "brax": BRAX_PYTHON}
AS_GOOD = 0.95


def race(task: str, seeds: int, scale: float, libraries: list[str]) -> bool:
    settings = dict(published.BRAX[task])
    if scale != 1:
        settings |= {"num_timesteps": int(scale * settings["num_timesteps"])}
        settings |= {"num_envs": 32, "batch_size": 8, "num_minibatches": 4}
    runs = {name: [] for name in libraries}
    for seed in range(seeds):
        for name, found in runs.items():
            argument = {"task": task, "settings": settings, "seed": seed}
            with Worker(PYTHONS[name], "brax_trainers", name, argument) as worker:
                found.append(facts := worker.facts)
            print(
                f"{task}, {name}, seed {seed}: return {facts['return']:.0f} after "
                f"{facts['steps']:,} steps in {facts['seconds']:.0f} s (jax {facts['jax']})",
                flush=True,
            )
    if len(runs) == 1:
        return True
    (ours, seconds), (theirs, their_seconds) = (
        [[x[key] for x in found] for key in ("return", "seconds")] for found in runs.values()
    )
    cells = ours, statistics.median(seconds), theirs, statistics.median(their_seconds)
    times, versions = ratio(seconds, their_seconds), {"Brax on jax": facts["jax"]}
    TABLE.add(task, facts["steps"], *cells, times, versions=versions)
    return statistics.mean(ours) >= AS_GOOD * statistics.mean(theirs) and times["value"] <= 0.5


def main() -> int:
    parser = make_parser(__doc__, published.BRAX)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="of the steps, on 32 envs")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    libraries = ["jppo"] if args.no_peers else [*PYTHONS]
    met = [race(task, args.seeds, args.scale, libraries) for task in args.names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
