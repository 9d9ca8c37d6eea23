"""What the offline learners reach with their defaults, on data that jppo records, over 4 seeds.

The exit status is 1 if a claim fails.
"""

import sys
import tempfile
from typing import Any

import jax
import numpy as np

import jppo
from benchmarks.options import make_parser
from benchmarks.results import Table, mean
from benchmarks.workloads import PINNED

TABLE = Table(
    "offline_scores",
    "Task | What | Figure",
    "The expert is the last policy of one PPO run, and the mixed data is 40 sampled episodes from "
    "each of five stages of that run. Returns are means of 4 seeds and 100 greedy episodes. On "
    "mixed data, `bc` gets the other learner's network and steps.",
    keys=2,
)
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


def scores(config: jppo.OfflineConfig, data: jppo.Dataset, kind: str) -> np.ndarray:
    found = np.array([score(jppo.run_offline(config, data, s, progress=False)) for s in SEEDS])
    TABLE.add(config.env, f"`{config.algorithm}` on {kind} data", found.mean())
    return found


def recovers(env: str, stages: dict[float, Any]) -> bool:
    random, expert = (score(stages[s], greedy=bool(s)) for s in (0, 1))
    cloned = scores(jppo.OfflineConfig(env=env), jppo.record(stages[1], 50), "the expert's")
    TABLE.add(env, "random play, and the expert", [random, expert])
    return (cloned.mean() - random) / (expert - random) >= 0.9


def beats_cloning(algorithm: str, env: str, stages: dict[float, Any]) -> bool:
    """`bc` gets the other's network and number of steps."""
    data, config = mixed(env, stages), jppo.OfflineConfig(algorithm=algorithm, env=env)
    same = {
        name: getattr(config, name) for name in ("gradient_steps", "hidden_sizes", "activation")
    }
    TABLE.add(env, "the mixed data's own return", data.rewards.sum() / data.ended.sum())
    cloned = scores(jppo.OfflineConfig(env=env, **same), data, "the mixed")
    return cloned.mean() < scores(config, data, "the mixed").mean()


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
        TABLE.add(env, f"PPO's steps to {goal}, from {name}", mean(each))
    return np.mean(steps["bc"]) < np.mean(steps["scratch"])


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
