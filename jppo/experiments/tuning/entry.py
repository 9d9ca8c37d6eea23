"""`tune`: the best config within a budget of trials or of seconds."""

import contextlib
import math
import tempfile
from collections.abc import Mapping
from typing import Any

from jppo.base.errors import InputError
from jppo.base.paths import local_path
from jppo.config.config import Config
from jppo.config.limits import MOST_RUNS
from jppo.config.parsers import optional, parse_argument, real, text, whole
from jppo.config.plain import PathLike
from jppo.experiments.entry import options_of
from jppo.experiments.executing.dispatcher import Dispatcher
from jppo.experiments.tuning.budget import SHORTER, Budget
from jppo.experiments.tuning.result import Tuned
from jppo.experiments.tuning.rounds import Rounds
from jppo.experiments.tuning.search import Search
from jppo.experiments.tuning.spaces import optuna_module
from jppo.runs.storage.folder import Folder

# A shorter run needs this many updates to say anything.
_FEWEST_UPDATES = 4
# With this many steps in a run for each second of the budget, a large first round is little risk.
_QUICK = 2000


def tune(
    config: Config | Mapping[str, Any],
    space: Mapping[str, Any] | None = None,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    out: PathLike | None = None,
    seeds: int = 4,
    seed: int = 0,
    metric: str | None = None,
    executor: Any = None,
    **options: Any,
) -> Tuned:
    """Search for the config with the best score. It needs the extra `tune`.

    Optuna's TPE proposes up to 32 trials at a time, and those that share a program train as one
    sweep. Each first gets a run of a third of the steps, and only the best quarter get a whole one.
    At the end, the three leaders and `config` itself are trained on new seeds. Those decide, and
    give the score that is reported.

    Args:
        config: A `Config`, or a mapping of its fields. It has the values that are not tuned.
        space: For each name that a setting of `run_experiment` may have, a list of values, a range
            `(low, high)`, or a distribution of `scipy.stats` or Optuna. A range that spans a factor
            of 10 is on a log scale, unless it is `(low, high, "linear")`. By default it is wide
            ranges of the hyperparameters that matter for this environment and algorithm, and the
            result is then `config` itself if nothing beats that.
        trials: How many to try. A later call may raise it.
        seconds: How long to take, with the confirmation and with earlier calls. It plans by the
            time of its rounds, and does at least one.
        out: The search's folder, which gets the result as `best.yaml`. A call with the same one
            goes on where the last has stopped.
        seeds: How many new seeds confirm each leader.
        seed: Another one gives another search.
        metric: What to make as high as possible. By default the return, of the evaluations if
            there are any. A run over its cost limit ranks below all that keep to theirs.
        executor: Where the jobs run, as in `run_experiment`.
        **options: The other arguments of `run`, as in `run_experiment`.
    """
    optuna_module()
    if trials is None and seconds is None:
        raise InputError("A search needs a budget: give trials, seconds or both.")
    if options.get("overwrite"):
        raise InputError("A search is never overwritten. Choose another folder.")
    trials = parse_argument("trials", optional(whole(1, MOST_RUNS)), trials)
    seconds = parse_argument("seconds", optional(real(0, above=True)), seconds)
    seeds, seed = (
        parse_argument("seeds", whole(1, 1000), seeds),
        parse_argument("seed", whole(0, 3000), seed),
    )
    with contextlib.ExitStack() as stack:
        if out is None:  # a cluster's jobs see the working folder, but not that for temporary files
            parent = None if executor in (None, "local", "here") else "."
            out = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="jppo-search-", dir=parent)
            )
        path = local_path(out, "out")
        own = options_of(options, path)
        rounds = Rounds(
            config=config,
            arguments=options,
            options=own,
            dispatcher=stack.enter_context(Dispatcher(executor, own, path.absolute())),
            out=path,
            metric=parse_argument("metric", optional(text), metric),
        )
        base = rounds.spec({})
        budget = Budget(
            trials=trials or MOST_RUNS,
            seconds=seconds or math.inf,
            seeds=seeds,
            is_quick=not base.is_host and base.config.total_timesteps < _QUICK * (seconds or 0),
            stops_early=base.config.num_updates >= SHORTER * _FEWEST_UPDATES,
        )
        search = Search(rounds, budget, space, seed)
        stack.enter_context(Folder(path).locked())
        search.open()
        search.explore()
        return search.confirm()
