"""The presets against the best scores that others have published, within the same steps.

They were tuned on seeds from 100 on, and these count from 0. Each run's figures are added to a
file, and one that is there is not run again. The exit status is 1 on a miss.
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jppo
from benchmarks.options import make_parser
from benchmarks.published import BEST
from benchmarks.results import Table, mean

TABLE = Table(
    "best_scores",
    "Task | To pass | jppo | Verdict | Seeds | Training return, last 5% | Steps",
    "Means over the seeds of PPO under each task's preset.",
    packages=("gymnax", "pgx", "envpool"),
)

# The flat indices of each line of four cells, on a board of 6 rows and 7 columns.
LINES = np.array(
    [
        [(row + i * down) * 7 + column + i * right for i in range(4)]
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
        for row in range(6 - 3 * down)
        for column in range(7)
        if 0 <= column + 3 * right < 7
    ]
)


def win_or_block(obs: Any, mask: jax.Array, key: jax.Array) -> jax.Array:
    """In connect four: win if you can, else block, else any legal column."""
    stones = obs["observation"].reshape(42, 2)
    lowest_free = (5 - obs["observation"].sum(axis=(0, 2))) * 7 + jnp.arange(7)
    after = stones[None] | (jnp.arange(42) == lowest_free[:, None])[..., None]
    wins, blocks = after[:, LINES].all(axis=2).any(axis=1).T
    return jnp.where(mask, 4 * wins + 2 * blocks + jax.random.uniform(key, (7,)), -1).argmax()


def measure(task: str, seed: int, scale: float) -> dict[str, Any]:
    """`scores` has one for each evaluation, or else just the last."""
    config, options = jppo.Config.preset(task), dict[str, Any]()
    config = config.replace(
        total_timesteps=max(config.batch_size, int(scale * config.total_timesteps))
    )
    if is_robot := task.startswith("gymnasium/"):
        config = config.replace(env=f"envpool/{task.removeprefix('gymnasium/')[:-1]}4")
        options = {"eval_every": 100_000, "eval_episodes": 10, "eval_greedy": False}
    elif is_game := task == "pgx/connect_four":
        options = {"eval_every": config.total_timesteps}
    start = time.perf_counter()
    result = jppo.run(config, seed, progress=False, **options)
    found, metrics = {"seconds": round(time.perf_counter() - start)}, result.metrics
    last = math.ceil(len(metrics["episodes"]) / 20)
    returns, counts = (metrics[name][-last:] for name in ("episode_return", "episodes"))
    trained = float(np.nansum(returns * counts) / counts.sum())
    if is_robot:
        scores = metrics["eval_return"][~np.isnan(metrics["eval_return"])].tolist()
        return found | {"scores": scores, "training": trained}
    if is_game:
        games = jppo.evaluate(result, 2000, greedy=True, opponent=win_or_block)
        return found | {"scores": [100 * float(games.rates()["win_rate"])]}
    greedy = float(jppo.evaluate(result, 128, greedy=True).mean_return)
    return found | {"scores": [greedy], "training": trained}


def report(task: str, runs: list[dict[str, Any]]) -> bool:
    """The score is the best evaluation of the mean over the seeds."""
    scores = np.array([run["scores"] for run in runs])
    best = scores[:, scores.mean(axis=0).argmax()]
    is_met, seeds = bool(best.mean() > BEST[task]), [run["seed"] for run in runs]
    training = np.mean([run["training"] for run in runs]) if "training" in runs[0] else None
    verdict, steps = "passed" if is_met else "missed", jppo.Config.preset(task).total_timesteps
    TABLE.add(task, BEST[task], mean(best), verdict, seeds, training, steps)
    return is_met


def main() -> int:
    parser = make_parser(__doc__, BEST)
    parser.add_argument("--seeds", type=int, nargs="+", default=[*range(5)])
    parser.add_argument("--scale", type=float, default=1, help="of the steps")
    parser.add_argument("--out", type=Path, help="a file of JSON lines to keep the runs in")
    args = parser.parse_args()
    jppo.setup()
    lines = args.out.read_text().splitlines() if args.out and args.out.exists() else []
    runs, met = {(x["task"], x["seed"]): x for x in map(json.loads, lines)}, []
    for task in args.names:
        for seed in (seed for seed in args.seeds if (task, seed) not in runs):
            runs[task, seed] = {"task": task, "seed": seed} | measure(task, seed, args.scale)
            if args.out:
                with args.out.open("a") as file:
                    print(json.dumps(runs[task, seed]), file=file)
        met.append(report(task, [runs[task, seed] for seed in args.seeds]))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
