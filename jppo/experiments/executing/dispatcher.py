"""`Dispatcher`: it checks programs as they will be run, and hands their jobs to an executor."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jppo.base.errors import InputError
from jppo.compile import devices, footprint
from jppo.config.parsers import optional, parse_argument, whole
from jppo.experiments import jobs
from jppo.experiments.executing import sending
from jppo.experiments.executing.local import LocalProcesses, Slots, choose_slots, usable_gpus
from jppo.experiments.executing.processes import Context, Died
from jppo.experiments.executing.remote import HERE, LOCAL, Task, make_remote, read_executor
from jppo.experiments.jobs import BUSY, STOPPED, Checked, Work
from jppo.experiments.specs import Spec, as_text, naming
from jppo.hosted.workers.parcels import CannotSend, Parcel, check_settings
from jppo.runs.options import RunOptions
from jppo.runs.storage.folder import Folder, FolderInUse

# A cluster's jobs are checked on the CPU of this machine, which may be much smaller than theirs.
_FOR_A_CLUSTER = {"JAX_PLATFORMS": "cpu", "JPPO_MEMORY_GB": "inf"}
_BYTES_OF_A_CLUSTERS_JOB = 4e9
_MOST_IN_AN_ARRAY = 500
_SECONDS_BETWEEN_LOOKS = (0.02, 1.0)


class Dispatcher(contextlib.AbstractContextManager["Dispatcher"]):
    """By default jobs run in local processes, or in this one wherever those would differ.

    Attributes:
        place: "here", "local", or else what the executor is called.
        reason: Why it has chosen this process, if it has.
        checked: By program.
    """

    def __init__(self, executor: Any, options: RunOptions, out: Path) -> None:
        name, own = read_executor(executor)
        self._options, self._is_chosen, self._context = options, executor is None, Context()
        self._most = parse_argument("jobs", optional(whole()), own.get("jobs"))
        self.reason = _against_processes(options) if self._is_chosen else ""
        self.place = HERE if self.reason else name or type(executor).__name__
        self._remote: Any = None if name else executor
        self._make_remote = lambda: make_remote(self.place, own, out)
        if self.place != HERE and os.name != "posix":
            raise InputError("Jobs in other processes need Linux or macOS. Set executor='here'.")
        self._stack, self._cpu_devices = contextlib.ExitStack(), 1
        self._local: LocalProcesses | None = None
        self._parcels: dict[Hashable, Parcel] = {}
        self._traced: Callable[[Hashable], jobs.Traced] = functools.lru_cache(4)(lambda program: {})
        self.checked: dict[Hashable, Checked] = {}

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self._stop_processes()

    def check(self, groups: Sequence[Sequence[Spec]], count: int, cores: int | None) -> None:
        """Raises for the first mistake. Each group is one program. All will take `count` jobs."""
        groups = [group for group in groups if group[0].program not in self.checked]
        self._cpu_devices = max(
            [self._cpu_devices, *(x[0].config.num_devices or 1 for x in groups)]
        )
        if self._is_chosen and self._cpu_devices > 1 and usable_gpus():
            self._stay("a run needs several GPUs")
        if groups and self.place != HERE:
            slots = self.slots(count, 0, cores) if self.place == LOCAL else self._for_checks(groups)
            try:
                self._check_there(groups, self._processes(slots))
            except CannotSend as error:
                if not self._is_chosen:
                    raise InputError(
                        f"{error} To run it in this process, set executor='here'."
                    ) from None
                self._stay(str(error).rstrip("."))
        for group in (group for group in groups if group[0].program not in self.checked):
            self.checked[group[0].program] = self._check_here(group)

    def slots(self, count: int, needed: float, cores: int | None) -> Slots:
        """Those for `count` local jobs, of which the largest `needed` that many bytes."""
        return choose_slots(min(count, self._most or count), needed, cores, self._cpu_devices)

    def memory(self, slots: Slots | None) -> float:
        """What the runs of one job may use."""
        if self.place not in (HERE, LOCAL):
            return _BYTES_OF_A_CLUSTERS_JOB
        return (slots and slots.memory) or footprint.device_bytes(1) or _BYTES_OF_A_CLUSTERS_JOB

    def run(
        self, works: Sequence[tuple[Spec, Work]], slots: Slots | None, wait: Callable[[], None]
    ) -> Generator[tuple[Work, str], None, None]:
        """Each work and what it has come to, as they end. `wait` is called in between."""
        ready, busy, running = list(works), list[tuple[Spec, Work]](), dict[Any, Any]()
        pause, longest = _SECONDS_BETWEEN_LOOKS[0], _SECONDS_BETWEEN_LOOKS[self.place != LOCAL]
        try:
            while ready or busy or running:
                busy += [x for x in ready if _is_in_use(x[1])]
                ready, ended = [x for x in ready if not any(x is y for y in busy)], []
                if self.place != HERE:
                    self._submit(ready, slots, running)
                    ready = []
                elif ready:
                    spec, work = item = ready.pop(0)
                    ended = [
                        (item, jobs.train(spec, self._options, work, self._traced(spec.program)))
                    ]
                for future in [future for future in running if future.done()]:
                    ended.append((item := running.pop(future), _outcome(future, item[1])))
                for item, outcome in ended:
                    if outcome == BUSY:
                        busy.append(item)
                    else:
                        yield item[1], outcome
                if not ended:
                    wait()
                    time.sleep(pause)
                    ready, busy, pause = ready + busy, [], min(2 * pause, longest)
        finally:
            for future in running:
                future.cancel()

    def _submit(self, works: list[tuple[Spec, Work]], slots: Slots | None, running: Any) -> None:
        if works and slots is None and self._remote is None:
            self._remote = self._make_remote()
            self._stack.callback(getattr(self._remote, "shutdown", int))
        if slots is None:
            self._stop_processes()  # which have done the checks
        for start in range(0, len(works), _MOST_IN_AN_ARRAY):
            futures = []
            with getattr(self._remote, "batch", contextlib.nullcontext)():  # submitit's array
                for spec, work in (some := works[start : start + _MOST_IN_AN_ARRAY]):
                    arguments = self._parcels[spec.program], work, slots and slots.memory
                    if slots is not None:
                        futures.append(self._processes(slots).submit(sending.train, *arguments))
                    else:
                        task = Task(self._context, sending.train, arguments, self._cpu_devices)
                        futures.append(self._remote.submit(task))
            running |= dict(zip(futures, some, strict=True))

    def _check_there(self, groups: Sequence[Sequence[Spec]], local: LocalProcesses) -> None:
        def submit(group: Sequence[Spec], is_whole: bool) -> Any:
            parcel = sending.pack(group[0], self._options, is_whole=is_whole)
            self._parcels[group[0].program] = parcel
            return local.submit(sending.check, parcel, [spec.values for spec in group])

        futures = []
        for group in groups:
            with _sending(group[0]):
                futures.append(submit(group, is_whole=False))
        for group, future in zip(groups, futures, strict=True):
            try:
                with _sending(group[0]):
                    found = future.result()
                    if isinstance(found, sending.Refusal) and found.is_of_the_parcel:
                        found = submit(group, is_whole=True).result()
                    if not isinstance(found, sending.Refusal):
                        check_settings(found[1])
            except Died as death:
                found = Checked(failure=str(death)), {}
            if isinstance(found, sending.Refusal):
                self._check_here(group)  # which raises for a mistake, with its traceback
                with _sending(group[0]):
                    raise CannotSend(f"it fails there: {found.cause.splitlines()[0].rstrip('.')}")
            self.checked[group[0].program] = found[0]

    def _check_here(self, group: Sequence[Spec]) -> Checked:
        with naming(_shared([spec.label for spec in group])):
            return jobs.check(group[0], self._options, [spec.values for spec in group])

    def _for_checks(self, groups: Sequence[Any]) -> Slots:
        return Slots(min(len(groups), devices.usable_cores(), 4), 1, self._cpu_devices)

    def _processes(self, slots: Slots) -> LocalProcesses:
        if self._local is None or self._local.slots != slots:
            self._stop_processes()
            variables = _FOR_A_CLUSTER if self.place != LOCAL else {}
            if self.place == LOCAL and not slots.gpus:
                variables = {"JAX_PLATFORMS": "cpu"}
            self._local = LocalProcesses(slots, self._context, variables)
        return self._local

    def _stay(self, reason: str) -> None:
        self.place, self.reason = HERE, reason
        self._stop_processes()

    def _stop_processes(self) -> None:
        if self._local is not None:
            self._local.shutdown()
            self._local = None


def _against_processes(options: RunOptions) -> str:
    if options.callback is not None:
        return "there is a callback"
    if os.name != "posix" or jax.process_count() > 1:
        return "this system can't have others"
    return "" if devices.are_cpus() or usable_gpus()[1:] else "it has the accelerator"


@contextlib.contextmanager
def _sending(spec: Spec) -> Iterator[None]:
    try:
        yield
    except CannotSend as error:
        who = f"the setting {as_text(spec.label)}".strip()
        raise CannotSend(f"another process can't have {who}, since {error}.") from error


def _shared(labels: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {k: x for k, x in labels[0].items() if all(other.get(k) == x for other in labels)}


def _is_in_use(work: Work) -> bool:
    """As by a job of an earlier call, which goes on when that call is killed."""
    if not (folder := Folder(work.path)).lock_file.exists():
        return False
    with contextlib.suppress(FolderInUse), folder.locked():
        return False
    return True


def _outcome(future: Any, work: Work) -> str:
    try:
        found = future.result()
    except Exception as error:
        if work.is_done():
            return jobs.FINISHED
        if isinstance(error, Died) and error.was_stopped:
            return STOPPED
        found = sending.Refusal(str(error).strip() or type(error).__name__, False)
    if isinstance(found, sending.Refusal):
        work.note_failure(found := found.cause)
    return found
