"""`Forker`: a fresh Python that imports jppo once, and then forks each worker.

It never runs JAX, so it has no threads, and it never imports the user's script. When the process
that started it is gone, however that ended, it ends the workers and all that they have started.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any

import jax

from jppo.hosted.base import EnvironmentFailure
from jppo.hosted.workers import worker

_START = str(Path(__file__).with_name("start.py"))
_NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
_OF_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# The seconds that environments have to close in: in a hurry, and after a run that has gone well.
HURRIED, PATIENT = 1.0, 60.0


class Forker:
    """It knows each worker by a number."""

    def __init__(self) -> None:
        self._line, theirs = multiprocessing.Pipe()
        self._count, x64 = 0, str(jax.config.jax_enable_x64)  # type: ignore[attr-defined]
        own = {**_NO_ACCELERATOR, "JAX_ENABLE_X64": x64, "PJRT_NPROC": "1"}
        paths = [os.fspath(path) for path in sys.path]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", _START, str(theirs.fileno()), str(os.getpid()), *paths],
                env={**dict.fromkeys(_OF_THREADS, "1"), **os.environ, **own},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # which leaves Ctrl-C to the run
            )
        self._has_answered = False

    def fork(self, files: Sequence[int]) -> tuple[int, Connection]:
        """A new worker's number and the line to it, at once. `worker.serve` gets the `files`."""
        ours, theirs = multiprocessing.Pipe()
        with theirs, self._reporting():
            self._line.send(("fork", 1 + len(files), sys.argv))
            for file in (theirs.fileno(), *files):
                send_handle(self._line, file, self._process.pid)
        self._count += 1
        return self._count - 1, ours

    def is_alive(self, number: int) -> bool:
        return self._ask("is_alive", number)

    def show_place(self, number: int) -> None:
        """Make it write its traceback."""
        self._ask("show_place", number)

    def end(self, numbers: Sequence[int], seconds: float) -> list[int]:
        """Their exit codes. Those that have not ended after that long are killed."""
        return [] if self._is_importing() else self._ask("end", numbers, seconds)

    def close(self) -> None:
        if self._is_importing():
            self._process.kill()
        self._line.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5 * HURRIED)

    def _is_importing(self) -> bool:
        """It says when it is done, and has forked nobody until then."""
        return not (self._has_answered or self._line.poll())

    def _ask(self, *request: Any) -> Any:
        with self._reporting():
            self._line.send(request)
            answer = None
            while answer is None or answer[0] != request:  # a signal may have left one unread
                answer = self._line.recv()
        self._has_answered = True
        return answer[1]

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            raise EnvironmentFailure(
                "The process that starts the environments' workers has ended, with the status "
                f"{self._process.wait()}. To do without workers, set env_workers=0."
            ) from None


def serve(handle: int, parent: int) -> None:
    """The forker's own program."""
    line, workers = Connection(handle), dict[int, Any]()
    for number in (signal.SIGINT, signal.SIGTERM):  # a scheduler may signal every process of a job
        signal.signal(number, lambda *_: None)
    count = 0
    try:
        line.send(("imported", None))
        # A child of the parent may hold the line open after the parent's end.
        while os.getppid() == parent:
            if not line.poll(0.5):
                continue
            match request := line.recv():
                case ("fork", length, argv):
                    files = [recv_handle(line) for _ in range(length)]
                    workers[count] = multiprocessing.get_context("fork").Process(
                        target=_become_worker, args=(line, argv, *files)
                    )
                    workers[count].start()
                    count += 1
                    for file in files:
                        os.close(file)
                case ("is_alive", number):
                    line.send((request, workers[number].is_alive()))
                case ("show_place", number):
                    if workers[number].is_alive():
                        os.kill(workers[number].pid, signal.SIGUSR1)
                    line.send((request, None))
                case ("end", numbers, seconds):
                    ending = [workers.pop(number) for number in numbers if number in workers]
                    line.send((request, _end(ending, seconds)))
    except (EOFError, ConnectionError):
        pass
    finally:
        _end([*workers.values()], HURRIED)
    os._exit(0)  # which skips JAX's slow farewell


def _become_worker(forkers: Connection, argv: list[str], handle: int, *files: int) -> None:
    forkers.close()
    os.setpgid(0, 0)
    sys.argv = argv
    for file in (handle, *files):
        os.set_inheritable(file, False)
    worker.serve(Connection(handle), *files)


def _end(workers: list[Any], seconds: float) -> list[int]:
    deadline = time.monotonic() + seconds
    for process in workers:
        process.terminate()
    for process in workers:
        # `join` would wait for a simulator's own children, which hold its sentinel open.
        while process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.002)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
    return [process.exitcode for process in workers]
