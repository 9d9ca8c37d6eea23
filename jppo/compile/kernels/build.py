"""Compiling the kernel. The package's build runs this file alone, so it imports nothing of jppo.

After a change to the C++ files in a checkout, run `python jppo/compile/kernels/build.py`.
"""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
# For each architecture, with the fastest first. Each also has the portable kernel.
_OWN_SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {"avx512": ["-mavx512f", "-mavx2", "-mfma"], "avx2": ["-mavx2", "-mfma"]},
    "aarch64": {"neon": []},
}
INSTRUCTION_SETS = (*(name for own in _OWN_SETS.values() for name in own), "portable")
# Never -ffast-math, under which NaN and infinity would get lost.
_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-pthread", "-w"]


def library_name() -> str:
    """It has a checksum of the sources, so that a library of other sources is never loaded."""
    sources = sorted([*FOLDER.glob("*.cc"), *FOLDER.glob("*.h")])
    return (
        f"kernel-{platform.machine()}-{zlib.crc32(b''.join(map(Path.read_bytes, sources))):08x}.so"
    )


def find_compiler() -> list[str] | None:
    """The command in the environment variable CXX, or else `c++`, if it exists."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    return command if os.name == "posix" and shutil.which(command[0]) else None


def build(folder: Path, flags: Sequence[str] = ()) -> Path:
    """Compile the library into `folder`. XLA's headers come from the installed jaxlib."""
    compiler, jaxlib = find_compiler(), importlib.util.find_spec("jaxlib")
    if compiler is None or jaxlib is None:
        raise FileNotFoundError("Building the kernel needs a C++ compiler and jaxlib.")
    headers = Path(str(jaxlib.origin)).with_name("include")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        link = ["-shared", "-o", Path(scratch, "library")]
        compile_with(FOLDER / "calls.cc", [*compiler, *flags, f"-I{headers}"], link, scratch)
        return Path(scratch, "library").replace(folder / library_name())


def compile_with(main: Path, compiler: Sequence[str], link: Sequence[Any], scratch: str) -> None:
    """Compile the kernels of the compiler's architecture side by side, and link them to `main`."""

    def run(*options: Any) -> str:
        return subprocess.check_output([*compiler, *_FLAGS, *options], cwd=scratch, text=True)

    macros, jobs = run("-dM", "-E", FOLDER / "kernel.h"), {"main": [main, "-O2"]}
    own = next((sets for name, sets in _OWN_SETS.items() if f" __{name}__ " in macros), {})
    for name in (*own, "portable"):
        options = own.get(name, [])
        jobs[name] = [FOLDER / "kernel.cc", "-O3", *options, f"-DKERNEL={name}", f"-DKERNEL_{name}"]
    jobs["execute"] = [FOLDER / "execute.cc", "-O3"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda name: run("-c", *jobs[name], "-o", f"{name}.o"), jobs))
    run(*(f"{name}.o" for name in jobs), *link)


if __name__ == "__main__":
    print(build(FOLDER))
