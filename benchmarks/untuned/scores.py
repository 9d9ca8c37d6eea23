"""The defaults on seeds that the search never saw, by the return in a run's last tenth.

`classic` gives medians beside the goals, and `applied` the part of the rule's return. `set_aside`
compares the defaults with the former ones and with Stable-Baselines3's, on the tasks that the
search never saw either.
"""

import tempfile
from pathlib import Path
from typing import Any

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
    import pandas as pd

    from benchmarks.untuned import sb3

    with tempfile.TemporaryDirectory() as out:
        runs = study({"defaults": {}, "former": PINNED}, SET_ASIDE, range(SEEDS), Path(out))
    print(compared(runs, baseline="former"))
    by_budget(runs)
    theirs = [sb3.train(x, seed) for x in SET_ASIDE if sb3.can_run(x) for seed in range(SEEDS)]
    runs = pd.concat([runs, *theirs])[theirs[0].columns]
    runs = runs[runs["env"].isin(runs[runs["method"] == "sb3"]["env"])]
    print(compared(runs, baseline="sb3"))
    by_budget(runs)


def by_budget(runs: Any) -> None:
    """The IQM of runs that are cut at a part of their steps, and at some seconds of training."""
    part = runs["step"] / runs.groupby("run")["step"].transform("max")
    is_first = ~runs["run"].duplicated()
    cuts = {f"{x:.0%} of the steps": part <= x for x in (0.25, 0.5, 1)}
    for name, kept in (cuts | {f"{x} s": runs["seconds"] <= x for x in (3, 10, 30)}).items():
        rows = sorted(compared(runs[kept | is_first]).rows, key=lambda x: x["method"])
        cells = ("{method} {iqm:.2f} ({low:.2f} to {high:.2f})".format(**x) for x in rows)
        print(name, *cells, sep=" | ", flush=True)


def main() -> None:
    parts = {x.__name__: x for x in (classic, applied, set_aside)}
    args = make_parser(__doc__, parts).parse_args()
    jppo.setup()
    for name in args.names:
        parts[name]()


if __name__ == "__main__":
    main()
