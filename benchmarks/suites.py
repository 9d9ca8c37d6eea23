"""One task of each suite, under its preset: the score before and after, the steps and the time.

Before and after are the training returns of the first episodes to end, and of those in the last 5%
of the run. Greedy is the mean of 32 further episodes. The exit status is 1 on a miss.
"""

import math
import sys
import time

import numpy as np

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
    ended = result.metrics["episodes"] > 0
    returns, counts = (result.metrics[name][ended] for name in ("episode_return", "episodes"))
    last = math.ceil(len(returns) / 20)
    after = np.average(returns[-last:], weights=counts[-last:])
    print(
        f"{env:<38}{returns[0]:8.4g} to {after:.4g} (goal {goal}: "
        f"{'met' if after >= goal else 'MISSED'}), greedy "
        f"{jppo.evaluate(result, 32, greedy=True).mean_return:.4g}"
        f" | {config.actual_timesteps:,} steps in {times[-1] - times[0]:.1f} s, "
        f"after {times[0] - start:.0f} s to start",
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
