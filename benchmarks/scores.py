"""Seconds to a score: jppo's presets, beside the peers' published settings, and Rejax under ours.

A run is scored by greedy episodes, at about 32 points. A time is the median over the seeds of the
training time until the first point at the goal. The presets were tuned on seeds from 100 on, and
these count from 0.
"""

import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import jppo
from benchmarks import published
from benchmarks.options import make_parser
from benchmarks.workers import REJAX_PYTHON, Worker

GOALS = published.CLASSIC
RACERS = ("jppo", "rejax", "rejax-ours", "sb3")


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


def seconds_to(goal: float, curves: list[Any]) -> list[float]:
    return [next((t for t, _, score in c if score >= goal), math.inf) for c in curves]


def report(env: str, racer: str, result: dict[str, Any]) -> str:
    goal, curves = GOALS[env], result["curves"]
    times = seconds_to(goal, curves)
    median, finals = statistics.median(times), [curve[-1][2] for curve in curves]
    return (
        f"{env:<25}{racer:<11}{median:7.2f} s, with compiling "
        f"{median + result['compile_seconds']:6.1f} s | "
        f"reached by {sum(map(math.isfinite, times))} of {len(times)} | "
        f"whole run {statistics.median(c[-1][0] for c in curves):6.2f} s, {curves[0][-1][1]:,} "
        f"steps, ends at {' '.join(f'{x:.4g}' for x in finals)}"
    )


def draw(results: dict[str, dict[str, Any]], path: Path) -> None:
    """The median seconds of each racer on each task that has more than one."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    names = {
        "jppo": "jppo",
        "rejax-ours": "Rejax, jppo's settings",
        "rejax": "Rejax",
        "sb3": "Stable-Baselines3",
    }
    tasks = [env for env, each in results.items() if len(each) > 1]
    figure = Figure((10, 1.4 + 0.42 * len(tasks)), layout="constrained")
    titles = "The whole wait: compiling and training", "Training alone"
    panels = figure.subplots(1, 2, sharey=True, subplot_kw={"xscale": "log"})
    for axes, title, compiles in zip(panels, titles, (True, False), strict=True):
        styles = zip(names.items(), ("C0", "C1", "C3", "C7"), "osD^", strict=True)
        for layer, ((racer, label), color, marker) in enumerate(styles):
            found = {env: results[env][racer] for env in tasks if racer in results[env]}
            seconds = [
                statistics.median(seconds_to(GOALS[env], x["curves"]))
                + compiles * x["compile_seconds"]
                for env, x in found.items()
            ]
            rows = [tasks.index(env) + 0.13 * (layer - 1.5) for env in found]
            axes.scatter(
                seconds, rows, label=label * compiles, color=color, marker=marker, zorder=3
            )
        axes.set(
            title=title, yticks=range(len(tasks)), yticklabels=tasks, ylim=(len(tasks) - 0.5, -0.5)
        )
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if compiles else (1,)))
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.supxlabel(
        "seconds to the goal (no mark: half the seeds or more missed it)", fontsize="medium"
    )
    figure.legend(loc="outside upper center", ncols=4, frameon=False, handletextpad=0.1)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = make_parser(__doc__, GOALS)
    parser.add_argument("--racers", nargs="*", choices=RACERS, default=RACERS)
    parser.add_argument("--seeds", type=int, help="default: 8, but 3 for sb3")
    parser.add_argument("--json", type=Path, help="add the curves to this file")
    parser.add_argument("--plot", type=Path, help="draw the times, with all those in --json")
    args = parser.parse_args()
    results = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    for env in args.names:
        for racer in args.racers:
            result = results.setdefault(env, {})[racer] = race(racer, env, args.seeds)
            print(report(env, racer, result), flush=True)
            if args.json:
                args.json.write_text(json.dumps(results))
    if args.plot:
        draw(results, args.plot)


if __name__ == "__main__":
    main()
