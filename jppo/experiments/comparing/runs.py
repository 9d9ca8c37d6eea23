"""From a table of runs to each run's method, task and score."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.config.fields import FIELDS
from jppo.experiments.reading import DIVERGED, DONE
from jppo.experiments.specs import ENV, METHOD
from jppo.experiments.table import FIRST, LAST
from jppo.runs.storage.log import COUNTS
from jppo.sweeps.labels import as_text
from jppo.sweeps.scores import LIMIT
from jppo.sweeps.summary import score_runs

_FOR_SCORES = (*COUNTS, "policy_loss")


@dataclasses.dataclass(kw_only=True)
class Run:
    """The rows of one run.

    Attributes:
        first: Its values in the columns that are constant within a run.
        metrics: `step`, `seconds`, and those that its score depends on.
        score: NaN if it has none.
        excess: How far it is over its cost limits.
    """

    first: dict[str, Any]
    metrics: dict[str, np.ndarray]
    method: tuple[Any, ...] = ()
    task: str = ""
    metric: str = ""
    score: float = math.nan
    excess: float = 0.0

    @property
    def status(self) -> str:
        return self.first.get("status") or DONE

    @property
    def has_ended(self) -> bool:
        """Only such a run says anything about its method."""
        return self.status in (DONE, DIVERGED)


def settings_in(table: Any) -> list[str]:
    """The columns that say what a run was given, but for its `env` and its `seed`."""
    names = [*map(str, table.columns)]
    between = (
        names[names.index("seed") : names.index("step")] if {"seed", "step"} <= {*names} else []
    )
    named = [x for x in names if x in (*FIELDS, METHOD) or x.startswith((ENV, "schedules."))]
    return [x for x in dict.fromkeys([*between, *named]) if x not in ("run", "env", "seed")]


def runs_in(table: Any, by: Sequence[str], metric: str | None) -> list[Run]:
    if not len(table):
        raise InputError("There is nothing to compare: the table has no rows.")
    for name in (*FIRST[:2], *by, *filter(None, [metric])):
        if name not in table.columns:
            error = unknown("column", name, [*map(str, table.columns)])
            if name in FIELDS:
                error.add_note("A field has a column only if it differs between the runs.")
            raise error
    constant = [*FIRST, *settings_in(table), *by, *LAST]
    constant = [name for name in dict.fromkeys(constant) if name in table.columns]
    needed = ("step", "seconds", metric, *_FOR_SCORES)
    logged = {
        name: _numbers(table, name)
        for name in table.columns
        if name in needed
        or (name not in constant and str(name).startswith(("episode_", "eval_", LIMIT)))
    }
    groups = table.groupby("run", sort=False, dropna=False)
    for name in (name for name in by if groups[name].nunique(dropna=False).max() > 1):
        raise InputError(f"{name} changes within a run, so it names no method.")
    places, runs = sorted(groups.indices.values(), key=lambda rows: rows[0]), []
    firsts = table[constant].iloc[[rows[0] for rows in places]].astype(object)
    for rows, first in zip(
        places, firsts.where(firsts.notna(), None).to_dict("records"), strict=True
    ):
        rows = rows[np.argsort(logged["step"][rows], kind="stable")] if "step" in logged else rows
        usual = {"step": np.arange(1.0, len(rows) + 1), "episodes": np.ones(len(rows))}
        metrics = usual | {name: x[rows] for name, x in logged.items()}
        if (np.diff(metrics["step"]) == 0).any():
            raise InputError(
                f"The run {first['run']} has two rows for one step. Give each run once."
            )
        runs.append(Run(first=first, metrics=metrics))
    return runs


def _numbers(table: Any, name: str) -> np.ndarray:
    try:
        values = table[name].to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError):
        raise InputError(f"The column {name} must hold numbers.") from None
    return np.nan_to_num(values) if name in COUNTS else values


def name_tasks(runs: Sequence[Run], names: Iterable[str]) -> None:
    """An environment is another task under each of its values in the columns `names`."""
    for env, own in grouped(runs, lambda run: run.first["env"]).items():
        varied = [name for name in names if len({run.first[name] for run in own}) > 1]
        texts = {name: as_text(run.first[name] for run in own) for name in varied}
        for i, run in enumerate(own):
            given = (name for name in varied if run.first[name] is not None)
            run.task = ", ".join(
                [str(env), *(f"{x.removeprefix(ENV)}={texts[x][i]}" for x in given)]
            )


def varying(runs: Sequence[Run], by: Sequence[str], name: str) -> bool:
    """Whether runs of one task that are alike in the columns `by` differ in the column `name`."""
    cells = grouped(runs, lambda run: (run.task, *(run.first[x] for x in by)))
    return any(len({run.first[name] for run in cell}) > 1 for cell in cells.values())


def score(runs: Sequence[Run], metric: str | None, last: float) -> None:
    """Those of one task, all by the same metric."""
    ended = [run for run in runs if run.has_ended]
    name = metric or (_goal(ended) if ended else "")
    for run in ended:
        run.metric = name
        if run.status == DONE:
            run.score, run.excess = score_of(run.metrics, name, last)


def score_of(metrics: Mapping[str, np.ndarray], name: str, last: float) -> tuple[float, float]:
    """A run's score, or NaN, and how far it is over its cost limits."""
    metrics = {"skipped_updates": np.zeros(len(next(iter(metrics.values())))), **metrics}
    found = score_runs({key: x[None] for key, x in metrics.items()}, name, last)
    return float(x) if np.isfinite(x := found.values[0]) else math.nan, float(
        np.nan_to_num(found.excess[0])
    )


def _goal(runs: Sequence[Run]) -> str:
    def usual(run: Run) -> str:
        is_evaluated = np.isfinite(run.metrics.get("eval_return", np.nan)).any()
        return "eval_return" if is_evaluated else "episode_return"

    goals = {run.first["goal"] if "goal" in run.first else usual(run) for run in runs}
    if None in goals:
        raise InputError(
            f"The agents of {runs[0].task} are rivals, so their mean return is no score. Give one "
            "side's as the metric, as in episode_return/SIDE."
        )
    if goals == {"eval_return", "episode_return"}:
        return "episode_return"
    if len(goals) > 1:
        listed = " and ".join(sorted(goals))
        raise InputError(f"The runs of {runs[0].task} were judged by {listed}. Give a metric.")
    return goals.pop()


def grouped(runs: Iterable[Run], key: Any) -> dict[Any, list[Run]]:
    found: dict[Any, list[Run]] = {}
    for run in runs:
        found.setdefault(key(run), []).append(run)
    return found
