"""Which jobs an experiment still needs."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jppo.experiments.jobs import Checked, Work, is_done
from jppo.experiments.manifest import Batch, Entry, Manifest
from jppo.experiments.specs import Spec

_MOST_RUNS_IN_A_JOB = 256
# A batch holds its states, a copy to save and one that is being written. Its layout then keeps the
# work on them within the rest of the memory.
_COPIES, _MEMORY_FOR_STATES = 3, 0.5


class Run(NamedTuple):
    entry: Entry
    spec: Spec
    seed: int

    @property
    def folder(self) -> str:
        return self.entry.run(self.seed)


def missing_runs(
    manifest: Manifest, out: Path, matched: Sequence[tuple[Entry, Spec]], seeds: Sequence[int]
) -> dict[Hashable, list[Run]]:
    """Those that are not done, by program."""
    whole = {run for x in manifest.batches if is_done(out / x.folder) for run in x.runs}
    found: dict[Hashable, list[Run]] = {}
    for run in (Run(entry, spec, seed) for entry, spec in matched for seed in seeds):
        if run.folder not in whole and not is_done(out / run.folder):
            found.setdefault(run.spec.program, []).append(run)
    return found


def plan_jobs(
    manifest: Manifest,
    out: Path,
    missing: Mapping[Hashable, Sequence[Run]],
    checked: Mapping[Hashable, Checked],
    memory: float,
    runs_per_job: int | None,
    is_split: bool,
) -> list[tuple[Spec, Work]]:
    """It brings the `manifest`'s batches up to date. One that has begun stays as it is."""
    left = {run.folder: run for runs in missing.values() for run in runs}
    numbers = itertools.count(max((batch.number for batch in manifest.batches), default=0) + 1)
    planned: list[tuple[Spec, Batch]] = []
    for batch in [*manifest.batches]:
        members = [left[run] for run in batch.runs if run in left]
        new = [run for run in members if not (out / run.folder).exists()]
        is_as_planned = len(batch.runs) == len(new) <= (runs_per_job or len(new))
        if members and (is_as_planned or (out / batch.folder).exists()):
            planned.append((members[0].spec, batch))
            for run in members:
                del left[run.folder]
        elif members:
            manifest.batches.remove(batch)

    for program, runs in missing.items():
        found, runs = checked[program], [run for run in runs if run.folder in left]
        fitting = int(_MEMORY_FOR_STATES * memory // (_COPIES * found.held + 1))
        size = max(1, min(fitting, runs_per_job or _MOST_RUNS_IN_A_JOB)) if found.can_batch else 1
        alone = [[run] for run in runs if (out / run.folder).exists()]
        for some in alone + _dealt([x for x in runs if not (out / x.folder).exists()], size):
            planned.append(
                (some[0].spec, batch := _batch_of(next(numbers) if some[1:] else 0, some))
            )
            manifest.batches += [batch] if some[1:] else []
    return [(spec, Work(out=out.absolute(), is_split=is_split, **vars(x))) for spec, x in planned]


def _dealt(runs: list[Run], size: int) -> list[list[Run]]:
    """Into as few groups of at most that `size` as there can be, and as equal ones."""
    count = math.ceil(len(runs) / size)
    return [runs[i * len(runs) // count : (i + 1) * len(runs) // count] for i in range(count)]


def _batch_of(number: int, runs: Sequence[Run]) -> Batch:
    first = runs[0].spec.values
    varied = [name for name in first if any(run.spec.values[name] != first[name] for run in runs)]
    labels = [{**{name: x.spec.values[name] for name in varied}, "seed": x.seed} for x in runs]
    return Batch(number=number, runs=[run.folder for run in runs], values=first, labels=labels)
