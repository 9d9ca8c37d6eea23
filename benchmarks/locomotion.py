"""The presets for Gymnasium's MuJoCo tasks, against the returns that CleanRL has published.

A run's score is the mean training return of the episodes that ended in its last 5%. The presets
were tuned on seeds from 100 on, and these count from 0. The exit status is 1 on a miss.
"""

import math
import statistics
import sys
import time

import numpy as np

import jppo
from benchmarks.options import make_parser
from benchmarks.published import MUJOCO


def final_return(metrics: dict[str, np.ndarray]) -> float:
    last = math.ceil(len(metrics["episodes"]) / 20)
    returns, counts = (metrics[name][-last:] for name in ("episode_return", "episodes"))
    return float(np.nansum(returns * counts) / counts.sum())


def learn(task: str, version: int, seeds: int, scale: float) -> bool:
    config = jppo.Config.preset(f"gymnasium/{task}-v5", env=f"gymnasium/{task}-v{version}")
    config = config.replace(total_timesteps=int(scale * config.total_timesteps))
    scores, seconds = [], []
    for seed in range(seeds):
        start = time.perf_counter()
        result = jppo.run(config, seed, progress=False)
        seconds.append(time.perf_counter() - start)
        scores.append(final_return(result.metrics))
    is_met = statistics.mean(scores) > MUJOCO[task]
    print(
        f"{task}-v{version}: {statistics.mean(scores):.0f} ({', '.join(f'{x:.0f}' for x in scores)}"
        f") against {MUJOCO[task]}: {'met' if is_met else 'MISSED'} | "
        f"{config.actual_timesteps:,} steps in {statistics.median(seconds):.0f} s",
        flush=True,
    )
    return is_met


def main() -> int:
    parser = make_parser(__doc__, MUJOCO)
    parser.add_argument("--version", type=int, choices=(4, 5), default=4, help="CleanRL's is 4")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="of the steps")
    args = parser.parse_args()
    jppo.setup()
    met = [learn(task, args.version, args.seeds, args.scale) for task in args.names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
