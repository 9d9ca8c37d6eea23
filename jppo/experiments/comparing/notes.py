"""The sentences under a comparison's table: how it was made, and all that qualifies it."""

import collections
import math
from collections.abc import Iterable, Iterator

from jppo.experiments.comparing.runs import Run, grouped
from jppo.experiments.comparing.study import Study
from jppo.experiments.reading import FAILED, MISSING, UNFINISHED

# With fewer seeds than this, a bootstrap's intervals are clearly too narrow.
_ENOUGH_SEEDS = 5
_MOST_LISTED = 8


def method_notes(study: Study, last: float, is_scale_given: bool) -> Iterator[str]:
    runs = [run for cell in study.cells.values() for run in cell if run.metric]
    by_metric = grouped(runs, lambda run: run.metric)
    metrics = [
        name if len(by_metric) == 1 else f"{name} in {_listed({x.task: 0 for x in own})}"
        for name, own in by_metric.items()
    ]
    yield (
        f"A run's score is its {', and '.join(metrics) or 'return'} over the last {100 * last:g}% "
        "of its training. An environment's column has the mean over seeds and its standard error. "
        "Brackets are 95% stratified bootstrap intervals."
    )
    if study.baselines:
        names = _listed(study.names[method] for method in study.baselines)
        yield f"Given as scores, and taken as exact: {names}."
    bounds = (f"{task} {low:.4g} to {high:.4g}" for task, (low, high) in study.scale.items())
    how = "0 is the score at the start of training, or the worst run's if lower, and 1 the best's"
    if study.scale:
        how = "0 and 1 were given" if is_scale_given else how
        yield f"For the IQM, each environment's scores are normalized. {how}: {'; '.join(bounds)}."


def caveats(study: Study) -> Iterator[str]:
    trained = (item for item in study.cells.items() if item[0][0] not in study.baselines)
    cells = {f"{study.names[method]} in {task}": x for (method, task), x in trained}
    for status in (FAILED, UNFINISHED, MISSING):
        runs = {name: [run for run in cell if run.status == status] for name, cell in cells.items()}
        if any(runs.values()):
            causes = (run.first.get("error") for own in runs.values() for run in own)
            cause = next((f" The first cause: {x}" for x in causes if x), "")
            yield f"Left out as {status}: {_counts(runs)}.{cause}"
    lost = {
        k: [x for x in cell if x.has_ended and math.isnan(x.score)] for k, cell in cells.items()
    }
    if any(lost.values()):
        yield (
            "Runs that diverged or have no score count as the worst in their environment, if any "
            f"other has a score: {_counts(lost)}."
        )
    over = {name: [run for run in cell if run.excess] for name, cell in cells.items()}
    if any(over.values()):
        yield f"Over their cost limit: {_counts(over)}."
    if apart := [task for task in study.tasks if task not in study.shared]:
        yield f"Not every method has scores in {_listed(apart)}, so the IQM leaves that out."
    if budgets := [*_unequal_budgets(study)]:
        yield f"The budgets are unequal: {_listed(budgets)}."
    if pooled := [name for name in study.pooled if name != "total_timesteps"]:
        yield f"Runs that differ in {_listed(pooled)} are pooled as one method."
    seeds = {
        name: [x.first.get("seed") for x in cell if x.has_ended] for name, cell in cells.items()
    }
    repeated = [k for k, x in seeds.items() if None not in x and len(set(x)) < len(x)]
    if repeated and not study.pooled:
        yield f"A seed is counted more than once for {_listed(repeated)}."
    counts = sorted({len(x) for x in seeds.values() if x})
    if counts[1:]:
        yield f"A method has {counts[0]} to {counts[-1]} seeds in an environment."
    if counts and counts[0] < _ENOUGH_SEEDS:
        yield (
            f"There are too few seeds: with fewer than {_ENOUGH_SEEDS}, intervals are too narrow, "
            "and one seed gives none."
        )


def _unequal_budgets(study: Study) -> Iterator[str]:
    """Rounding to whole updates of another size is no other budget."""
    for task in study.tasks:
        steps, slack = collections.defaultdict[float, dict[str, None]](dict), 0.0
        for method, name in (x for x in study.names.items() if x[0] not in study.baselines):
            for run in (run for run in study.counted(method, task) if not math.isnan(run.score)):
                steps[run.metrics["step"][-1]][name] = None
                slack = max(slack, min(run.metrics["step"][0], 0.05 * run.metrics["step"][-1]))
        if steps and max(steps) - min(steps) >= slack:
            each = (f"{x:,.0f} steps for {_listed(steps[x])}" for x in sorted(steps))
            yield f"{task} has {', and '.join(each)}"


def _counts(runs: dict[str, list[Run]]) -> str:
    return _listed(f"{len(own)} of {name}" for name, own in runs.items() if own)


def _listed(items: Iterable[str]) -> str:
    texts = list(items)
    more = f"; and {len(texts) - _MOST_LISTED:,} more" * (len(texts) > _MOST_LISTED)
    return "; ".join(texts[:_MOST_LISTED]) + more
