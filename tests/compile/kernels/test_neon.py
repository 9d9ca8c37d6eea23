"""The NEON kernel, cross-compiled and under QEMU, passes the cases that the others pass."""

import functools
import shutil
import subprocess
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.interpreters import mlir

from jppo.compile.kernels import build, primitives
from tests.compile.kernels import cases

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason="it needs both programs"
)
def test_neon_equals_the_plain_functions(tmp_path, monkeypatch):
    compiler, program = [COMPILER, f"-I{build.FOLDER}"], tmp_path / "served"
    main = Path(__file__).with_name("served.cc")
    build.compile_with(main, compiler, ["-static", "-o", program], tmp_path)
    lock, answered = threading.Lock(), set()

    def ask(numbers, types, *inputs):
        arrays = [*map(np.asarray, inputs), *(np.full(x.shape, np.nan, x.dtype) for x in types)]
        with lock:
            for x in (numbers, np.array([x.size for x in arrays]), *arrays):
                server.stdin.write(np.int64(x.size).tobytes() + x.tobytes())
            server.stdin.flush()
            found = [np.frombuffer(server.stdout.read(x.nbytes), x.dtype) for x in arrays]
        answered.add(numbers[0])
        return [x.reshape(like.shape) for x, like in zip(found, arrays, strict=True)][len(inputs) :]

    def lower(context, *values, **params):
        numbers = np.array(primitives._numbers(context, **params), np.int64)
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in context.avals_out]
        call = functools.partial(jax.pure_callback, functools.partial(ask, numbers, types), types)
        return mlir.lower_fun(call, multiple_results=True)(context, *values)

    monkeypatch.setattr(primitives, "_lower_to_kernel", lower)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([EMULATOR, program, "neon"], **pipes) as server:
        cases.check_all(["neon"])
    assert (server.returncode, len(answered)) == (0, len(primitives._FUNCTIONS))
