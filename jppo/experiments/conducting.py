"""One call of an experiment: match its settings, check them, plan the jobs, and run them."""

import contextlib
import json
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jppo.base.errors import InputError
from jppo.experiments.executing.dispatcher import Dispatcher
from jppo.experiments.executing.local import Slots
from jppo.experiments.executing.remote import HERE, LOCAL
from jppo.experiments.jobs import FINISHED, STOPPED, Work
from jppo.experiments.manifest import FAILURE, FILE, Entry, Manifest, read_manifest
from jppo.experiments.matching import Matcher
from jppo.experiments.planning import Run, missing_runs, plan_jobs
from jppo.experiments.specs import Spec, as_text
from jppo.runs.options import RunOptions
from jppo.runs.progress import say
from jppo.runs.storage import files
from jppo.runs.storage.folder import Folder
from jppo.sweeps.summary import as_table

_SECONDS_BETWEEN_LINES = 60
_LONGEST_ROW = 2**20


@dataclass(kw_only=True)
class Experiment:
    """`prepare` writes nothing, and `carry_out` does what it has planned.

    Attributes:
        is_split: Whether the runs of a batch get their own folders at its end.
    """

    out: Path
    options: RunOptions
    dispatcher: Dispatcher
    runs_per_job: int | None = None
    is_split: bool = True

    def prepare(self, specs: Sequence[Spec], seeds: Sequence[int]) -> dict[Hashable, Entry]:
        """Raises for the first mistake in any setting. It gives the entries, by the specs' keys."""
        if Folder(self.out).record_file.exists():
            raise InputError(f"{self.out} holds a run. Give the experiment a folder of its own.")
        self._stored = read_manifest(self.out)
        self._manifest = manifest = read_manifest(self.out) or Manifest()
        self._matcher, dispatcher = Matcher(manifest, self.out, self.options), self.dispatcher
        matched = self._matcher.match(specs, seeds)
        missing = missing_runs(manifest, self.out, matched, seeds)
        self._counts = len(matched) * len(seeds), sum(map(len, missing.values()))

        has_begun = any((self.out / run.folder).exists() for x in missing.values() for run in x)
        cores = manifest.cores if has_begun or _has_open_batch(manifest, missing) else None
        count = sum(self._jobs_for(runs) for runs in missing.values())
        groups = [[*{id(run.spec): run.spec for run in runs}.values()] for runs in missing.values()]
        dispatcher.check(groups, count, cores)
        for program, runs in missing.items():
            found = dispatcher.checked[program]
            for run in runs if found.failure is None else ():
                run.entry.chosen, run.entry.env_name = dict(found.chosen), found.env_name

        self._slots: Slots | None = None
        if dispatcher.place == LOCAL and missing:
            each = (dispatcher.checked[program] for program in missing)
            self._slots = dispatcher.slots(count, max(4 * x.held + x.working for x in each), cores)
            manifest.cores = self._slots.cores
        memory, size = dispatcher.memory(self._slots), self.runs_per_job
        self._works = plan_jobs(
            manifest, self.out, missing, dispatcher.checked, memory, size, self.is_split
        )
        return {spec.key: entry for entry, spec in matched}

    @property
    def has_work(self) -> bool:
        return bool(self._works)

    @property
    def is_batched(self) -> bool:
        return len(self._works) == 1

    def overview(self) -> list[str]:
        (total, left), dispatcher, slots = self._counts, self.dispatcher, self._slots
        changes = [
            f"{as_text(old.label) or 'The setting'}: {text}. The earlier runs no longer count, and "
            f"stay in {self.out / old.folder}."
            for old, text in self._matcher.changes
        ]
        if not left:
            return [*changes, f"All {total:,} runs in {self.out} are done."]
        where = {HERE: "in this process"}.get(dispatcher.place, f"through {dispatcher.place}")
        if slots is not None:
            each = "a GPU" if slots.gpus else _counted(slots.cores, "core")
            where = f"{slots.jobs} at a time, each on {each}"
        return [
            *changes,
            f"Of {_counted(total, 'run')} in {self.out}, {total - left:,} are done. The others "
            f"take {_counted(len(self._works), 'job')}, {where}"
            f"{f', since {dispatcher.reason}' if dispatcher.reason else ''}.",
        ]

    def plan(self) -> list[str]:
        """A table of the jobs."""
        rows = [
            [
                i,
                len(work.runs),
                f"{spec.config.actual_timesteps:,}",
                f"{_step_in(work):,}",
                _name(work),
            ]
            for i, (spec, work) in enumerate(self._works, 1)
        ]
        return [as_table([["job", "runs", "steps", "done", "settings"], *rows])] if rows else []

    def carry_out(self, *, is_talking: bool) -> list[tuple[Work, str]]:
        """The jobs that have failed, each with its cause."""
        failed, self._said = [], time.monotonic()
        with Folder(self.out).locked(), contextlib.ExitStack() as stack:
            if read_manifest(self.out) != self._stored:
                raise InputError(f"Another process has just changed {self.out}. Try again.")
            self._write()
            stack.callback(self._write)
            wait = self._say_progress if is_talking else lambda: None
            for i, (work, outcome) in enumerate(self._outcomes(stack, wait), 1):
                if outcome not in (FINISHED, STOPPED):
                    failed.append((work, outcome))
                    outcome = f"failed: {summary_of(work, outcome)}"
                if is_talking:
                    self._said = time.monotonic()
                    say(f"[{i}/{len(self._works)}] {_name(work)}: {outcome}")
        return failed

    def _outcomes(
        self, stack: contextlib.ExitStack, wait: Callable[[], None]
    ) -> Iterator[tuple[Work, str]]:
        sound = []
        for spec, work in self._works:
            if (failure := self.dispatcher.checked[spec.program].failure) is None:
                sound.append((spec, work))
            else:
                work.note_failure(failure)
                yield work, failure
        yield from stack.enter_context(
            contextlib.closing(self.dispatcher.run(sound, self._slots, wait))
        )

    def _jobs_for(self, runs: Sequence[Run]) -> int:
        """A guess, from before the checks."""
        size = 1 if runs[0].spec.is_host else self.runs_per_job or len(runs)
        return -(-len(runs) // size)

    def _write(self) -> None:
        self._matcher.note_state()
        files.write_json(self.out / FILE, self._manifest.entries())

    def _say_progress(self) -> None:
        if time.monotonic() - self._said > _SECONDS_BETWEEN_LINES:
            self._said = time.monotonic()
            sizes = [(len(x.runs), spec.config.actual_timesteps, x) for spec, x in self._works]
            done = sum(runs * (steps if x.is_done() else _step_in(x)) for runs, steps, x in sizes)
            say(
                f"{done / sum(runs * steps for runs, steps, _ in sizes):.0%} of the steps are done."
            )


def summary_of(work: Work, cause: str) -> str:
    first, *rest = cause.strip().splitlines()
    return f"{first.rstrip('.')}. See {work.path / FAILURE}." if rest else first


def _has_open_batch(manifest: Manifest, missing: dict[Hashable, list[Run]]) -> bool:
    left = {run.folder for runs in missing.values() for run in runs}
    return any(run in left for batch in manifest.batches for run in batch.runs)


def _name(work: Work) -> str:
    if not work.is_batch:
        return work.folder
    first, *others = dict.fromkeys(run.partition("/")[0] for run in work.runs)
    return f"{first} and {len(others)} more" if others else first


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _step_in(work: Work) -> int:
    """That of the last whole row of its log."""
    path = Folder(work.path).log
    with contextlib.suppress(OSError, ValueError, LookupError), path.open("rb") as log:
        log.seek(max(0, log.seek(0, 2) - _LONGEST_ROW))
        return json.loads(log.read().split(b"\n")[-2])["step"]
    return 0
