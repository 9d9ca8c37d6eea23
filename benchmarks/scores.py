"""Seconds to a score: jppo's presets, the peers' published settings, and Rejax under ours."""

import math
import statistics
import sys
from typing import Any

import jppo
from benchmarks import published
from benchmarks.options import make_parser
from benchmarks.results import Table
from benchmarks.workers import REJAX_PYTHON, Worker

GOALS = published.CLASSIC
RACERS = {
    "jppo": "jppo",
    "rejax-ours": "Rejax, jppo's settings",
    "rejax": "Rejax",
    "sb3": "Stable-Baselines3",
}
TABLE = Table(
    "seconds",
    "Task and goal | Library | Training, s | With compiling | Seeds that get there",
    "jppo's presets and the peers' published settings. A time is the median over the seeds until "
    "the first of about 32 untimed evaluations reaches the goal. An evaluation is 100 greedy "
    "episodes, or 20 for Stable-Baselines3.",
    keys=2,
    packages=("stable-baselines3",),
)


def as_rejax(config: jppo.Config) -> dict[str, Any]:
    """What Rejax can take of a config. It always clips its value loss, and has separate torsos."""
    same = (
        *("total_timesteps", "num_envs", "num_steps", "num_epochs", "num_minibatches", "anneal_lr"),
        *(
            "learning_rate",
            "max_grad_norm",
            "gamma",
            "gae_lambda",
            "clip_eps",
            "activation",
        ),
    )
    return {name: getattr(config, name) for name in same} | {
        "init_std": config.init_std or 1.0,
        "ent_coef": config.entropy_coef,
        "vf_coef": config.value_coef,
        "hidden_layer_sizes": config.hidden_sizes,
        "normalize_observations": config.normalize_obs,
        "normalize_rewards": config.normalize_reward,
        "reward_normalization_discount": config.gamma,
    }


def race(racer: str, env: str, seeds: int | None) -> dict[str, Any]:
    """The racer's curves."""
    ours = as_rejax(jppo.Config.preset(env))
    settings = {"jppo": {}, "rejax": published.REJAX.get(env), "sb3": published.SB3.get(env)}.get(
        racer, ours
    )
    seeds = seeds or (3 if racer == "sb3" else 8)
    argument = {
        "env": env,
        "goal": GOALS[env],
        "seeds": [*range(seeds)],
        "settings": settings,
    }
    python = REJAX_PYTHON if racer.startswith("rejax") else sys.executable
    with Worker(python, "racers", racer.removesuffix("-ours"), argument) as worker:
        return worker.facts


def report(env: str, racer: str, result: dict[str, Any]) -> None:
    goal, curves = GOALS[env], result["curves"]
    times = [next((t for t, _, score in c if score >= goal), math.inf) for c in curves]
    middle, reached = statistics.median(times), f"{sum(map(math.isfinite, times))} of {len(times)}"
    seconds = (middle + x if middle < math.inf else None for x in (0, result["compile_seconds"]))
    TABLE.add(f"{env}, {goal}", RACERS[racer], *seconds, reached, versions=result.get("versions"))


def main() -> None:
    parser = make_parser(__doc__, GOALS)
    parser.add_argument("--racers", nargs="*", choices=RACERS, default=RACERS)
    parser.add_argument("--seeds", type=int, help="default: 8, but 3 for sb3")
    args = parser.parse_args()
    for env in args.names:
        for racer in args.racers:
            report(env, racer, race(racer, env, args.seeds))


if __name__ == "__main__":
    main()
