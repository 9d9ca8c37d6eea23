"""The kernel's helper threads change no result, and leave the cores alone when nothing trains."""

import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from jppo.compile import devices
from jppo.compile.kernels import layers, library
from tests.toys import assert_close, assert_same

pytestmark = pytest.mark.usefixtures("instruction_sets")
SHAPES = {
    "short": [(128, 4), (4, 64), (64,), (64, 64), (64,)],
    "long": [(3001, 70), (70, 96), (96,), (96, 33), (33,)],
    "images": [(67, 21, 19, 5), (4, 4, 5, 48), (48,)],
}


@pytest.fixture(autouse=True)
def _four_cores(monkeypatch):
    monkeypatch.setattr(devices, "usable_cores", lambda: 4)


def gradient_of(function, kind, runs=1):
    """A compiled function without arguments, for the output and all gradients."""
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(runs, *shape)).astype(np.float32) / 8 for shape in SHAPES[kind]]
    stride, name = 2 * (kind == "images"), library.load()[0]
    stack = layers.Stack(activation="gelu", stride=stride, instruction_set=name)

    def loss(arrays):
        return jnp.sin(output := function(stack, *arrays)).sum() / 3000, output

    compiled = jax.jit(jax.vmap(jax.grad(loss, has_aux=True))).lower(arrays).compile()
    return lambda: jax.device_get(compiled(arrays))


@pytest.mark.parametrize("runs", [1, 3])
@pytest.mark.parametrize("kind", SHAPES)
def test_a_split_call_gives_one_result_whoever_does_its_parts(kind, runs):
    fused = gradient_of(layers.fused, kind, runs)
    assert_close(first := fused(), gradient_of(layers.plain, kind, runs)(), 2e-6)
    with ThreadPoolExecutor(3) as callers:
        for found in callers.map(lambda _: fused(), range(30)):
            assert_same(found, first)


def test_a_busy_machine_changes_no_result():
    first = (fused := gradient_of(layers.fused, "short"))()
    with contextlib.ExitStack() as stack:
        for _ in range(devices.cores()):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        for _ in range(200):
            assert_same(fused(), first)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the states of Linux's threads")
def test_the_helpers_go_to_sleep():
    gradient_of(layers.fused, "long")()
    threads = [psutil.Process(thread.id) for thread in psutil.Process().threads()]
    helpers = [thread for thread in threads if thread.name() == "jppo_helper"]
    assert helpers
    deadline = time.monotonic() + 30
    while any(helper.status() != psutil.STATUS_SLEEPING for helper in helpers):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    switches = [helper.num_ctx_switches() for helper in helpers]
    time.sleep(0.2)
    assert [helper.num_ctx_switches() for helper in helpers] == switches
