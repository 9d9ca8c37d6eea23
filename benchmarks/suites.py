"""One task of each suite, under its preset: the score before and after, the steps and the time.

The exit status is 1 on a miss.
"""

import math
import sys
import time

import numpy as np

import jppo
from benchmarks.options import make_parser
from benchmarks.results import Table

TABLE = Table(
    "suites",
    "Task | First return | Training return, last 5% | Greedy, 32 episodes | Steps | Training, s"
    " | Compiling, s",
    "One seed of each preset. Compiling includes the suite's imports.",
)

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
    greedy = jppo.evaluate(result, 32, greedy=True).mean_return
    seconds = round(times[-1] - times[0]), round(times[0] - start)
    TABLE.add(env, returns[0], after, greedy, config.actual_timesteps, *seconds)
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
