"""`run_experiment`: every setting with every seed, each in a folder of its own."""

import dataclasses
import inspect
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.base.paths import local_path
from jppo.config.config import Config
from jppo.config.limits import MOST_RUNS
from jppo.config.parsers import optional, parse_argument, whole
from jppo.config.plain import PathLike
from jppo.experiments.conducting import Experiment, summary_of
from jppo.experiments.executing.dispatcher import Dispatcher
from jppo.experiments.specs import resolve
from jppo.experiments.table import load_runs
from jppo.policy.parts import PARTS
from jppo.runs.entry import run
from jppo.runs.options import RunOptions
from jppo.runs.progress import say
from jppo.sweeps.plans import Setting, parse_seeds

if TYPE_CHECKING:
    import pandas

OPTIONS = [
    name for name in inspect.signature(run).parameters if name not in ("config", "seed", "out")
]
_OF_THE_SPECS = (*PARTS, "env_params")


def run_experiment(
    config: Config | Mapping[str, Any],
    settings: Sequence[Setting] = ({},),
    *,
    seeds: int | Iterable[int],
    out: PathLike,
    executor: Any = None,
    runs_per_job: int | None = None,
    dry_run: bool = False,
    **options: Any,
) -> "pandas.DataFrame | None":
    """Train every setting with every seed, unless `out` already has that run.

    Every setting is checked first. Runs in a JAX environment that differ only in their seeds and
    hyperparameters then train as one sweep, and each ends up in an ordinary run's folder. A run
    that fails is reported, the others go on, and the next call tries it again.

    Args:
        config: A `Config`, or a mapping of its fields. It has the values that no setting names.
        settings: A list of dicts, such as `grid` and `random_search` give. A key is a field of the
            config, a part of `run` such as `env` or `network`, an argument of the algorithm, or
            `env.NAME` for one of the environment. `algorithm` is an object or a shipped name, and
            `method` is any name of your own for the setting.
        seeds: Those that every setting gets: a list, or a number of them from 0.
        out: The experiment's folder. Every job must see it under the same path.
        executor: Where the jobs run: "local" for processes on this machine, "here" for this one,
            "slurm" or "ray". A name may have options, as in `{"slurm": {"gpus_per_node": 1}}`. It
            may also be any `concurrent.futures` executor, or one of submitit's.
        runs_per_job: The most runs that train together. By default as many as fit, up to 256.
        dry_run: Only check the settings and print the plan, and return None.
        **options: The other arguments of `run`, for all settings. An `algorithm` adds to that of
            each. `overwrite` trains them anew, and `allow_changes` keeps their runs although those
            parts have changed. A `callback` gets each run's rows, with its folder as `run`, and if
            it returns True, the runs that train with that one stop too.

    Returns:
        The table of `load_runs(out)`.
    """
    if isinstance(settings, Mapping | str) or not (settings := list(settings)):
        raise InputError("settings must be a list of one or more dicts, such as jppo.grid gives.")
    path, seeds = local_path(out, "out"), parse_seeds(seeds)
    if (count := len(settings) * len(seeds)) > MOST_RUNS:
        raise InputError(f"That makes {count:,} runs, but an experiment may have {MOST_RUNS:,}.")
    size, own = (
        parse_argument("runs_per_job", optional(whole()), runs_per_job),
        options_of(options, path),
    )
    specs = [resolve(config, setting, options) for setting in settings]
    with Dispatcher(executor, own, path.absolute()) as dispatcher:
        experiment = Experiment(out=path, options=own, dispatcher=dispatcher, runs_per_job=size)
        experiment.prepare(specs, seeds)
        if dry_run or own.progress:
            say(*experiment.overview(), *(experiment.plan() if dry_run else ()))
        if dry_run:
            return None
        failed = experiment.carry_out(is_talking=own.progress)
    if failed:
        warnings.warn(
            f"{sum(len(work.runs) for work, _ in failed):,} of {count:,} runs have failed. The "
            f"table's column `error` has each cause. The first is: {summary_of(*failed[0])}",
            stacklevel=2,
        )
    return load_runs(path)


def options_of(arguments: Mapping[str, Any], out: Path) -> RunOptions:
    """Those of `run`'s `arguments` that are the same for all settings. Each job sets its `out`."""
    if strangers := [name for name in arguments if name not in OPTIONS]:
        raise unknown("argument", strangers[0], OPTIONS)
    own = {name: x for name, x in arguments.items() if name not in _OF_THE_SPECS}
    own["resume"] = False  # each job decides that
    options = RunOptions(out=out.absolute(), **own)
    if isinstance(opponent := options.kept().get("eval_opponent"), str):
        return dataclasses.replace(options, eval_opponent=opponent)
    return options
