"""How often `diagnose` names the cause of a broken run, and how often it faults a sound one.

Each broken run that gets a finding is trained again as the first finding advises.
"""

import argparse
import collections
from typing import Any

import numpy as np

import jppo
from benchmarks.results import Table
from benchmarks.untuned.tasks import SET_ASIDE, TASKS, TUNING, Task
from benchmarks.untuned.units import OtherUnits

TABLE = Table(
    "diagnosis",
    "What | Count | Out of",
    "Runs are broken in 12 ways, on tasks that set none of the thresholds, with 4 seeds for each. "
    "A run is sound if it has the defaults and gets 70% of the way from poor to good.",
)
Kind = tuple[dict[str, Any], tuple[str, ...], tuple[str, ...]]
# For the finding that each kind should get: its fields, and tuning tasks and others to break so.
BROKEN: dict[str, Kind] = {
    "learning_rate_too_high": ({"learning_rate": 0.3}, ("Battery",), ("Acrobot-v1", "Tickets")),
    "learning_rate_too_low": ({"learning_rate": 3e-6}, ("Battery",), ("Acrobot-v1", "Tickets")),
    "entropy_collapsed": ({"init_std": 0.005}, ("Pendulum-v1",), ("Swimmer-misc",)),
    "entropy_too_high": ({"entropy_coef": 2}, ("Battery",), ("Acrobot-v1", "Reservoir")),
    "critic_explains_nothing": ({"value_coef": 0}, ("Battery",), ("Acrobot-v1", "Reservoir")),
    "no_reward": ({"units": {"pay": 0.0}}, ("Battery",), ("Tickets",)),
    "episodes_never_end": (
        {"env_kwargs": {"max_steps_in_episode": 10**9}},
        ("Reacher-misc",),
        ("Swimmer-misc",),
    ),
    "horizon_too_short": ({"gamma": 0.5}, ("CartPole-v1",), ("Acrobot-v1",)),
    "actions_saturated": ({"init_std": 30}, ("Pendulum-v1",), ("Swimmer-misc",)),
    "observations_saturated": ({"normalize_obs": False}, ("Battery",), ("Tickets", "Reservoir")),
    "collapse_after_peak": (
        {"learning_rate": 0.3, "schedules": {"learning_rate": [[0, 0.01], [0.6, 0.01], [0.7, 1]]}},
        ("CartPole-v1",),
        ("Acrobot-v1",),
    ),
    "still_improving": ({"total_timesteps": 14_000}, ("CartPole-v1",), ("Tickets", "Reservoir")),
}


def train(task: Task, seeds: range, fields: dict[str, Any]) -> tuple[np.ndarray, list[list[Any]]]:
    """Each seed's share of the way from poor to good, and its findings."""
    fields, env = task.setting | fields, None if isinstance(task.env, str) else task.env
    if units := fields.pop("units", None):
        env, fields["env_kwargs"] = OtherUnits(env), units
    fields |= {} if env is None else {"env": None}
    if task.is_python:
        results = [jppo.run(fields, seed, env=env, progress=False) for seed in seeds]
        found = [jppo.diagnose(x) for x in results]
    else:
        results = [jppo.run_sweep(fields, seeds=seeds, env=env, progress=False)]
        every = jppo.diagnose(results[0])
        found = [[x for x in every if x.run == i] for i in range(len(seeds))]
    scores = np.concatenate([jppo.summarize(x, last=0.1).scores for x in results])
    return (scores - task.poor) / (task.good - task.poor), found


def sound(tasks: tuple[Task, ...], seeds: range) -> None:
    counts = collections.Counter[bool]()
    for task in tasks:
        shares, found = train(task, seeds, {})
        counts.update(bool(x) for share, x in zip(shares, found, strict=True) if share >= 0.7)
        faulted = [f"{y:.2f} {x[0].name}" for y, x in zip(shares, found, strict=True) if x]
        print(f"{task.name:<26} {np.sum(shares >= 0.7)} sound", *faulted, sep="; ", flush=True)
    TABLE.add("sound runs with a finding", counts[True], counts.total())
    config = jppo.Config(env="CartPole-v1", total_timesteps=60_000)
    found = jppo.diagnose(jppo.run_sweep(config, seeds=96, progress=False))
    TABLE.add("runs of CartPole at 60,000 steps with a finding", len({x.run for x in found}), 96)


def broken(is_set_aside: bool, seeds: range) -> None:
    hits, gains = collections.defaultdict(list), 0
    for kind, (fields, *names) in BROKEN.items():
        for task in (TASKS[name] for name in names[is_set_aside]):
            shares, found = train(task, seeds, fields)
            hits[kind] += (named := [kind in [x.name for x in findings] for findings in found])
            line = f"{kind:<24} {task.name:<14} named in {sum(named)} of {len(seeds)}"
            if first := next((findings[0] for findings in found if findings), None):
                after, _ = train(task, seeds, fields | {first.field: first.value})
                line += f", from {shares.mean():.2f} to {after.mean():.2f} by {first.field}"
                gains += after.mean() > shares.mean()
            print(line, sorted({x.name for each in found for x in each} - {kind}), flush=True)
    every = np.concatenate([*hits.values()])
    TABLE.add("broken runs whose cause is named", every.sum(), len(every))
    most = sum(np.mean(x) > 0.5 for x in hits.values())
    TABLE.add("kinds that are named in most of their runs", most, len(hits))
    TABLE.add("cases in which the first advice raises the score", gains, len(every) // len(seeds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["sound", "broken"])
    parser.add_argument("--tuning", action="store_true", help="on the tasks of the thresholds")
    parser.add_argument("--seeds", type=int, default=4)
    args = parser.parse_args()
    jppo.setup()
    seeds = range(100 * args.tuning, 100 * args.tuning + args.seeds)
    if args.what == "sound":
        sound(TUNING if args.tuning else SET_ASIDE, seeds)
    else:
        broken(not args.tuning, seeds)


if __name__ == "__main__":
    main()
