"""How much memory a run needs, and how much a device has, without compiling anything."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
_UNFUSED = ("scan", "while", "dot_general", "conv_general_dilated")


def total_bytes(arrays: Iterable[Any]) -> int:
    return sum(x.size * x.dtype.itemsize for x in arrays if hasattr(x, "dtype"))


def peak_bytes(jaxpr: Any, *, fused: bool = False) -> int:
    """The most bytes that are alive at once, if the operations run as written.

    XLA fuses many of them, so the real figure is usually lower. With `fused`, only the results of
    loops and products count, which it can't fuse away, so the real figure is usually higher.
    """
    last_use = {id(var): i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.invars}
    last_use |= {id(var): len(jaxpr.eqns) for var in jaxpr.outvars}
    freed_after, alive, peak = [0] * (len(jaxpr.eqns) + 1), 0, 0
    for i, eqn in enumerate(jaxpr.eqns):
        for var in eqn.outvars if not fused or eqn.primitive.name in _UNFUSED else ():
            size = total_bytes([var.aval])
            alive += size
            freed_after[last_use.get(id(var), i)] += size
        inner = [getattr(x, "jaxpr", x) for x in jax.tree.leaves(list(eqn.params.values()))]
        within = (peak_bytes(x, fused=fused) for x in inner if hasattr(x, "eqns"))
        peak = max(peak, alive + max(within, default=0))
        alive -= freed_after[i]
    return peak


def device_bytes(num_devices: int) -> int | None:
    """The memory of each of `num_devices`, if it can be found. CPU devices share their host's."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    try:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
        memory = min(memory, int(_MEMORY_LIMIT.read_text()))
    return memory // min(num_devices, jax.local_device_count())


def check_fits(needed: int, num_devices: int, advice: str) -> None:
    """Raise if each of `num_devices` has fewer than `needed` bytes."""
    if (memory := device_bytes(num_devices)) is not None and needed > memory:
        where = f"each of its {num_devices} devices has" if num_devices > 1 else "its device has"
        raise ValueError(
            f"This run needs about {needed / 1e9:,.1f} GB of memory"
            f"{' on each device' * (num_devices > 1)}, but {where} {memory / 1e9:,.1f} GB. {advice}"
        )
