"""`Study`: the scores of methods in tasks, on one scale."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.experiments.comparing import runs as reading
from jppo.experiments.comparing.runs import Run, grouped
from jppo.experiments.specs import ENV, METHOD
from jppo.runs.baselines import Returns, level_of, read_baselines
from jppo.sweeps.labels import as_text

Method = tuple[Any, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """A method is its values in the columns `by`.

    Attributes:
        names: Each method's, in the order of the table that they came from.
        cells: The runs of each method and task, also those that have not ended.
        worst: For each task that has scores, the lowest. A run without a score counts as that.
        scale: For each of the `shared` tasks, the scores that count as 0 and as 1. It is empty if
            scores are left as they are.
        shared: The tasks in which all methods have scores, apart from those that have none at all.
        pooled: The settings in which the runs of one cell differ.
        baselines: The methods that are only a given score, which counts as exact.
    """

    by: list[str]
    names: dict[Method, str]
    tasks: list[str]
    cells: dict[tuple[Method, str], list[Run]]
    worst: dict[str, float]
    scale: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    shared: list[str] = dataclasses.field(default_factory=list)
    pooled: list[str] = dataclasses.field(default_factory=list)
    baselines: list[Method] = dataclasses.field(default_factory=list)

    def counted(self, method: Method, task: str) -> list[Run]:
        runs = self.cells.get((method, task), [])
        return [run for run in runs if run.has_ended and task in self.worst]

    def scores(self, method: Method, task: str) -> np.ndarray:
        found = np.array([run.score for run in self.counted(method, task)])
        return np.sort(np.nan_to_num(found, nan=self.worst.get(task, 0)))

    def normalized(self, method: Method) -> list[np.ndarray]:
        """For each shared task, or none if the method has no scores."""
        pairs = [(self.scores(method, x), *self.scale.get(x, (0, 1))) for x in self.shared]
        copies = 2 if method in self.baselines else 1  # so that a bootstrap gives intervals
        return [(x.repeat(copies) - low) / (high - low or 1) for x, low, high in pairs if len(x)]

    def method_called(self, given: Any) -> Method:
        """By its name, its value or values, or a dict of those."""
        values = [given.get(name) for name in self.by] if isinstance(given, Mapping) else given
        values = tuple(values) if isinstance(values, list | tuple) else (values,)
        values = tuple(getattr(x, "name", x) for x in values)  # as an algorithm has
        for method, name in self.names.items():
            if method in (values, (values,)) or name == str(given):
                return method
        words = str(given).split(",")  # as it is typed
        for method in self.names if len(words) == len(self.by) else ():
            if all(map(_reads_as, words, method)):
                return method
        raise unknown("baseline", given, [*self.names.values()])


def _reads_as(text: str, value: Any) -> bool:
    try:
        return text.strip() == str(value) or float(text) == value
    except ValueError:
        return False


def make_study(
    table: Any,
    by: Sequence[str],
    metric: str | None,
    last: float,
    scale: Mapping[str, Any] | None,
    baselines: Any = None,
) -> Study:
    """With no columns `by`, it takes as many as tell the settings apart."""
    if "env" in by:
        raise InputError("Methods are compared across environments, so leave env out of by.")
    runs, settings = reading.runs_in(table, by, metric), reading.settings_in(table)
    of_tasks = [name for name in settings if name.startswith(ENV) and name not in by]
    reading.name_tasks(runs, of_tasks)
    others = [name for name in settings if name not in of_tasks]
    by = list(by) or _telling_apart(runs, others)
    for run in runs:
        run.method = tuple(run.first[name] for name in by)
    tasks, worst = grouped(runs, lambda run: run.task), {}
    for task, own in tasks.items():
        reading.score(own, metric, last)
        if known := [run.score for run in own if not math.isnan(run.score)]:
            worst[task] = min(known)
    study = Study(
        by=by,
        names=_names([*dict.fromkeys(run.method for run in runs)], by),
        tasks=list(tasks),
        cells=grouped(runs, lambda run: (run.method, run.task)),
        worst=worst,
        pooled=[x for x in others if x not in by and reading.varying(runs, by, x)],
    )
    study = _with_baselines(study, read_baselines(baselines, list(tasks)))
    scored = [x for x in study.names if any(study.counted(x, task) for task in tasks)]
    shared = [task for task in worst if all(study.counted(x, task) for x in scored)]
    if scale is not None:
        bounds = {task: _given_bounds(scale, task, tasks[task][0].first["env"]) for task in shared}
    else:
        bounds = {task: _own_bounds(tasks[task], worst[task]) for task in shared if shared[1:]}
    return dataclasses.replace(study, shared=shared, scale=bounds)


def _with_baselines(study: Study, given: Mapping[str, Mapping[str, Returns]]) -> Study:
    """Each becomes a method whose one run has its score throughout."""
    names, cells = dict(study.names), dict(study.cells)
    for name, scores in given.items():
        if (method := (name, *[None] * (len(study.by) - 1))) in names or name in names.values():
            raise InputError(f"A method is called {name!r}, so give that baseline another name.")
        names[method] = name
        for task in scores.keys() & study.worst.keys():
            like = next(
                x for m in study.names for x in study.counted(m, task) if not math.isnan(x.score)
            )
            if (score := level_of(scores[task], like.metric)) is None:
                raise InputError(f"The baseline {name!r} is a return, and has no {like.metric}.")
            steady = {k: like.metrics[k] for k in ("step", "seconds") if k in like.metrics}
            ones = np.ones(len(steady["step"]))
            metrics = steady | {"episodes": ones, like.metric: score * ones}
            run = Run(
                first={"run": name},
                metrics=metrics,
                method=method,
                task=task,
                metric=like.metric,
                score=score,
            )
            cells[method, task] = [run]
    return dataclasses.replace(
        study, names=names, cells=cells, baselines=[*names][len(study.names) :]
    )


def _telling_apart(runs: Sequence[Run], settings: Sequence[str]) -> list[str]:
    first = [name for name in (METHOD, "algorithm") if name in settings]
    by: list[str] = []
    for name in dict.fromkeys([*first, *settings]):
        by += [name] * reading.varying(runs, by, name)
    if by:
        return by
    if not first:
        raise InputError("The table has no column algorithm. Say which names the methods, as by=.")
    return first[:1]


def _names(methods: Sequence[Any], by: Sequence[str]) -> dict[Method, str]:
    texts, names = [as_text(column) for column in zip(*methods, strict=True)], {}
    for i, method in enumerate(methods):
        words = [
            column[i] if name in (METHOD, "algorithm") else f"{name}={column[i]}"
            for name, value, column in zip(by, method, texts, strict=True)
            if value is not None or len(by) == 1
        ]
        names[method] = ", ".join(words)
    return names


def _own_bounds(runs: Sequence[Run], worst: float) -> tuple[float, float]:
    """From the start of training, so that a task which all methods solve shows no differences."""
    firsts = []
    for run in (run for run in runs if run.has_ended):
        of_training = run.metrics.get(run.metric.replace("eval_", "episode_", 1), np.zeros(0))
        is_usable = not _is_game(run) and np.isfinite(of_training).any()
        values = of_training if is_usable else run.metrics[run.metric]
        firsts += values[np.isfinite(values)][:1].tolist()
    return min(worst, float(np.mean(firsts))), float(np.nanmax([run.score for run in runs]))


def _is_game(run: Run) -> bool:
    """Its return in self-play is on another scale than that of its evaluations."""
    return bool(
        run.metric.startswith("eval_") and np.isfinite(run.metrics.get("eval_score", np.nan)).any()
    )


def _given_bounds(scale: Mapping[str, Any], task: str, env: str) -> tuple[float, float]:
    try:
        low, high = map(float, scale[task if task in scale else env])
    except (KeyError, TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(
            f"normalize must give {task!r} two scores that count as 0 and as 1, the lower first."
        )
    return low, high
