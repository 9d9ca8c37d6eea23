"""Loading the compiled kernel, and the switch that turns it on."""

import ctypes
import functools
import os
from pathlib import Path

import jax

from jppo.base.errors import InputError
from jppo.compile import devices
from jppo.compile.kernels.build import FOLDER, INSTRUCTION_SETS, library_name

TARGET = "jppo_kernel"

_chosen: str | None = None
_TURNED_OFF = "is turned off"
_reason = "is off until jppo.setup() is called"


@functools.cache
def load(path: Path | None = None) -> tuple[str, ...]:
    """Give XLA the library, and return the instruction sets that this CPU has, fastest first."""
    library = ctypes.CDLL(str(path or FOLDER / library_name()))
    library.jppo_can_run.restype = ctypes.c_bool
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.jppo_kernel), platform="cpu")
    return tuple(name for name in INSTRUCTION_SETS if library.jppo_can_run(name.encode()))


def switch(on: bool) -> None:
    """Choose the path of the networks that are made from now on."""
    global _chosen, _reason
    _chosen, _reason = None, _TURNED_OFF
    if not on:
        return
    if not (FOLDER / library_name()).exists():
        _reason = "was not built. To build it, install jppo again with a C++ compiler present"
        return
    try:
        found = load()
    except (OSError, jax.errors.JaxRuntimeError) as error:
        _reason = f"does not load: {error}"
        return
    if (name := os.environ.get("JPPO_KERNEL") or found[0]).lower() not in found:
        raise InputError(
            f"JPPO_KERNEL is {name!r}, but the kernel's instruction sets on this CPU are "
            f"{', '.join(found)}. Name one of those, or unset it."
        )
    _chosen = name.lower()


def chosen() -> str | None:
    """The instruction set of the kernel, or None for plain XLA."""
    return _chosen if _chosen and devices.are_cpus() else None


def is_turned_off() -> bool:
    """Whether the user has asked for plain XLA."""
    return _reason is _TURNED_OFF and _chosen is None


def why_off() -> str:
    """The end of a sentence that starts with the kernel."""
    return _reason
