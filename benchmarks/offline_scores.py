"""What the offline learners reach with their defaults, on data that jppo records, over 4 seeds.

The expert is PPO's default run. Mixed data is what that run's policy does after several shares of
its training, with the same number of episodes for each. All data is sampled, and all scores are the
mean return of 100 greedy episodes. The exit status is 1 if a claim fails.
"""

import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jppo
from benchmarks.options import make_parser
from benchmarks.workloads import PINNED

SEEDS = range(4)
EXPERT_STEPS = {"CartPole-v1": 200_000, "Pendulum-v1": 1_000_000}
# The shares of the expert's training at which mixed data is recorded. It learns CartPole early.
STAGES = {"CartPole-v1": (0, 0.01, 0.02, 0.04, 0.08), "Pendulum-v1": (0, 0.1, 0.2, 0.3, 1)}


def policies(env: str) -> dict[float, Any]:
    """The policy at each stage of one run, and at its end."""
    ppo = jppo.make_ppo({"env": env, "total_timesteps": EXPERT_STEPS[env]})
    state, found, done = ppo.init(jax.random.key(100)), {}, 0
    for share in (*STAGES[env], 1):
        for _ in range(done, done := round(share * ppo.config.num_updates)):
            state, _ = ppo.train_step(state)
        found[share] = ppo.policy(state)
    return found


def mixed(env: str, stages: dict[float, Any]) -> jppo.Dataset:
    return jppo.load_dataset(
        [jppo.record(stages[s], 40, seed=i) for i, s in enumerate(STAGES[env])]
    )


def score(policy: Any, greedy: bool = True) -> float:
    return float(jppo.evaluate(policy, greedy=greedy, seed=1000).mean_return)


def scores(config: jppo.OfflineConfig, data: jppo.Dataset) -> np.ndarray:
    env, algorithm = config.env, config.algorithm
    found = np.array([score(jppo.run_offline(config, data, s, progress=False)) for s in SEEDS])
    logged = data.rewards.sum() / data.ended.sum()
    print(
        f"{env} {algorithm:<6} on {len(data):,} rows of return {logged:.1f}: {_shown(found)}",
        flush=True,
    )
    return found


def recovers(env: str, stages: dict[float, Any]) -> bool:
    random, expert = (score(stages[s], greedy=bool(s)) for s in (0, 1))
    cloned = scores(jppo.OfflineConfig(env=env), jppo.record(stages[1], 50))
    share = (cloned.mean() - random) / (expert - random)
    print(f"{env} random {random:.1f}, expert {expert:.1f}: bc recovers {share:.1%}")
    return share >= 0.9


def beats_cloning(algorithm: str, env: str, stages: dict[float, Any]) -> bool:
    """`bc` gets the other's network and number of steps."""
    data, config = mixed(env, stages), jppo.OfflineConfig(algorithm=algorithm, env=env)
    same = {
        name: getattr(config, name) for name in ("gradient_steps", "hidden_sizes", "activation")
    }
    return scores(jppo.OfflineConfig(env=env, **same), data).mean() < scores(config, data).mean()


def starts_ppo(env: str, goal: float, stages: dict[float, Any]) -> bool:
    """The steps until an evaluation reaches `goal`, from a clone and from scratch."""
    config = jppo.Config(
        env=env, total_timesteps=EXPERT_STEPS[env], **PINNED | {"normalize_obs": True}
    )
    options = {
        "eval_every": 4096,
        "eval_greedy": True,
        "progress": False,
        "callback": lambda row: row.get("eval_return", -np.inf) >= goal,
    }
    data, steps = mixed(env, stages), {"bc": [], "scratch": []}
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as clone:
            jppo.run_offline({"env": env}, data, seed, clone, progress=False)
            for name, source in (("bc", clone), ("scratch", None)):
                steps[name].append(
                    int(jppo.run(config, seed, init_from=source, **options).state.learner.steps)
                )
    for name, each in steps.items():
        print(f"{env} PPO from {name}, steps to {goal}: {_shown(each)}", flush=True)
    return np.mean(steps["bc"]) < np.mean(steps["scratch"])


def _shown(values: Sequence[float]) -> str:
    return f"mean {np.mean(values):,.1f}, seeds {' '.join(f'{x:,.0f}' for x in values)}"


def main() -> int:
    args = make_parser(__doc__, EXPERT_STEPS).parse_args()
    jppo.setup()
    held = []
    for env in args.names:
        stages = policies(env)
        better, goal = ("awr", 475) if env == "CartPole-v1" else ("td3bc", -200)
        held += [
            recovers(env, stages),
            beats_cloning(better, env, stages),
            starts_ppo(env, goal, stages),
        ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
