"""`compare`: a row for each method, with its scores in each environment and over all of them."""

import collections
import csv
import io
import math
import os
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jppo.base.errors import InputError
from jppo.base.signatures import checks_keywords
from jppo.config.parsers import parse_argument, real
from jppo.config.plain import PathLike
from jppo.experiments.comparing import figure, formats, statistics
from jppo.experiments.comparing.notes import caveats, method_notes
from jppo.experiments.comparing.statistics import Estimate
from jppo.experiments.comparing.study import Method, Study, make_study
from jppo.experiments.reading import DIVERGED, FAILED, MISSING, UNFINISHED
from jppo.experiments.table import load_runs
from jppo.runs.figures import saved
from jppo.sweeps.labels import as_text
from jppo.sweeps.summary import as_table, inert

_COUNTED = (DIVERGED, UNFINISHED, FAILED, MISSING)
_OF_IMPROVEMENT = ("improvement", "improvement_low", "improvement_high")
_OWN_KEYS = ("scores", "iqm", "low", "high", *_OF_IMPROVEMENT, "runs", *_COUNTED)


@checks_keywords
def compare(
    runs: Any,
    *,
    by: str | Sequence[str] | None = None,
    baseline: Any = None,
    baselines: Mapping[str, Any] | None = None,
    metric: str | None = None,
    last: float = 0.05,
    normalize: Mapping[str, tuple[float, float]] | None = None,
) -> "Comparison":
    """Compare methods across environments, as Agarwal et al. (2021) advise.

    Each run gets a score as in `summarize`. One that has diverged counts as the worst in its
    environment. One that is missing, failed or unfinished is left out, and the notes say so. An
    environment under other `env.NAME` is another one, unless that column is in `by`.

    Args:
        runs: A table of `load_runs`, which you may have filtered or added columns to, or else the
            folders that it takes.
        by: The column or the columns that name a method. By default, as many as tell the settings
            apart.
        baseline: The method that the others' probability of improvement is over: its value, or
            with several columns a tuple of them.
        baselines: Further methods that were not trained, such as a rule, with their returns as in
            `plot`. Each gets a row and a level line, and can be the `baseline`.
        metric: By default the return, of the evaluations if every run of an environment has those.
        last: The part of each run's updates, at its end, that gives its score.
        normalize: For each environment, the scores that count as 0 and as 1. By default 0 is the
            mean return at the start of training, or the worst run's score if that is lower, and 1
            is the best run's. Scores of a single environment are left as they are.
    """
    if isinstance(runs, str | os.PathLike | list | tuple):
        runs = load_runs(runs)
    if not hasattr(runs, "groupby"):
        raise InputError(
            f"runs must be a table of load_runs, or folders; got {type(runs).__name__}."
        )
    columns = [by] if isinstance(by, str) else list(dict.fromkeys(by or ()))
    if taken := [name for name in columns if name in _OWN_KEYS]:
        raise InputError(f"{taken[0]} is a column of the comparison. Rename yours.")
    last = parse_argument("last", real(0, 1, above=True), last)
    study = make_study(runs, columns, metric, last, normalize, baselines)
    base = None if baseline is None else study.method_called(baseline)
    return Comparison(study, base, [*method_notes(study, last, normalize is not None)])


class Comparison:
    """What `compare` gives. `print` shows it.

    Attributes:
        rows: One dict for each method, best first. It has its values in the columns `by`, and then
            `scores`, with the `mean`, its standard `error` and the `seeds` in each environment. The
            interquartile mean over all of those is `iqm`, in the 95% interval `low` to `high`. With
            a baseline there are `improvement`, `improvement_low` and `improvement_high`. `runs`
            counts those that have a part in it, and `diverged`, `unfinished`, `failed` and
            `missing` those of that status.
        notes: How the scores were found and normalized, and all that qualifies them.
    """

    def __init__(self, study: Study, baseline: Method | None, notes: list[str]) -> None:
        self._study, self._baseline, self._caveats = study, baseline, [*caveats(study)]
        scores = {method: study.normalized(method) for method in study.names}
        found = {method: statistics.iqm(x) if x else Estimate() for method, x in scores.items()}
        order = sorted(found, key=lambda x: -np.nan_to_num(found[x].value, nan=-math.inf))
        self._estimates = {"iqm": {method: found[method] for method in order}}
        if baseline is not None:
            self._estimates["improvement"] = {
                method: statistics.improvement(scores[method], scores[baseline])
                if scores[method] and scores[baseline] and method != baseline
                else Estimate()
                for method in order
            }
        self.rows, self.notes = [self._row(method) for method in order], notes + self._caveats

    def __repr__(self) -> str:
        notes = (textwrap.fill(repr(x) if not x.isprintable() else x, 100) for x in self.notes)
        return "\n".join([as_table(self._cells()), "", *notes])

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def to_csv(self) -> str:
        """The rows, with numbers in full, and with the notes as a last column."""
        rows, text = [], io.StringIO()
        for row in self.rows:
            scores = {f"{env} {k}": x for env, own in row["scores"].items() for k, x in own.items()}
            by = {name: row[name] for name in self._study.by}
            rest = {name: x for name, x in row.items() if name != "scores"}
            rows.append(by | scores | rest | {"notes": " ".join(self.notes)})
        table = [[*rows[0]], *([*row.values()] for row in rows)]
        csv.writer(text).writerows([inert(cell) for cell in row] for row in table)
        return text.getvalue()

    def to_markdown(self) -> str:
        """The table, with the notes below it."""
        return formats.markdown(self._cells(), len(self._study.by), self.notes)

    def to_latex(self, *, notes: bool = True) -> str:
        """A `tabular` that needs no package. If it is too wide, put it into a `resizebox`.

        Args:
            notes: Whether its last row has the notes. Without, put `notes` into your caption.
        """
        return formats.latex(self._cells(), len(self._study.by), self.notes * bool(notes))

    def plot(
        self,
        out: PathLike | None = None,
        *,
        panels: str | Sequence[str] | None = None,
        x: str = "step",
    ) -> Any:
        """One figure, with a 95% bootstrap interval around each estimate and curve.

        Args:
            out: A file to save to, such as a .pdf or a .png.
            panels: Any of "iqm", "improvement", "profile" and "curves". By default all of them. A
                performance profile is the share of the runs above each score.
            x: The axis of the curves, "step" or "seconds".

        Returns:
            The Matplotlib figure, which a notebook shows.
        """
        usual = [name for name in figure.PANELS if name != "improvement" or self._baseline]
        panels = [panels] if isinstance(panels, str) else panels or usual
        if "improvement" in panels and self._baseline is None:
            raise InputError("The panel improvement needs a baseline. Give one to compare.")
        study, has_caveats = self._study, bool(self._caveats)
        base = study.names[self._baseline] if self._baseline else None
        return saved(
            figure.draw(study, self._estimates, base, panels, x, has_caveats), out, dpi=300
        )

    def _row(self, method: Method) -> dict[str, Any]:
        study = self._study
        own = [run for task in study.tasks for run in study.cells.get((method, task), ())]
        statuses = collections.Counter(run.status for run in own)
        improvement = self._estimates.get("improvement", {}).get(method, ())
        return {
            **dict(zip(study.by, method, strict=True)),
            "scores": {task: _summary(study.scores(method, task)) for task in study.tasks},
            **dict(zip(("iqm", "low", "high"), self._estimates["iqm"][method], strict=True)),
            **dict(zip(_OF_IMPROVEMENT, improvement, strict=False)),
            "runs": sum(len(study.counted(method, task)) for task in study.tasks),
            **{status: statuses[status] for status in _COUNTED},
        }

    def _cells(self) -> list[list[str]]:
        study, rows = self._study, self.rows
        columns = [
            [x, *as_text("" if row[x] is None else row[x] for row in rows)] for x in study.by
        ]
        for task in study.tasks:
            each = [row["scores"][task] for row in rows]
            shown = _digits([x["mean"] for x in each], [x["error"] for x in each])
            texts = [(shown(x["mean"]), shown(x["error"])) for x in each]
            columns.append([task, *(f"{a} ± {b}" if b != "n/a" else a for a, b in texts)])
        titles = {"iqm": "IQM", "improvement": f"P(> {study.names.get(self._baseline or ())})"}
        for name, found in self._estimates.items():
            widths = [x.high - x.low for x in found.values()]
            shown = _digits([x.value for x in found.values()], widths)
            triples = (map(shown, x) for x in found.values())
            cells = [a if b == "n/a" else f"{a} [{b}, {c}]" for a, b, c in triples]
            columns.append([titles[name], *cells])
        lacking = [sum(row[status] for status in _COUNTED[1:]) for row in rows]
        counts = zip((row["runs"] for row in rows), lacking, strict=True)
        columns.append(["runs", *(f"{a} of {a + b}" if b else str(a) for a, b in counts)])
        return [list(row) for row in zip(*columns, strict=True)]


def _summary(scores: np.ndarray) -> dict[str, Any]:
    error = scores.std(ddof=1) / math.sqrt(len(scores)) if len(scores) > 1 else math.nan
    mean = scores.mean() if len(scores) else math.nan
    return {"mean": float(mean), "error": float(error), "seeds": len(scores)}


def _digits(values: Sequence[float], errors: Sequence[float]) -> Any:
    """How to show a column: with three digits, or up to six if its errors are that small."""
    size = max((abs(x) for x in values if math.isfinite(x) and x), default=1.0)
    error = max((x for x in errors if x > 1e-6 * size), default=size)
    places = max(0, 2 - math.ceil(math.log10(size)) + (size > 1), -math.floor(math.log10(error)))
    return lambda x: f"{x:z.{places}f}" if math.isfinite(x) else "n/a"
