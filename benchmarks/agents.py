"""The presets for several agents, against their goals.

The exit status is 1 on a miss.
"""

import argparse
import ast
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jppo
from benchmarks import solvers
from benchmarks.options import make_parser
from benchmarks.results import Table

EPISODES = 256
TABLE = Table(
    "agents",
    "Task | Figure | For each seed | Random play | Steps | Seconds",
    "The presets on 3 seeds. A return is the mean of 256 sampled episodes, and a time is that of "
    "one run with compiling. Tic-tac-toe is played greedily in both seats, against every sequence "
    "of replies. Kuhn poker's exploitability is exact.",
    packages=("pgx", "jaxmarl"),
)


def preset(name: str, args: argparse.Namespace, **fields: Any) -> jppo.Config:
    config = jppo.Config.preset(name, **fields | args.set)
    steps = max(config.batch_size, int(args.scale * config.total_timesteps))
    return config.replace(total_timesteps=steps)


def measure(
    task: str,
    figure: str,
    config: jppo.Config,
    args: argparse.Namespace,
    judge: Callable[[Any], float],
    random: float | None = None,
) -> list[float]:
    """What `judge` makes of each seed's result."""
    found, seconds = [], []
    for seed in args.seeds:
        start, result = time.perf_counter(), jppo.run(config, seed, progress=False)
        seconds.append(time.perf_counter() - start)
        found.append(float(judge(result)))
    TABLE.add(task, figure, found, random, config.actual_timesteps, round(seconds[0]))
    return found


def tic_tac_toe(args: argparse.Namespace) -> bool:
    def lost(result: Any) -> int:
        games = (
            solvers.lost_games(lambda obs: result.policy.act(obs)[0], i, False) for i in (0, 1)
        )
        return sum(count for count, _ in games)

    found = measure("tic-tac-toe", "lost games", preset("pgx/tic_tac_toe", args), args, lost)
    return verdict("No game lost", not any(found))


def kuhn_poker(args: argparse.Namespace) -> bool:
    ppo = jppo.make_ppo(config := preset("pgx/kuhn_poker", args))

    def exploitability(result: Any) -> float:
        def chances(obs: solvers.Observation) -> np.ndarray:
            drawn = ppo.act(result.state, jax.tree.map(lambda x: x[None], obs), jax.random.key(0))
            chance = np.exp(float(drawn.log_prob[0]))
            return np.where(np.arange(2) == int(drawn.action[0]), chance, 1 - chance)

        return solvers.exploitability(chances)

    found = measure("Kuhn poker", "exploitability", config, args, exploitability)
    return verdict("An exploitability of at most 0.03", max(found) <= 0.03)


def returns_of(task: str, config: jppo.Config, args: argparse.Namespace) -> tuple[list[float], Any]:
    """Each seed's mean, and the episodes of an untrained policy."""

    def score(policy: Any) -> Any:
        return jppo.evaluate(policy, EPISODES, greedy=False)

    ppo = jppo.make_ppo(config)
    random = score(ppo.policy(ppo.init(jax.random.key(0))))
    found = measure(
        task, "return", config, args, lambda x: score(x).mean_return, random.mean_return
    )
    return found, random


def overcooked(args: argparse.Namespace) -> bool:
    config = preset("jaxmarl/overcooked", args, env_kwargs={"layout": "cramped_room"})
    found, _ = returns_of("Overcooked, `cramped_room`", config, args)
    return verdict("200 within 5M steps", min(found) >= 200 and config.actual_timesteps <= 5e6)


def above_random(task: str, name: str, args: argparse.Namespace, **fields: Any) -> bool:
    found, random = returns_of(task, preset(name, args, **fields), args)
    goal = random.mean_return + statistics.pstdev(random.returns.tolist())
    return verdict("Above random play by the std of its episodes", min(found) > goal)


def verdict(goal: str, is_met: Any) -> bool:
    print(f"  {goal}: {'met' if is_met else 'MISSED'}", flush=True)
    return bool(is_met)


SPREAD = "jaxmarl/MPE_simple_spread_v3"
EXPERIMENTS = {
    "tic_tac_toe": tic_tac_toe,
    "kuhn_poker": kuhn_poker,
    "overcooked": overcooked,
    "spread_ippo": lambda args: above_random("`simple_spread`, IPPO", SPREAD, args),
    "spread_mappo": lambda args: above_random(
        "`simple_spread`, MAPPO", SPREAD, args, central_critic=True
    ),
    "smax": lambda args: above_random(
        "SMAX, `3m`", "jaxmarl/HeuristicEnemySMAX", args, env_kwargs={"scenario": "3m"}
    ),
}


def main() -> int:
    parser = make_parser(__doc__, EXPERIMENTS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--scale", type=float, default=1, help="of the steps")
    parser.add_argument("--set", type=ast.literal_eval, default={}, help="fields, as a dict")
    args = parser.parse_args()
    jppo.setup()
    met = [EXPERIMENTS[name](args) for name in args.names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
