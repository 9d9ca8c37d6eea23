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
from benchmarks.results import Table, interval, median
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
CLASSIC = Table("defaults_classic", "Task | Goal | Median", "The defaults for 300,000 steps.")
APPLIED = Table(
    "defaults_applied",
    "Task | In training | Greedy",
    "Medians within 150,000 steps, in percent of the rule's return.",
)
SET_ASIDE_SCORES = Table(
    "defaults_set_aside",
    "Task | Steps | Defaults | The release's | Stable-Baselines3",
    "Means. Stable-Baselines3 runs its defaults on the tasks that Gymnasium has or that are "
    "written for it, with MaskablePPO for Routing.",
    packages=("stable-baselines3",),
)
BUDGETS = Table(
    "defaults_budgets",
    "Tasks | Cut at | Defaults | The release's | Stable-Baselines3",
    "The IQM from poor (0) to good (1), with its 95% interval, of runs that are cut short. Each "
    "had one core. Seconds leave out jppo's compiling.",
    keys=2,
    packages=("stable-baselines3",),
)
METHODS = ("defaults", "former", "sb3")


def classic() -> None:
    for env, goal in GOALS.items():
        config = jppo.Config(env=env, total_timesteps=300_000)
        scores = jppo.summarize(
            jppo.run_sweep(config, seeds=SEEDS, progress=False), last=0.1
        ).scores
        CLASSIC.add(env, goal, median(scores))


def applied() -> None:
    for task in (x for x in TASKS.values() if hasattr(x.env, "rule")):
        config, trained, played = jppo.Config(total_timesteps=task.steps), [], []
        for seed in range(SEEDS):
            result = jppo.run(config, seed, env=task.env, progress=False)
            trained.append(jppo.summarize(result, last=0.1).scores[0] / task.good)
            found = jppo.evaluate(result, 256, env=task.env, greedy=True)
            played.append(found.mean_return / task.good)
        APPLIED.add(task.name, *(round(100 * np.median(x)) for x in (trained, played)))


def set_aside() -> None:
    import pandas as pd

    from benchmarks.untuned import sb3

    with tempfile.TemporaryDirectory() as out:
        runs = study({"defaults": {}, "former": PINNED}, SET_ASIDE, range(SEEDS), Path(out))
    by_budget("all", runs)
    scores = {x["method"]: x["scores"] for x in compared(runs).rows}
    theirs = [sb3.train(x, seed) for x in SET_ASIDE if sb3.can_run(x) for seed in range(SEEDS)]
    runs = pd.concat([runs, *theirs])[theirs[0].columns]
    runs = runs[runs["env"].isin(runs[runs["method"] == "sb3"]["env"])]
    by_budget("Stable-Baselines3's", runs)
    scores = {x["method"]: x["scores"] for x in compared(runs).rows} | scores
    for task in SET_ASIDE:
        means = (scores[x].get(task.name, {}).get("mean") for x in METHODS)
        SET_ASIDE_SCORES.add(task.name, task.steps, *means)


def by_budget(tasks: str, runs: Any) -> None:
    """The IQM of runs that are cut at a part of their steps, and at some seconds of training."""
    part = runs["step"] / runs.groupby("run")["step"].transform("max")
    is_first = ~runs["run"].duplicated()
    cuts = {f"{x:.0%} of the steps": part <= x for x in (0.25, 0.5, 1)}
    for name, kept in (cuts | {f"{x} s": runs["seconds"] <= x for x in (3, 10, 30)}).items():
        rows = compared(runs[kept | is_first]).rows
        cells = {x["method"]: interval(x["iqm"], x["low"], x["high"]) for x in rows}
        BUDGETS.add(tasks, name, *map(cells.get, METHODS))


def main() -> None:
    parts = {x.__name__: x for x in (classic, applied, set_aside)}
    args = make_parser(__doc__, parts).parse_args()
    jppo.setup()
    for name in args.names:
        parts[name]()


if __name__ == "__main__":
    main()
