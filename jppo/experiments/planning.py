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
    used, planned = {batch.number for batch in manifest.batches}, list[tuple[Spec, Work]]()
    numbers = itertools.count(max(used, default=0) + 1)

    def add(spec: Spec, folder: str, batch: Batch) -> None:
        own = {"runs": batch.runs, "values": batch.values, "labels": batch.labels}
        planned.append((spec, Work(out=out.absolute(), folder=folder, is_split=is_split, **own)))  # type: ignore[arg-type]

    kept = []
    for batch in manifest.batches:
        members = [left[run] for run in batch.runs if run in left]
        has_begun = (out / batch.folder).exists()
        new = [run for run in members if not (out / run.folder).exists()]
        is_as_planned = len(new) == len(batch.runs) and len(new) <= (runs_per_job or len(new))
        if has_begun or is_as_planned or not members:
            kept.append(batch)
        if members and (has_begun or is_as_planned):
            add(members[0].spec, batch.folder, batch)
            for run in members:
                del left[run.folder]
    manifest.batches = kept

    for program, runs in missing.items():
        found, runs = checked[program], [run for run in runs if run.folder in left]
        alone = [x for x in runs if not found.can_batch or (out / x.folder).exists()]
        for run in alone:
            add(run.spec, run.folder, _batch_of(0, [run]))
        runs = [run for run in runs if found.can_batch and not (out / run.folder).exists()]
        fitting = int(_MEMORY_FOR_STATES * memory // (_COPIES * found.held + 1))
        size = max(1, min(fitting, runs_per_job or _MOST_RUNS_IN_A_JOB))
        count = math.ceil(len(runs) / size)
        for i in range(count):
            some = runs[i * len(runs) // count : (i + 1) * len(runs) // count]
            if some[1:]:
                manifest.batches.append(batch := _batch_of(next(numbers), some))
            add(
                some[0].spec,
                *((batch.folder, batch) if some[1:] else (some[0].folder, _batch_of(0, some))),
            )
    return planned


def _batch_of(number: int, runs: Sequence[Run]) -> Batch:
    first = runs[0].spec.values
    varied = [name for name in first if any(run.spec.values[name] != first[name] for run in runs)]
    labels = [{**{name: x.spec.values[name] for name in varied}, "seed": x.seed} for x in runs]
    return Batch(number=number, runs=[run.folder for run in runs], values=first, labels=labels)
