"""Policies that transfer: to other masses, and to a student without velocities.

A score is the mean return of greedy episodes. The settings were chosen on seeds from 100 on, and
these count from 0. The exit status is 1 on a miss.
"""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jppo
from benchmarks.options import make_parser
from benchmarks.results import Table

POLE = "brax/inverted_pendulum"
# Factors on every mass. The randomized policy trains on the whole range.
EDGES = np.array([0.5, 2, 8, 16, 32])
EPISODES = 256
MASSES = Table(
    "masses",
    " | ".join(
        ["Policy", *(f"Masses times {a:g} to {b:g}" for a, b in pairwise(EDGES)), "Seconds"]
    ),
    "The inverted pendulum for 600k steps, with the nominal masses or with all of these. A cell "
    "has the greedy mean of 3 seeds, and then the worst seed's.",
    packages=("brax",),
)
STUDENTS = Table(
    "students",
    "Policy | Returns | % of the teacher's gain | Seconds",
    "Students that see no velocities are distilled in the same task. The gain is over random play.",
    packages=("brax",),
)


def any_mass(key: jax.Array, model: Any, progress: jax.Array) -> Any:
    factor = jnp.exp(jax.random.uniform(key, minval=np.log(EDGES[0]), maxval=np.log(EDGES[-1])))
    inertia = model.link.inertia
    return model.tree_replace(
        {"link.inertia.mass": factor * inertia.mass, "link.inertia.i": factor * inertia.i}
    )


def scaled(config: jppo.Config, scale: float) -> jppo.Config:
    steps = max(config.batch_size, int(scale * config.total_timesteps))
    return config.replace(total_timesteps=steps)


def trained(train: Callable[..., Any], seed: int) -> tuple[Any, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(train(jax.random.key(seed)))
    return result, time.perf_counter() - start


def masses(seeds: Sequence[int], scale: float) -> bool:
    config = scaled(jppo.Config.preset(POLE, total_timesteps=600_000), scale)
    nominal_mass, worst = jppo.make_ppo(config).env_params.link.inertia.mass[0], {}
    for name, randomize in {"nominal": None, "randomized": any_mass}.items():
        train, rows, seconds = jppo.make_train(config, randomize=randomize), [], []
        for seed in seeds:
            result, taken = trained(train, seed)
            found = jppo.evaluate(result, EPISODES, greedy=True, randomize=any_mass)
            factors = found.env_params["link.inertia.mass"][:, 0] / nominal_mass
            bins = np.digitize(factors, EDGES[1:-1])
            rows.append([found.returns[bins == i].mean() for i in range(len(EDGES) - 1)])
            seconds.append(taken)
        means, least = np.mean(rows, axis=0), np.min(rows, axis=0)
        MASSES.add(name, *np.transpose([means, least]), round(min(seconds)))
        worst[name] = means.min()
    is_met = worst["randomized"] >= 900 and worst["nominal"] < 500
    print(f"At least 900 wherever the nominal policy has under 500: {verdict(is_met)}")
    return bool(is_met)


def student(seeds: Sequence[int], scale: float) -> bool:
    config = scaled(jppo.Config.preset(POLE), scale)
    blind = config.replace(actor_obs="0:2")
    students = {"GRU student": blind.replace(memory="gru"), "student without a memory": blind}
    train, scores, seconds = jppo.make_train(config), {}, {}

    def note(name: str, result: Any, taken: float) -> None:
        scores.setdefault(name, []).append(
            float(jppo.evaluate(result, 128, greedy=True).mean_return)
        )
        seconds.setdefault(name, []).append(taken)

    for seed in seeds:
        note("teacher", *(teacher := trained(train, seed)))
        for name, own in students.items():
            algorithm = jppo.algorithms.distill(teacher[0])
            note(name, *trained(jppo.make_train(own, algorithm=algorithm), seed))
    random = random_play(config)
    gains = {name: statistics.mean(found) - random for name, found in scores.items()}
    for name, found in scores.items():
        STUDENTS.add(
            name, found, round(100 * gains[name] / gains["teacher"]), round(min(seconds[name]))
        )
    is_met = gains["GRU student"] >= 0.9 * gains["teacher"] > 0
    print(f"90% of the gain: {verdict(is_met)}")
    return is_met


def random_play(config: jppo.Config) -> float:
    """The return of an untrained policy's samples."""
    ppo = jppo.make_ppo(config.replace(init_std=1))
    policy = ppo.policy(ppo.init(jax.random.key(0)))
    return float(jppo.evaluate(policy, 128, greedy=False).mean_return)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def main() -> int:
    experiments = {"masses": masses, "student": student}
    parser = make_parser(__doc__, experiments)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--scale", type=float, default=1, help="of the steps")
    args = parser.parse_args()
    jppo.setup()
    met = [experiments[name](args.seeds, args.scale) for name in args.names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
