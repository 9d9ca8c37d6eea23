"""`Process`: a fresh Python on cores of its own, which does jobs for the one that started it.

So a job never runs in a fork of a process with JAX's threads, never imports the user's script, and
can crash without harm. When its parent is gone, however that ended, it saves its runs and ends.
"""

import contextlib
import functools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import filelock
import jax

from jppo.compile.kernels import library
from jppo.runs.process import setup

# Before any library counts the cores. A scheduler's warning is for the parent.
_START = """
import json, os, signal, sys
handle, cores, sys.path[:] = json.loads(sys.argv.pop())
cores and os.sched_setaffinity(0, cores)
[signal.signal(x, signal.SIG_IGN) for x in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)]
from jppo.experiments.executing.processes import serve
serve(handle)
"""
# Those settings of JAX that bear on what a program computes.
_FLAGS = (
    *("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl"),
    *("jax_threefry_partitionable", "jax_debug_nans", "jax_debug_infs", "jax_disable_jit"),
)
_SECONDS_TO_SAVE = 60


class Died(Exception):
    """The process has ended within a job, with this `status`."""

    def __init__(self, status: int) -> None:
        self.was_stopped = status in (128 + signal.SIGINT, 128 + signal.SIGTERM, -signal.SIGTERM)
        how = f"the signal {signal.Signals(-status).name}" if status < 0 else f"the status {status}"
        hint = ", as happens when memory runs out" * (status == -signal.SIGKILL)
        super().__init__(f"Its process ended with {how}{hint}.")


@dataclass(frozen=True)
class Context:
    """What a job takes over from the process that has called jppo."""

    folder: str = field(default_factory=os.getcwd)
    paths: list[str] = field(default_factory=lambda: [*map(os.path.abspath, sys.path)])
    flags: dict[str, Any] = field(
        default_factory=lambda: {x: getattr(jax.config, x) for x in _FLAGS}
    )
    cache: str | None = field(default_factory=lambda: jax.config.jax_compilation_cache_dir)  # type: ignore[attr-defined]
    kernels: bool = field(default_factory=lambda: not library.is_turned_off())


class Process:
    """It has as many CPU devices as `cores`, or else `devices` if those are more."""

    def __init__(
        self, context: Context, cores: int, devices: int, variables: Mapping[str, str]
    ) -> None:
        self._claims = contextlib.ExitStack()
        self._line, theirs = multiprocessing.Pipe()
        arguments = json.dumps([theirs.fileno(), _claim_cores(cores, self._claims), context.paths])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, arguments],
                cwd=context.folder if os.path.isdir(context.folder) else None,
                env={**os.environ, "OMP_NUM_THREADS": str(cores), **variables},
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
        self._line.send((_set_up, (context, max(cores, devices))))
        self._is_new = True

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            if self._is_new:
                self._is_new = bool(self._receive())
            self._line.send((function, arguments))
            return self._receive()
        except (EOFError, OSError):
            raise Died(self._process.wait()) from None

    def stop(self) -> None:
        """Make it save and end. This may be called from any thread."""
        self._process.terminate()

    def close(self) -> None:
        self.stop()
        try:
            self._process.wait(_SECONDS_TO_SAVE)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._process.communicate()
        self._claims.close()

    def _receive(self) -> Any:
        while not self._line.poll(1):  # a simulator's own child may hold the line open
            if self._process.poll() is not None and not self._line.poll():
                raise EOFError
        return self._line.recv()


def _claim_cores(count: int, claims: contextlib.ExitStack) -> list[int]:
    """Those that no other job of this user has, as far as there are any."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    allowed, own = list(os.sched_getaffinity(0)), list[int]()
    random.SystemRandom().shuffle(allowed)  # other users' jobs don't see these claims
    folder = Path(tempfile.gettempdir(), f"jppo-cores-{os.getuid()}")
    for core in allowed:
        with contextlib.suppress(OSError):  # as is a lock that is taken
            folder.mkdir(mode=0o700, exist_ok=True)
            if len(own) < count and folder.lstat().st_uid == os.getuid():
                lock = filelock.FileLock(folder / str(core), thread_local=False)
                claims.enter_context(lock.acquire(blocking=False))
                own.append(core)
    return [*own, *(core for core in allowed if core not in own)][:count]


def serve(handle: int) -> None:
    """The process's own program."""
    line, lifeline = Connection(handle), os.dup(0)
    os.set_inheritable(handle, False)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=functools.partial(_end_with, lifeline), daemon=True).start()
    status = 0
    try:
        while True:
            function, arguments = line.recv()
            line.send(function(*arguments))
    except (EOFError, ConnectionError):
        pass
    except (KeyboardInterrupt, SystemExit) as stop:
        status = code if isinstance(code := getattr(stop, "code", 130), int) else 1
    sys.stdout.flush()
    os._exit(status)  # which does not wait for an update that is still under way


def _end_with(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _set_up(context: Context, devices: int) -> None:
    for name, value in context.flags.items():
        jax.config.update(name, value)
    setup(devices, compilation_cache=context.cache or False, kernels=context.kernels)
