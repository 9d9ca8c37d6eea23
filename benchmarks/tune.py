"""Search the floats of a preset with sweeps, and print the best as TOML.

Each round is one sweep of random settings, drawn around the best so far. The sizes stay as the
preset and `--set` have them, since each choice of those is another program. A setting's score is
the mean of its mean and its worst seed. All seeds are 100 or more; `scores` reports on others.
"""

import argparse
import ast
from typing import Any

import jax
import numpy as np

import jppo
from benchmarks.published import CLASSIC

# Searched on a log scale. For the two discounts, that is of their distance from 1.
RANGES = {
    "learning_rate": (2e-3, 5e-2),
    "gamma": (0.002, 0.1),
    "gae_lambda": (0.01, 0.4),
    "clip_eps": (0.05, 0.4),
    "entropy_coef": (1e-4, 1e-1),
    "init_std": (0.3, 3),
}
_ELITE = 5


def as_setting(point: np.ndarray) -> dict[str, float]:
    values = {name: float(f"{x:.2g}") for name, x in zip(RANGES, np.exp(point), strict=False)}
    return values | {name: round(1 - values[name], 5) for name in ("gamma", "gae_lambda")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("--set", type=ast.literal_eval, default={}, help="fields, as a dict")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--settings", type=int, default=16, help="in each round")
    parser.add_argument("--seeds", type=int, default=3, help="for each setting")
    args = parser.parse_args()
    jppo.setup()
    config = jppo.Config.preset(args.env, **args.set)
    ppo, sweep = jppo.make_ppo(config), jax.jit(jppo.make_sweep(config))
    is_continuous = "log_std" in jax.eval_shape(ppo.init, jax.random.key(0)).learner.params

    def score(settings: list[dict[str, Any]], first_seed: int) -> np.ndarray:
        plan = jppo.plan_sweep(config, settings, seeds=range(first_seed, first_seed + args.seeds))
        result = sweep(plan.keys, plan.hyperparams)
        scores = jppo.summarize(result).scores
        if args.env in CLASSIC:
            policies = jax.device_get(ppo.policy(result.state))
            each = (jax.tree.map(lambda x, i=i: x[i], policies) for i in range(len(scores)))
            scores = np.array(
                [jppo.evaluate(policy, 32, greedy=True).mean_return for policy in each]
            )
        scores = np.nan_to_num(scores, nan=-np.inf).reshape(len(settings), args.seeds)
        return (scores.mean(axis=1) + scores.min(axis=1)) / 2

    rng, tried = np.random.default_rng(0), []
    low, high = np.log([*RANGES.values()][: None if is_continuous else -1]).T
    points = rng.uniform(low, high, (args.settings, len(low)))
    for i in range(args.rounds):
        tried += zip(score([*map(as_setting, points)], 100 + i * args.seeds), points, strict=True)
        tried.sort(key=lambda pair: -pair[0])
        elite = np.array([point for _, point in tried[:_ELITE]])
        print(
            f"# round {i + 1}: the best score {', '.join(f'{s:.4g}' for s, _ in tried[:_ELITE])}",
            flush=True,
        )
        spread = elite.std(axis=0) + 0.05 * (high - low)
        points = np.clip(
            rng.normal(elite.mean(axis=0), spread, points.shape), low - 0.7, high + 0.3
        )
    print(
        *(f"{name} = {value}" for name, value in as_setting(elite.mean(axis=0)).items()), sep="\n"
    )


if __name__ == "__main__":
    main()
