"""The search for the defaults, over the tasks that are not set aside.

`numbers` draws hyperparameters in rounds, each around the best quarter of the one before.
`candidates` tries changes of the method on top of the present defaults.
"""

import argparse
import ast
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optax

import jppo
from benchmarks.results import Table
from benchmarks.untuned.forage import Forage
from benchmarks.untuned.tasks import TASKS, TUNING, Task

# Where the first round draws, on a log scale. For the discounts, that is of their distance from 1.
RANGES = {
    "learning_rate": (1e-3, 1.5e-2),
    "gamma": (0.97, 0.997),
    "gae_lambda": (0.7, 0.97),
    "clip_eps": (0.08, 0.4),
    "entropy_coef": (1e-3, 4e-2),
    "max_grad_norm": (0.2, 10),
    "obs_clip": (3, 10),
}
DISCOUNTS = np.array([name in ("gamma", "gae_lambda") for name in RANGES])
FIRST_SEED = 100
TABLE = Table(
    "defaults_candidates",
    "Change | Score | Time over the first",
    "Means over 10 tasks and 3 seeds, from poor (0) to good (1), at the better of two rates.",
)


def restart_count(agent: Any, rollout: Any, key: Any) -> Any:
    """Ellis et al. (2024): Adam keeps its moments, and counts its steps anew for each rollout."""
    count = 0 * optax.tree.get(agent.opt_state, "count")
    return agent.replace(opt_state=optax.tree.set(agent.opt_state, count=count)), {}


def with_weight_decay(rate: Any) -> Any:
    return optax.adamw(rate, eps=1e-5, weight_decay=0.01)


CANDIDATES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "muon": {"optimizer": "muon"},
    "recompute": {"recompute_advantages": True},
    "restart_count": {"algorithm": jppo.Algorithm(name="restart_count", update=restart_count)},
    "layer_norm": {"layer_norm": True, "activation": "relu"},
    "relu": {"activation": "relu"},
    "8_epochs": {"num_epochs": 8},
    "weight_decay": {"optimizer": with_weight_decay},
}
# These can't tell candidates apart, since nearly every setting solves them.
EASY = ("Catch-bsuite", "FourRooms-misc", "DiscountingChain-bsuite", "Battery", "Pump")


def study(
    methods: Mapping[str, Mapping[str, Any]], tasks: Sequence[Task], seeds: Iterable[int], out: Path
) -> Any:
    """The table of every method's runs in every task."""
    settings = [{"method": k, **x, **task.setting} for task in tasks for k, x in methods.items()]
    for setting in settings:
        if isinstance(setting["env"], Forage):  # whose image is not normalized
            setting.pop("obs_clip", None)
    return jppo.run_experiment({}, settings, seeds=seeds, out=out, progress=False)


def compared(runs: Any, **options: Any) -> Any:
    ranges = {name: (task.poor, task.good) for name, task in TASKS.items()}
    ranges = {name: x for name, x in ranges.items() if name in set(runs["env"])}
    return jppo.compare(runs, by="method", last=0.1, normalize=ranges, **options)


def shares(runs: Any) -> dict[str, dict[str, float]]:
    """For each method and task, how far its mean score is from poor to good, within -0.2 and 1."""

    def share(task: Task, score: float) -> float:
        return float(np.clip(np.nan_to_num((score - task.poor) / (task.good - task.poor)), -0.2, 1))

    rows = compared(runs).rows
    return {
        x["method"]: {k: share(TASKS[k], y["mean"]) for k, y in x["scores"].items()} for x in rows
    }


def report(runs: Any) -> dict[str, float]:
    """Prints the methods, and returns their means, best first. A mean counts every failure."""
    found = shares(runs)
    means = {name: np.mean([*x.values()]) for name, x in found.items()}
    ranked = sorted(found, key=lambda name: -means[name])
    print("mean ", *(f"{name.split('/')[-1]:.5}".ljust(5) for name in found[ranked[0]]))
    for name in ranked:
        print(*(f"{x:5.2f}" for x in (means[name], *found[name].values())), name, flush=True)
    return {name: means[name] for name in ranked}


def numbers(out: Path, rounds: int, size: int, fields: Mapping[str, Any]) -> None:
    bounds = np.transpose([*RANGES.values()])
    low, high = np.log(np.where(DISCOUNTS, 1 - bounds, bounds))
    rng, quick = np.random.default_rng(0), [x for x in TUNING if not x.is_python]
    points = low + (high - low) * rng.random((size, len(RANGES)))
    for i in range(rounds):
        named = {as_text(point): point for point in points}
        methods = {name: {**fields, **as_fields(point)} for name, point in named.items()}
        ranked = [*report(study(methods, quick, [FIRST_SEED + i], out / f"round-{i}"))]
        best = np.array([named[name] for name in ranked[: size // 4]])
        print(f"The middle of the best quarter: {as_fields(best.mean(0))}\n", flush=True)
        points = best.mean(0) + best.std(0, ddof=1) * rng.normal(size=points.shape)


def as_fields(point: np.ndarray) -> dict[str, float]:
    values = np.array([float(f"{x:.2g}") for x in np.exp(point)])
    return dict(zip(RANGES, np.where(DISCOUNTS, 1 - values, values).round(6).tolist(), strict=True))


def as_text(point: np.ndarray) -> str:
    return " ".join(f"{x:g}" for x in as_fields(point).values())


def candidates(out: Path, names: Sequence[str], seeds: int, fields: Mapping[str, Any]) -> None:
    """Each has the default learning rate, and half of it."""
    rate = jppo.Config(**fields).learning_rate
    methods = {
        f"{name} {x:g}": {**fields, **CANDIDATES[name], "learning_rate": x}
        for name in names
        for x in (rate, rate / 2)
    }
    tasks = [x for x in TUNING if not x.is_python and x.name not in EASY]
    runs = study(methods, tasks, range(2 * FIRST_SEED, 2 * FIRST_SEED + seeds), out / "candidates")
    means = report(runs)
    seconds = runs.groupby(["method", "run"])["seconds"].max().groupby("method").sum()
    best = {name: next(x for x in means if x.split()[0] == name) for name in names}
    for name, method in best.items():
        TABLE.add(
            name, round(means[method], 2), round(seconds[method] / seconds[best[names[0]]], 1)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["numbers", "candidates"])
    parser.add_argument("names", nargs="*", help=", ".join(CANDIDATES))
    parser.add_argument("--out", type=Path, default=Path("runs/untuned"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=int, default=32, help="the settings of a round")
    parser.add_argument("--seeds", type=int, default=3, help="those of each candidate")
    parser.add_argument("--set", type=ast.literal_eval, default={}, help="fields, as a dict")
    args = parser.parse_args()
    jppo.setup()
    if args.what == "numbers":
        numbers(args.out, args.rounds, args.size, args.set)
    else:
        candidates(args.out, args.names or [*CANDIDATES], args.seeds, args.set)


if __name__ == "__main__":
    main()
