"""The defaults on seeds that the search never saw, by the return in a run's last tenth.

`classic` gives medians beside the goals, and `applied` the part of the rule's return. `set_aside`
compares the defaults with the former ones on the tasks that the search never saw either.
"""

import tempfile
from pathlib import Path

import numpy as np

import jppo
from benchmarks.options import make_parser
from benchmarks.untuned.search import compared, study
from benchmarks.untuned.tasks import SET_ASIDE, TASKS
from benchmarks.workloads import PINNED

GOALS = {
    "CartPole-v1": 475,
    "MountainCar-v0": -120,
    "MountainCarContinuous-v0": 90,
    "Pendulum-v1": -190,
    "Reacher-misc": 38,
}
SEEDS = 4


def classic() -> None:
    for env, goal in GOALS.items():
        config = jppo.Config(env=env, total_timesteps=300_000)
        scores = jppo.summarize(
            jppo.run_sweep(config, seeds=SEEDS, progress=False), last=0.1
        ).scores
        print(f"{env}: {np.median(scores):.4g} for a goal of {goal}, of {scores.round(1)}")


def applied() -> None:
    for task in (x for x in TASKS.values() if hasattr(x.env, "rule")):
        config, trained, played = jppo.Config(total_timesteps=task.steps), [], []
        for seed in range(SEEDS):
            result = jppo.run(config, seed, env=task.env, progress=False)
            trained.append(jppo.summarize(result, last=0.1).scores[0] / task.good)
            found = jppo.evaluate(result, 256, env=task.env, greedy=True)
            played.append(found.mean_return / task.good)
        print(f"{task.name}: {np.median(trained):.0%} in training, {np.median(played):.0%} greedy")


def set_aside() -> None:
    with tempfile.TemporaryDirectory() as out:
        runs = study({"defaults": {}, "former": PINNED}, SET_ASIDE, range(SEEDS), Path(out))
    print(compared(runs, baseline="former"))
    print(runs.groupby(["method", "run"])["seconds"].max().groupby("method").sum() / SEEDS)


def main() -> None:
    parts = {x.__name__: x for x in (classic, applied, set_aside)}
    args = make_parser(__doc__, parts).parse_args()
    jppo.setup()
    for name in args.names:
        parts[name]()


if __name__ == "__main__":
    main()
