"""The kernel equals the plain function, alone and under each of JAX's transformations."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jppo.compile.kernels import adam, build, layers, library, memories
from jppo.config.model import ACTIVATIONS
from tests.compile.kernels import cases
from tests.toys import assert_close


@pytest.mark.parametrize(
    "seed",
    [*range(15), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(15, 45))],
)
def test_odd_shapes_nan_and_infinity(seed, instruction_sets):
    cases.check_layers(seed, instruction_sets)


@pytest.mark.parametrize("seed", range(15))
def test_a_memory_and_its_gradients(seed, instruction_sets):
    cases.check_memory(seed, instruction_sets)


@pytest.mark.parametrize("seed", range(3))
def test_adam_is_that_of_optax(seed, instruction_sets):
    cases.check_adam(seed, instruction_sets)


def test_a_carry_or_a_moment_of_another_shape_never_reaches_the_kernel():
    x, starts, weights = (
        jnp.ones((2, 3, 1)),
        jnp.ones((2, 3), bool),
        (jnp.ones(8), jnp.ones((1, 8))),
    )
    mingru = jax.jit(functools.partial(memories.fused, memories.Sequences(cell="mingru")))
    with pytest.raises(ValueError, match=r"\(1, 4\).* and not .*\(3, 4\)"):
        mingru(jnp.ones((1, 4)), x, starts, *weights)
    state, numbers = adam.adam(1, 0).init(jnp.ones(1)), {"rate": 1, "eps": 0, "max_norm": None}
    with pytest.raises(ValueError, match="different shapes"):
        adam.fused("portable", jnp.ones(9), state, jnp.ones(9), **numbers, may_step=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_and_its_slope_over_the_whole_range(activation, instruction_sets):
    sizes = np.concatenate([np.logspace(-20, 12, 300), np.linspace(0, 20, 300)])
    x, weights = np.concatenate([sizes, -sizes])[:, None], (np.ones((1, 1)), np.zeros(1))

    def curve(function, x, name=None):
        stack = layers.Stack(activation=activation, instruction_set=name)
        y, pull_back = jax.vjp(lambda x: function(stack, x, *map(jnp.asarray, weights)), x)
        return y, pull_back(jnp.ones_like(y))[0]

    with jax.enable_x64(True):
        values, slopes = jax.device_get(curve(layers.plain, x))
    for name in instruction_sets:
        ours = jax.jit(functools.partial(curve, layers.fused, name=name))(x.astype(np.float32))
        assert_close(ours[1], slopes, 2e-6)
        np.testing.assert_allclose(ours[0], values, 1e-6, 1e-7 * (activation in ("gelu", "swish")))


def loss(function, x, *weights):
    return jnp.sin(function(x, *weights)).sum()


def gradient(function):
    return jax.grad(lambda arrays: loss(function, *arrays))


def on_two_devices(function, arrays, check_vma):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
    specs = [jax.P("rows"), *(jax.P() for _ in arrays[1:])]
    split = jax.shard_map(
        function, mesh=mesh, in_specs=tuple(specs), out_specs=specs[0], check_vma=check_vma
    )
    return gradient(split)(arrays)


def three_of(arrays):
    return [jnp.stack([x, -x, x / 2]) for x in arrays]


# Each, and whether the kernel still runs under it.
TRANSFORMATIONS = {
    "vmap": (lambda f, a: jax.vmap(gradient(f))(three_of(a)), True),
    "two vmaps": (
        lambda f, a: jax.vmap(jax.vmap(gradient(f), 1))(
            three_of([jnp.moveaxis(x, 0, 1) for x in three_of(a)])
        ),
        True,
    ),
    "grad of vmap": (lambda f, a: gradient(jax.vmap(f))(three_of(a)), True),
    "shared weights": (
        lambda f, a: gradient(jax.vmap(f, (0, *[None] * 6)))([three_of(a)[0], *a[1:]]),
        False,
    ),
    "shard_map": (lambda f, a: on_two_devices(f, a, check_vma=False), True),
    "checked shard_map": (lambda f, a: on_two_devices(f, a, check_vma=True), True),
    "jvp": (lambda f, a: jax.jvp(f, a, a), True),
    "jacobian": (lambda f, a: jax.jacrev(f, 3)(*a), False),
    "forward over reverse": (lambda f, a: jax.jvp(gradient(f), [a], [a]), False),
    "reverse over reverse": (
        lambda f, a: jax.grad(lambda a: (gradient(f)(a)[1] ** 2).sum())(a),
        False,
    ),
    "checkpoint": (lambda f, a: gradient(jax.checkpoint(f))(a), True),
    "export": (lambda f, a: jax.export.export(jax.jit(gradient(f)))(a).call(a), False),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("activation", ["tanh", "gelu"])
def test_under_a_transformation(name, activation, instruction_sets):
    rng, (transform, runs_kernel) = np.random.default_rng(0), TRANSFORMATIONS[name]
    shapes = [(6, 3), (3, 5), (5,), (5, 4), (4,), (2, 4), (2,)]
    arrays = [rng.normal(size=shape).astype(np.float32) / 2 for shape in shapes]
    stack = layers.Stack(activation=activation, has_head=True, instruction_set=instruction_sets[0])
    ours, theirs = (
        jax.jit(functools.partial(transform, functools.partial(function, stack)))
        for function in (layers.fused, layers.plain)
    )
    assert_close(ours(arrays), theirs(arrays))
    assert (library.TARGET in ours.lower(arrays).as_text()) == runs_kernel


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it preloads GCC's runtime")
def test_under_address_sanitizer(tmp_path, instruction_sets):
    build.build(tmp_path, ["-fsanitize=address", "-g"])
    runtimes = [
        subprocess.check_output([*build.find_compiler(), f"-print-file-name={name}"], text=True)
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = {"LD_PRELOAD": " ".join(map(str.strip, runtimes)), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "tests.compile.kernels.cases", tmp_path]
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=900
    )
    assert done.stdout.split() == ["checked", *instruction_sets], done.stderr
    assert b"__asan_report" in (tmp_path / build.library_name()).read_bytes()
