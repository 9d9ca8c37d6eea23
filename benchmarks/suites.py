"""One task of each suite, under its preset: the score before and after, the steps and the time.

Before is the training return of the first episodes to end. After is the mean of 32 greedy episodes.
The exit status is 1 if a task misses its goal.
"""

import sys
import time

import jppo
from benchmarks.options import make_parser

# Each suite's task, and the score that counts as having learned it.
TASKS = {
    "brax": ("brax/inverted_pendulum", 950),
    "playground": ("playground/CartpoleBalance", 900),
    "jumanji": ("jumanji/Snake-v1", 5),
    "pgx": ("pgx/2048", 2000),
    "navix": ("navix/Navix-Empty-Random-6x6-v0", 0.9),
    "craftax": ("craftax/Craftax-Classic-Symbolic-v1", 2.5),
    "gymnasium": ("gymnasium/LunarLander-v3", 200),
    "envpool": ("envpool/Acrobot-v1", -100),
}


def learn(name: str, seed: int) -> bool:
    env, goal = TASKS[name]
    config, start, times = jppo.Config.preset(env), time.perf_counter(), []
    result = jppo.run(
        config, seed, progress=False, callback=lambda _: times.append(time.perf_counter())
    )
    after = jppo.evaluate(result, 32).mean_return
    before = result.metrics["episode_return"][result.metrics["episodes"] > 0][0]
    print(
        f"{env:<38} {before:8.4g} -> {after:8.4g} (goal {goal}: {'met' if after >= goal else 'MISSED'}) | "
        f"{config.actual_timesteps:>9,} steps in {times[-1] - times[0]:5.1f} s, after {times[0] - start:.0f} s to start",
        flush=True,
    )
    return bool(after >= goal)


def main() -> int:
    parser = make_parser(__doc__, TASKS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    jppo.setup()
    met = [learn(name, args.seed) for name in args.names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
