"""The devices that jppo may use. Like all of JAX, it follows `jax.default_device`."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jaxlib import xla_client

from jppo.base.errors import InputError

# XLA ends the process on a flag that it doesn't know, so only releases that were tried get them.
# pyproject.toml admits no others.
_TRIED_JAXLIB = ("0.10.", "0.11.")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def default() -> Any:
    """The device of this node on which new arrays and programs go."""
    named = jax.config.jax_default_device  # type: ignore[attr-defined]
    return named if is_named() else jax.local_devices(backend=named)[0]


def is_named() -> bool:
    """Whether the user has made one device the default, and not just a platform or nothing."""
    return not isinstance(jax.config.jax_default_device, str | None)  # type: ignore[attr-defined]


def are_cpus() -> bool:
    return default().platform == "cpu"


def of_platform() -> list[Any]:
    """All nodes' devices of the default's platform. On one node, the default comes first."""
    found = jax.devices(default().platform)
    first = found.index(default()) if jax.process_count() == 1 else 0
    return found[first:] + found[:first]


def check_nodes_alike() -> None:
    """Raise unless all nodes have equally many devices, as JAX's operations across them need."""
    counts = [len(jax.local_devices(node)) for node in range(jax.process_count())]
    if len(set(counts)) > 1:
        raise InputError(
            f"The nodes have {', '.join(map(str, counts))} devices, but must have equally many. On "
            f"CPUs, set JAX_NUM_CPU_DEVICES={min(counts)} on each node, or call "
            f"jppo.setup(cpu_devices={min(counts)})."
        )


@functools.cache
def inline(threads: int | None = None) -> Any:
    """A CPU device of jppo's own, which runs programs on the thread that calls them.

    Waking another thread takes longer than a small policy's step. JAX's own switch for this would
    last for the whole process, in which Ctrl-C could then not interrupt a long call. `threads` may
    share a large operation.
    """
    with environment_variable("PJRT_NPROC", str(threads or usable_cores())):
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    try:
        quota, period = map(int, _CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # no such file, or "max"
        return cores()
    return max(1, min(cores(), math.floor(quota / period)))


@functools.cache
def is_tried_jaxlib() -> bool:
    return version("jaxlib").startswith(_TRIED_JAXLIB)


@contextlib.contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    """Set it only for now, so that later child processes don't inherit it."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before
