"""`setup`: the settings of the whole process that make JAX fast for PPO."""

import contextlib
import functools
import os
import warnings
from pathlib import Path
from typing import Any

import jax
from jaxlib import xla_client

from jppo.base.paths import local_path
from jppo.compile import devices
from jppo.compile.devices import environment_variable, is_tried_jaxlib
from jppo.compile.kernels import library
from jppo.compile.programs import CACHE_FROM
from jppo.config.parsers import boolean, parse_argument, whole

_CPU_FLAGS = {
    # Handing small operations, or parts of them, between threads costs more than it gains.
    "--xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "--xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # No effect without AVX-512.
    "--xla_cpu_prefer_vector_width": "512",
}
_CACHE_SIZE, _MOST_CACHED_BYTES = "jax_compilation_cache_max_size", 2 * 10**9


def setup(
    cpu_devices: int | None = None,
    *,
    compilation_cache: bool | str | os.PathLike[str] = True,
    kernels: bool = True,
) -> None:
    """Prepare this process for fast training. Call it before anything else uses JAX.

    It makes each core a CPU device, so that `num_devices=None` can spread large runs over them,
    and sets options of the CPU compiler. Accelerators need neither, and are used as they are.
    Whatever you have set before, in `XLA_FLAGS` or JAX's config, is kept. Child processes inherit
    none of this. Calling it again with the same arguments does nothing.

    The options keep small operations on one thread and allow AVX-512, for all JAX code in the
    process. XLA also gets one thread more than there are devices, since jaxlib hangs if all its
    threads solve linear systems at once, as in Brax. That slows sweeps a little. To do without it,
    set the environment variable `PJRT_NPROC` to the number of devices. If you make the devices
    yourself, set it to one more than their number.

    Args:
        cpu_devices: The number of CPU devices. By default, the cores that this process may use.
        compilation_cache: Whether to keep compiled programs for later processes, or the folder
            to keep them in. By default `jppo/xla` in the user's cache folder. Past 2 GB, those
            that were used longest ago are deleted.
        kernels: Whether to train the built-in network with jppo's C++ kernel on a CPU, if that
            was built. False leaves it to XLA. It holds for what you make after this call.
    """
    kernels = parse_argument("kernels", boolean, kernels)
    if cpu_devices is not None:
        cpu_devices = parse_argument("cpu_devices", whole(1, 1024), cpu_devices)
    _set_cpu_devices(cpu_devices)
    if is_tried_jaxlib():
        _set_compiler_flags()
        _keep_a_spare_thread()
        _drop_broken_cache_entries()
    _set_cache(compilation_cache)
    library.switch(kernels)


def _set_compiler_flags() -> None:
    """XLA reads its flags once. A child process with another XLA would die on them."""
    own = os.environ.get("XLA_FLAGS", "")
    added = [f"{flag}={value}" for flag, value in _CPU_FLAGS.items() if flag not in own]
    if not own or own.lstrip().startswith("--"):  # otherwise it names a file of flags
        with environment_variable("XLA_FLAGS", " ".join([own, *added]).strip()):
            xla_client.CompileOptions()  # which reads them, and starts no backend


def _keep_a_spare_thread() -> None:
    """Give the CPU backend, when it starts, one thread more than it has devices.

    jaxlib splits a large batch of LAPACK calls, as Brax's physics makes, among XLA's threads, and
    waits for them on one of those same threads. If every device does so at once, it hangs for good.
    """
    from jax._src.xla_bridge import make_cpu_client
    from jax.extend.backend import register_backend_factory

    def make() -> Any:
        count = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
        if count < max(2, devices.cores()) or {"PJRT_NPROC", "NPROC"} & os.environ.keys():
            return make_cpu_client()
        with environment_variable("PJRT_NPROC", str(count + 1)):
            return make_cpu_client()

    with contextlib.suppress(RuntimeError):  # it has started, as `_set_cpu_devices` has said
        register_backend_factory("cpu", make, priority=0, fail_quietly=False)


@functools.cache
def _drop_broken_cache_entries() -> None:
    """Delete an entry that can't be read, as a kill or a full disk leaves it. JAX never would."""
    from jax._src import compilation_cache

    plain = compilation_cache.get_executable_and_time

    def read(key: str, *args: Any) -> Any:
        try:
            return plain(key, *args)
        except OSError:  # such as a lock that is held, which says nothing of the entry
            raise
        except Exception:
            Path(jax.config.jax_compilation_cache_dir, f"{key}-cache").unlink()  # type: ignore[attr-defined]
            return None, None

    compilation_cache.get_executable_and_time = read  # type: ignore[assignment]


def _set_cpu_devices(count: int | None) -> None:
    is_chosen = jax.config.jax_num_cpu_devices > 0  # type: ignore[attr-defined]
    is_chosen |= "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if count is None and is_chosen:
        return
    try:
        jax.config.update("jax_num_cpu_devices", count or devices.usable_cores())
    except RuntimeError:
        started = jax.device_count("cpu")
        problem = (
            f"JAX has already started, with {started} CPU device(s). Call jppo.setup() first, "
            "before importing gymnax or making any array; in a notebook, restart the kernel."
        )
        if count not in (None, started):
            raise RuntimeError(problem) from None
        warnings.warn(problem, stacklevel=3)


def _set_cache(cache: bool | str | os.PathLike[str]) -> None:
    if cache is False or (cache is True and jax.config.jax_compilation_cache_dir):  # type: ignore[attr-defined]
        return
    try:
        if cache is True:
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jppo", "xla")
        folder = local_path(cache, "compilation_cache").absolute()
        folder.mkdir(parents=True, exist_ok=True)
        # Under a size limit JAX stores nothing more if one entry lacks its time of last use, as
        # those do that were written without a limit. An empty time counts as the oldest.
        for entry in folder.glob("*-cache"):
            entry.with_name(entry.name.removesuffix("cache") + "atime").touch()
    except (OSError, RuntimeError) as error:
        warnings.warn(f"Compiled programs will not be kept: {error}", stacklevel=3)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if getattr(jax.config, _CACHE_SIZE) == -1:  # JAX's default, which is no limit
        jax.config.update(_CACHE_SIZE, _MOST_CACHED_BYTES)
    if getattr(jax.config, CACHE_FROM) == 1:  # JAX's default, under which `init` is not kept
        jax.config.update(CACHE_FROM, 0.2)
