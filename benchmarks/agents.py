"""The presets for several agents, against their goals.

The presets were tuned on seeds from 100 on, and these count from 0. A time is that of the first
seed's training, with compiling. The exit status is 1 on a miss.
"""

import argparse
import ast
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jppo
from benchmarks import solvers
from benchmarks.options import make_parser

EPISODES = 256


def preset(name: str, args: argparse.Namespace, **fields: Any) -> jppo.Config:
    config = jppo.Config.preset(name, **fields | args.set)
    steps = max(config.batch_size, int(args.scale * config.total_timesteps))
    return config.replace(total_timesteps=steps)


def runs(config: jppo.Config, args: argparse.Namespace, **options: Any) -> Iterator[Any]:
    for seed in args.seeds:
        start = time.perf_counter()
        result = jppo.run(config, seed, progress=False, **options)
        if seed == args.seeds[0]:
            seconds = time.perf_counter() - start
            print(f"{config.env}: {config.actual_timesteps:,} steps in {seconds:.0f} s")
        print(f"  seed {seed}: ", end="")
        yield result


def tic_tac_toe(args: argparse.Namespace) -> bool:
    lost = 0
    for result in runs(preset("pgx/tic_tac_toe", args), args):
        cells = []
        for perfect in (True, False):
            counts = [
                solvers.lost_games(lambda obs, x=result: x.policy.act(obs)[0], seat, perfect)
                for seat in (0, 1)
            ]
            lost += perfect * sum(n for n, _ in counts)
            shown = " and ".join(f"{n} of {played}" for n, played in counts)
            cells.append(f"{shown} games to {'a perfect' if perfect else 'any'} player")
        print("in the two seats it loses", "; ".join(cells), flush=True)
    return verdict("No game lost to a perfect player", lost == 0)


def kuhn_poker(args: argparse.Namespace) -> bool:
    config, found = preset("pgx/kuhn_poker", args), []
    ppo = jppo.make_ppo(config)
    for result in runs(config, args):

        def chances(obs: solvers.Observation, state: Any = result.state) -> np.ndarray:
            drawn = ppo.act(state, jax.tree.map(lambda x: x[None], obs), jax.random.key(0))
            chance = np.exp(float(drawn.log_prob[0]))
            return np.where(np.arange(2) == int(drawn.action[0]), chance, 1 - chance)

        found.append(solvers.exploitability(chances))
        print(
            f"exploitability {found[-1]:.4f}, value {solvers.kuhn_value(chances):.4f}", flush=True
        )
    return verdict("An exploitability of at most 0.03", max(found) <= 0.03)


def returns_of(config: jppo.Config, args: argparse.Namespace) -> tuple[list[float], Any]:
    """Each seed's mean over sampled episodes, and the episodes of an untrained policy."""
    found = []
    for result in runs(config, args):
        sampled, greedy = (jppo.evaluate(result, EPISODES, greedy=x) for x in (False, True))
        found.append(float(sampled.mean_return))
        print(f"return {found[-1]:.3g}, and greedy {greedy.mean_return:.3g}", flush=True)
    ppo = jppo.make_ppo(config)
    random = jppo.evaluate(ppo.policy(ppo.init(jax.random.key(0))), EPISODES, greedy=False)
    print(f"  random play: {random.mean_return:.3g}, with a std of {np.std(random.returns):.2g}")
    return found, random


def overcooked(args: argparse.Namespace) -> bool:
    config = preset("jaxmarl/overcooked", args, env_kwargs={"layout": "cramped_room"})
    found, _ = returns_of(config, args)
    return verdict("200 within 5M steps", min(found) >= 200 and config.actual_timesteps <= 5e6)


def above_random(config: jppo.Config, args: argparse.Namespace) -> bool:
    found, random = returns_of(config, args)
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
    "spread_ippo": lambda args: above_random(preset(SPREAD, args), args),
    "spread_mappo": lambda args: above_random(preset(SPREAD, args, central_critic=True), args),
    "smax": lambda args: above_random(
        preset("jaxmarl/HeuristicEnemySMAX", args, env_kwargs={"scenario": "3m"}), args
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
