"""`load_runs`: what any runs have logged, as one table."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jppo.base.errors import InputError
from jppo.config.plain import PathLike
from jppo.experiments.reading import StoredRun, read_runs
from jppo.experiments.specs import METHOD
from jppo.runs.descriptions import Description, difference

if TYPE_CHECKING:
    import pandas

FIRST, LAST = ("run", "env", "algorithm", "seed"), ("status", "error", "budget", "goal")
LOGGED = "logged/"


def load_runs(*paths: PathLike | Iterable[PathLike]) -> "pandas.DataFrame":
    """A pandas table with a row for each update of each run in these folders, or in any below.

    A run that has logged nothing has one row, at step 0. The columns are, in this order:

    - `run`: its folder, which `load_policy`, `evaluate` and `export` take. In a sweep it is
      `FOLDER#INDEX`.
    - `env`, `algorithm` and `seed`. Objects of one name whose code differs get `#2`, `#3`, etc.
    - The fields that vary, with the algorithm's arguments, `env.NAME`, `schedules.NAME` and
      `method`.
    - `step` and `seconds`, the training so far. Logs of earlier releases have no seconds.
    - The metrics. One that has a field's name is `logged/NAME`, as is the learning rate in force.
    - `status`, which is `done`, `diverged`, `unfinished`, `failed` or `missing`, and any `error`.
    - `budget`, the steps that it is to take, and `goal`, the metric that says how good it is.

    Args:
        paths: Folders of runs, sweeps or experiments, or lists of them.
    """
    import pandas

    listed = [x for path in paths for x in (path if isinstance(path, list | tuple) else [path])]
    if not listed:
        raise InputError("There is nothing to load: give one or more folders.")
    runs = read_runs(listed)  # type: ignore[arg-type]
    fields, lengths = _told_apart(runs), [max(1, len(run.steps)) for run in runs]
    logged = sorted({name for run in runs for name in run.metrics} - {"seconds"})
    names = dict.fromkeys(name for own in fields for name in own if name not in FIRST)
    varied = [x for x in names if x in (METHOD, *logged) or len({own.get(x) for own in fields}) > 1]
    varied = sorted(varied, key=lambda name: name != METHOD)

    def each(values: Iterable[Any]) -> Any:
        return pandas.Series(list(values)).repeat(lengths).reset_index(drop=True)

    def joined(name: str) -> np.ndarray:
        pairs = zip((run.metrics.get(name) for run in runs), lengths, strict=True)
        return np.concatenate([np.full(n, np.nan) if x is None else x for x, n in pairs])

    columns = {"run": each(run.name for run in runs)}
    columns |= {name: each(own[name] for own in fields) for name in ("env", "algorithm")}
    columns["seed"] = each(run.seed for run in runs)
    for name in varied:
        columns[f"setting/{name}" if name in LAST else name] = each(x.get(name) for x in fields)
    columns["step"] = np.concatenate([run.steps if len(run.steps) else [0] for run in runs])
    for name in ("seconds", *logged):
        columns[LOGGED * (name in columns or name in LAST) + name] = joined(name)
    return pandas.DataFrame(columns | {x: each(getattr(run, x) for run in runs) for x in LAST})


def _told_apart(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """Each run's fields, with a number after the name of an object whose namesake differs."""
    known: dict[tuple[str, Any], list[Description]] = {}
    numbers: dict[tuple[str, Any, str], int] = {}
    found = []
    for run in runs:
        found.append(fields := dict(run.fields))
        for part, code in ((part, x) for part, x in run.code.items() if part in fields):
            key = part, fields[part], json.dumps(code)
            if key not in numbers:
                others = known.setdefault(key[:2], [])
                same = (i for i, other in enumerate(others) if difference(other, code) is None)
                numbers[key] = next(same, len(others))
                others += [code] * (numbers[key] == len(others))
            if numbers[key]:
                fields[part] = f"{fields[part]} #{numbers[key] + 1}"
    return found
