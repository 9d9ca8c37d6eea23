"""What each memory learns: the mean training return over the last 5% of a run, for several seeds.

Fields that a task does not name have their defaults. The exit status is 1 if a task misses.
"""

import argparse
import ast
import sys
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import jppo
from benchmarks.results import Table, mean

TABLE = Table(
    "memories",
    "Task | `memory` | Return | Verdict",
    "Means of 4 seeds under the defaults. The chain is MemoryChain-bsuite for 50k steps, with a "
    "goal of 0.9, and blind is CartPole without velocities for 250k, with a goal of 450. Both must "
    "stay out of reach without a memory.",
    keys=2,
)
MEMORIES = ("none", "stack", "gru", "lstm", "mingru", "transformer")


@dataclass(frozen=True)
class Task:
    """`goal` is the score to reach, or if not `solvable` the one that must stay out of reach."""

    fields: dict[str, Any]
    goal: float
    seeds: int
    solvable: bool = True
    hide_velocities: bool = False


TASKS = {}
for memory in MEMORIES:
    chain = {"env": "MemoryChain-bsuite", "memory": memory, "total_timesteps": 50_000}
    TASKS[f"chain-{memory}"] = Task(chain, 0.9, 4, memory != "none")
for memory in MEMORIES:
    blind = {"memory": memory, "total_timesteps": 250_000}
    TASKS[f"blind-{memory}"] = Task(blind, 450, 4, memory != "none", hide_velocities=True)


def cartpole_without_velocities() -> Any:
    from gymnax.environments import spaces
    from gymnax.environments.classic_control import CartPole

    class Positions(CartPole):
        def get_obs(self, state: Any, params: Any = None, key: Any = None) -> jax.Array:
            return super().get_obs(state)[::2]

        def observation_space(self, params: Any) -> spaces.Box:
            return spaces.Box(-np.inf, np.inf, (2,))

    return Positions()


def scores(task: Task, first_seed: int, changes: dict[str, Any]) -> np.ndarray:
    config = task.fields | changes
    env = cartpole_without_velocities() if task.hide_velocities else None
    plan = jppo.plan_sweep(config, seeds=range(first_seed, first_seed + task.seeds))
    return jppo.summarize(jax.jit(jppo.make_sweep(config, env=env))(plan.keys)).scores


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"prefixes of {', '.join(TASKS)}; default all")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--set", type=ast.literal_eval, default={}, help="fields, as a dict")
    args = parser.parse_args()
    names = [name for name in TASKS if name.startswith(tuple(args.tasks) or "")]
    if not names:
        parser.error(f"no such task; choose from {', '.join(TASKS)}")

    jppo.setup()
    all_met = True
    for name in names:
        task = TASKS[name]
        each = scores(task, args.first_seed, args.set)
        met = (np.mean(each) >= task.goal) == task.solvable
        all_met &= met
        TABLE.add(*name.split("-"), mean(each), "met" if met else "missed")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
