"""`LocalProcesses`: the default executor, whose jobs share this machine's cores or GPUs."""

import os
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from jppo.compile import devices, footprint
from jppo.experiments.executing.processes import Context, Died, Process
from jppo.experiments.executing.sending import Refusal

# What a process holds before it trains anything.
_BYTES_OF_A_PROCESS = 1e9


class Slots(NamedTuple):
    """That many `jobs` at once, each with `cores` and CPU `devices`, and one of `gpus`."""

    jobs: int
    cores: int
    devices: int = 1
    gpus: tuple[str, ...] = ()

    @property
    def memory(self) -> float | None:
        """What each may use of the main memory, if it trains there."""
        total = None if self.gpus else footprint.main_memory_bytes()
        return total and total / self.jobs


def usable_gpus() -> tuple[str, ...]:
    """By the names that CUDA_VISIBLE_DEVICES takes."""
    if devices.default().platform != "gpu":
        return ()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(i) for i in range(jax.local_device_count())]
    own = [devices.default()] if devices.is_named() else jax.local_devices()
    return tuple(names[device.id] for device in own)


def choose_slots(jobs: int, needed: float, cores: int | None, cpu_devices: int) -> Slots:
    """For that many `jobs`, of which the largest `needed` that many bytes.

    `cores` are those that each had before, which it keeps.
    """
    gpus, total = usable_gpus(), devices.usable_cores()
    memory = footprint.main_memory_bytes() or float("inf")
    fitting = memory // (_BYTES_OF_A_PROCESS + (0 if gpus else needed))
    count = int(max(1, min(jobs, fitting, len(gpus) or total // (cores or cpu_devices))))
    return Slots(count, min(total, cores or max(1, total // count)), cpu_devices, gpus)


class LocalProcesses(ThreadPoolExecutor):
    """Each slot keeps its process, and so its compiled programs, from one job to the next."""

    def __init__(self, slots: Slots, context: Context, variables: dict[str, str]) -> None:
        super().__init__(slots.jobs)
        self.slots, self._context, self._variables = slots, context, variables
        self._processes: dict[int, Process] = {}
        self._free, self._is_closed = queue.LifoQueue[int](), False
        for slot in reversed(range(slots.jobs)):
            self._free.put(slot)

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:  # type: ignore[override]
        return super().submit(self._call, function, arguments)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Jobs that are under way save their runs, and end."""
        self._is_closed = True
        super().shutdown(wait=False, cancel_futures=True)
        for process in [*self._processes.values()]:
            process.stop()
        for process in [*self._processes.values()]:
            process.close()
        super().shutdown()

    def _call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        slot = self._free.get()
        try:
            was_used = slot in self._processes
            found = self._process(slot).call(function, *arguments)
            if was_used and isinstance(found, Refusal) and found.is_of_the_parcel:
                self._processes.pop(slot).close()  # an earlier job may have changed a module
                found = self._process(slot).call(function, *arguments)
            return found
        except Died:
            if not self._is_closed:
                self._processes.pop(slot).close()
            raise
        finally:
            self._free.put(slot)

    def _process(self, slot: int) -> Process:
        if slot not in self._processes:
            slots, variables = self.slots, self._variables
            if slots.gpus:  # of which this process may already hold a part
                own = {"CUDA_VISIBLE_DEVICES": slots.gpus[slot]}
                variables = variables | own | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            self._processes[slot] = Process(self._context, slots.cores, slots.devices, variables)
            if self._is_closed:
                self._processes[slot].stop()
        return self._processes[slot]
