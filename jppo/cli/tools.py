"""The commands that train nothing: those for a trained policy, for plots, and `envs`."""

import contextlib
import json
import math
import sys
import textwrap
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.cli import imports
from jppo.cli.commands import ENDINGS, NETWORKS
from jppo.config.config import Config
from jppo.config.parsers import mapping, parse_argument
from jppo.envs.catalog import GYMNAX, SUITES, Suite
from jppo.evaluation import videos
from jppo.exporting.formats import FORMATS
from jppo.offline.sources import save_dataset
from jppo.runs import exports, plots, policies, ratings
from jppo.runs.diagnosis import entry as diagnosis
from jppo.runs.imports import load_sb3
from jppo.runs.loading import load_policy
from jppo.runs.storage.folder import Folder
from jppo.sweeps.summary import as_table


def evaluate(args: Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # some suites print when they are imported
        policy, options, conditions = policy_of(args), playing_options(args), _conditions(args)
        if args.video is not None:  # so that a missing package shows at once
            videos.encoder_for(args.video.suffix)
        greedy = False if args.sample else args.greedy or None
        found = policies.evaluate(policy, args.episodes, greedy=greedy, **options, **conditions)
        options["greedy"] = greedy = not np.any(found.sampled)
        if args.video is not None:
            policies.save_video(policy, args.video, **options, **conditions)
            print(f"Saved {args.video}")
    returns = np.asarray(found.returns, float)
    figures = {
        "mean_return": found.replace(returns=returns).mean_return,
        "std_return": returns.std(),
        "min_return": returns.min(),
        "max_return": returns.max(),
        "mean_length": np.mean(found.lengths),
    }
    more = {f"mean_{name}": x for name, x in found.mean_costs().items()}
    more |= {f"mean_return/{side}": x for side, x in found.by_side().items()}
    seats = [] if found.seats is None else np.unique(found.seats).tolist()
    by_seat = {seat: found.rates(seat) for seat in seats}
    if args.json:
        report = {k: float(x) if math.isfinite(x) else None for k, x in (figures | more).items()}
        counts = {"episodes": len(returns), "unfinished": int(np.sum(~found.finished))}
        games = found.rates() | {"seats": by_seat} if by_seat else {}
        print(json.dumps(report | games | counts | {"dropped": found.dropped, "greedy": greedy}))
    else:
        print(
            "Mean return {mean_return:.6g} (std {std_return:.4g}, from {min_return:.6g} to "
            "{max_return:.6g}), and mean length {mean_length:.6g},".format(**figures),
            f"over {len(returns):,} {'greedy' if greedy else 'sampled'} episodes.",
        )
        if found.dropped:
            print(f"The mean return is lowered for {found.dropped:,} more that blew up.")
        if found.by_side():
            print("The agents are rivals, so only the return of each side is a score.")
        for name, x in more.items():
            print(f"{name} {x:.6g}")
        if by_seat:
            each = (by_seat | {"all": found.rates()}).items()
            rows = [[seat, *(f"{x:.1%}" for x in rates.values())] for seat, rates in each]
            print(f"Against {args.opponent or ratings.RANDOM}:")
            print(as_table([["seat", *found.rates()], *rows]))


def rate(args: Namespace) -> None:
    out = args.out or args.folders[0] / "ratings.png"
    with contextlib.redirect_stdout(sys.stderr):
        options = {"env": _env(args.env, args.folders[0]), **_own_parts(args)}
        found = ratings.rate(
            *args.folders, games=args.games, seed=args.seed, run=args.run, **options
        )
    print(found)
    found.plot(out)
    print(f"Saved {out}")


def record(args: Namespace) -> None:
    if args.out.exists():
        raise InputError(f"{args.out} already exists. Move it, or give another --out.")
    dataset = policies.record(
        policy_of(args), args.episodes, greedy=args.greedy, **playing_options(args)
    )
    save_dataset(dataset, args.out)
    episodes = int(dataset.ended.sum())
    mean = np.sum(dataset.rewards, dtype=float) / episodes
    print(
        f"Saved {args.out}: {len(dataset):,} rows in {episodes:,} episodes, with a mean return of "
        f"{mean:.6g}."
    )


def plot(args: Namespace) -> None:
    out = args.out or args.folders[0] / ("diagnostics.png" if args.diagnostics else "plot.png")
    options = {name: getattr(args, name) for name in ("diagnostics", "title")}
    baselines = parse_argument("--baselines", mapping, args.baselines)
    plots.plot(*args.folders, metrics=args.metric, baselines=baselines, out=out, **options)
    print(f"Saved {out}")


def diagnose(args: Namespace) -> None:
    print(*diagnosis.as_lines(diagnosis.diagnose(args.folder)) or ["Nothing was found."], sep="\n")


def export(args: Namespace) -> None:
    ending = ENDINGS[args.format or "stablehlo"]
    out = args.out or args.folder / f"policy{ending}"
    if args.format and FORMATS.get(ending) != (found := FORMATS.get(out.suffix.lower())):
        raise InputError(
            f"By its ending {out} is {found or 'StableHLO'}, which conflicts with --format "
            f"{args.format}. Let it end in {ending}."
        )
    signature = exports.export(policy_of(args), out)
    print(f"Saved {out}: {signature}")


def import_sb3(args: Namespace) -> None:
    kwargs = dict(parse_argument("--env-kwargs", mapping, args.env_kwargs))
    env = imports.load_env(args.env, kwargs) if imports.names_code(args.env) else args.env
    options = {name: getattr(args, name) for name in ("normalization", "activation", "out")}
    load_sb3(args.file, env, env_kwargs=kwargs, **options)
    print(f"Saved {args.out}")


def list_envs(args: Namespace) -> None:
    if args.suite is not None:
        if args.suite not in SUITES:
            raise unknown("suite", args.suite, SUITES)
        suite = SUITES[args.suite]
        with contextlib.redirect_stdout(sys.stderr):
            names = suite.adapter.names()
        for name in names:
            with contextlib.redirect_stdout(sys.stderr):
                line = _marked(suite, name)
            print(line)
        return
    for suite in SUITES.values():  # without importing them, which takes seconds each
        state = (
            f"installed: jppo envs {suite.name}"
            if suite.is_installed
            else f'not installed: pip install ".[{suite.name}]"'
        )
        print(
            f"{suite.full_name('NAME'):<17}{suite.name:<12}"
            f"{'host' if suite.is_host else 'JAX':<6}{state}"
        )
    own = (_marked(GYMNAX, name) for name in GYMNAX.adapter.names())
    print(
        "",
        textwrap.fill(f"gymnax has {', '.join(own)}.", 100, break_on_hyphens=False),
        sep="\n",
    )


def _marked(suite: Suite, name: str) -> str:
    reason = suite.obstacle(name)
    return f"{suite.full_name(name)} ({reason})" if reason else suite.full_name(name)


def policy_of(args: Namespace) -> Any:
    if imports.names_function(args.folder):
        return imports.load_player("The policy", args.folder)
    policy = load_policy(args.folder, checkpoint=args.checkpoint, run=args.run, **_own_parts(args))
    return policy if args.policy is None else policy[args.policy]


def _own_parts(args: Namespace) -> dict[str, Any]:
    """A run's record is enough for a shipped network or algorithm."""
    parts = {}
    if args.network not in (None, *NETWORKS):
        parts["network"] = imports.load_network(args.network)
    if imports.lists_code(args.algorithm):
        parts["algorithm"] = imports.load_algorithm(args.algorithm)
    return parts


def _conditions(args: Namespace) -> dict[str, Any]:
    values = parse_argument("--env-params", mapping, args.env_params)
    randomize = args.randomize not in (None, "none") and imports.load_randomizer(args.randomize)
    opponent = policies.as_opponent(
        imports.load_player("--opponent", args.opponent), args.run, _own_parts(args)
    )
    return {"env_params": values or None, "randomize": randomize, "opponent": opponent}


def playing_options(args: Namespace) -> dict[str, Any]:
    limit = {} if args.max_steps is None else {"max_steps": args.max_steps}
    kwargs = parse_argument("--env-kwargs", mapping, args.env_kwargs)
    if imports.names_function(args.folder) and imports.names_code(args.env):
        env = imports.load_env(args.env, kwargs)
    elif imports.names_function(args.folder):
        env = args.env and Config(env=args.env, env_kwargs=kwargs)
    elif kwargs:
        raise InputError(
            "--env-kwargs is for a function. A run has its own, and takes --env-params."
        )
    else:
        env = _env(args.env, args.folder)
    return {"seed": args.seed, "env": env, **limit}


def _env(text: str | None, folder: Path) -> Any:
    if text is None or not imports.names_code(text):
        return text
    record = Folder(folder).record()
    is_own = (record.part_names or {}).get("env") == text
    return imports.load_env(text, record.config["env_kwargs"] if is_own else {})
