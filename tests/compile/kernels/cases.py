"""Seeded random calls of the kernel, each compared with the plain function.

As a script it runs them on the library in the folder that it is given.
"""

import dataclasses
import functools
import itertools
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax

from jppo.compile.kernels import adam, build, layers, library, memories
from jppo.policy.networks.convolutions import as_product

# Around the sizes of a vector, a block and a tile.
WIDTHS = [1, 2, 3, 5, 8, 15, 16, 17, 31, 48, 64, 65, 100, 130]
ROWS = [1, 2, 5, 7, 47, 48, 49, 101]


def random_call(seed):
    """A stack, its arrays, and a gradient for its output. Seeds take turns in kind."""
    rng, kind = np.random.default_rng(seed), ("dense", "sparse", "convolution")[seed % 3]

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    activation = layers.KERNEL_ACTIVATIONS[seed % 5]
    if kind == "convolution":
        side, stride, channels = rng.integers(1, 5, size=3).tolist()
        x = normal(rng.integers(1, 4), *side + rng.integers(9, size=2), channels)
        outputs = rng.choice(WIDTHS)
        weights = [normal(side, side, channels, outputs) / side, normal(outputs)]
        stack = layers.Stack(activation=activation, stride=stride)
    else:
        widths = rng.choice(WIDTHS, size=rng.integers(2, 6)).tolist()
        if kind == "sparse":
            widths[:2] = rng.choice([64, 77, 400]), rng.choice([16, 64, 80, 128])
        x, weights = normal(rng.choice(ROWS), widths[0]), []
        if kind == "sparse":  # some tiles are just too dense
            x *= rng.random(x.shape) < rng.choice([0.0, 0.05, 0.2])
        for n, m in itertools.pairwise(widths):
            weights += [normal(n, m) / np.float32(n**0.5), normal(m)]
        has_head = len(widths) > 2 and bool(rng.integers(2))
        weights[-2] = weights[-2].T.copy() if has_head else weights[-2]
        stack = layers.Stack(activation=activation, has_head=has_head)
    shape = jax.eval_shape(functools.partial(layers.plain, stack), x, *weights).shape
    return stack, [x, *weights], normal(*shape)


def results(function, stack):
    """The output with and without a gradient being taken, and the gradients of all inputs."""

    def run(arrays, grad):
        output, pull_back = jax.vjp(functools.partial(function, stack), *arrays)
        _, of_weights = jax.vjp(functools.partial(function, stack, arrays[0]), *arrays[1:])
        return function(stack, *arrays), output, *pull_back(grad), *of_weights(grad)

    return jax.jit(run)


def spoiled(arrays, grad, rng):
    """Copies, with one number that is NaN or infinite."""
    copies = [x.copy() for x in (*arrays, grad)]
    target = copies[rng.integers(len(copies))]
    target.flat[rng.integers(target.size)] = rng.choice([np.nan, np.inf, -np.inf])
    return copies[:-1], copies[-1]


def assert_alike(ours, theirs, where):
    for j, (x, y) in enumerate(zip(*map(jax.tree.leaves, (ours, theirs)), strict=True)):
        x, y, message = np.asarray(x), np.asarray(y), f"{where}, result {j}"
        np.testing.assert_array_equal(np.isfinite(x), is_finite := np.isfinite(y), message)
        scale = np.abs(y[is_finite]).max(initial=1)
        np.testing.assert_allclose(x[is_finite], y[is_finite], 0, 1e-5 * scale, err_msg=message)


def compiled(function, *args):
    """It must call the kernel, either directly or in another process."""
    lowered = function.lower(*args)
    assert re.search(f"{library.TARGET}|callback", lowered.as_text())
    return lowered.compile()


def check_layers(seed, instruction_sets):
    stack, arrays, grad = random_call(seed)
    rng = np.random.default_rng(seed)
    inputs = [(arrays, grad), *(spoiled(arrays, grad, rng) for _ in range(8))]
    expected = [jax.device_get(results(layers.plain, stack)(arrays, grad))]
    # The gradient of XLA's convolution pads with zeros, which spreads an infinite weight to pixels
    # that it never met. The form that plain training takes on a CPU does not.
    with mock.patch.object(layers, "convolve", as_product):
        plain = results(layers.plain, stack)
        expected += [jax.device_get(plain(*each)) for each in inputs[1:]]
    assert all(np.isfinite(x).all() for x in expected[0])
    for name in instruction_sets:
        fused = results(layers.fused, dataclasses.replace(stack, instruction_set=name))
        fused = compiled(fused, arrays, grad)
        for i, each in enumerate(inputs):
            assert_alike(fused(*each), expected[i], f"{stack}, {name}, input {i}")


def check_memory(seed, instruction_sets):
    """Seeds take turns in the cell. The last shape is large enough to be split among threads."""
    rng, cell = np.random.default_rng(seed), list(memories.CELLS)[seed % 3]
    shapes = [(1, 4, 3, 64), (5, 1, 1, 1), (3, 27, 17, 21), (7, 5, 40, 8), (16, 59, 5, 50)]
    steps, columns, inputs, size = shapes[seed // 3 % len(shapes)]

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    gates = memories.CELLS[cell] * size
    weights = [normal(gates), normal(inputs, gates) / np.float32(inputs**0.5)]
    weights += [normal(size)] * (cell == "gru")
    weights += [normal(size, gates) / np.float32(size**0.5)] * (cell != "mingru")
    starts = rng.random((steps, columns)) < 0.25
    carry = (normal(columns, size), normal(columns, size))
    carry = carry if cell == "lstm" else carry[0]
    grads = jax.tree.map(lambda x: normal(*x.shape), carry), normal(steps, columns, size)

    def results(function, carry, x):
        outputs, pull_back = jax.vjp(lambda c, x, w: function(c, x, starts, *w), carry, x, weights)
        _, of_weights = jax.vjp(lambda w: function(carry, x, starts, *w), weights)
        return function(carry, x, starts, *weights), outputs, pull_back(grads), of_weights(grads)

    x, plain = normal(steps, columns, inputs), functools.partial(memories.plain, cell)
    plain = jax.jit(functools.partial(results, plain))
    erased = jax.tree.map(lambda c: np.where(starts[0, :, None], np.float32("nan"), c), carry)
    spoilt = np.where(rng.random(x.shape) < 0.1, np.float32("nan"), x)
    expected = plain(carry, x)
    assert all(np.isfinite(y).all() for y in jax.tree.leaves(expected))
    for name in instruction_sets:
        fused = functools.partial(
            memories.fused, memories.Sequences(cell=cell, instruction_set=name)
        )
        fused, where = compiled(jax.jit(functools.partial(results, fused)), carry, x), (cell, name)
        assert_alike(fused(carry, x), expected, where)
        assert_alike(fused(erased, x), expected, where)
        assert_alike(fused(carry, spoilt)[:2], plain(carry, spoilt)[:2], where)


def check_adam(seed, instruction_sets):
    """Against optax's own chain, over steps of which some are refused."""
    rng, max_norm = np.random.default_rng(seed), [0.5, None, 1e9][seed % 3]
    size, numbers = [9155, 1, 37][seed % 3], {"rate": 0.01, "eps": 1e-5, "max_norm": max_norm}
    grads = (rng.normal(size=(12, size)) * 10 ** rng.uniform(-6, 1, (12, 1))).astype(np.float32)
    grads[1], grads[4, -1], grads[6, 0], grads[8] = 0, np.nan, np.inf, 1e30
    allowed, first = np.arange(12) != 2, rng.normal(size=size).astype(np.float32) / 100
    chain = optax.chain(optax.clip_by_global_norm(max_norm or np.inf), optax.adam(0.01, eps=1e-5))

    def optax_step(carry, grad):
        updates, state = chain.update(grad, carry[1])
        return (carry[0] + updates, state), None

    taken = np.delete(grads, [2, 4, 6, 8], axis=0)
    (expected, (_, state)), _ = jax.lax.scan(optax_step, (first, chain.init(first)), taken)

    def step(name, carry, now):
        *carry, norm = adam.fused(name, *carry, now[0], **numbers, may_step=now[1])
        return tuple(carry), norm

    start = first, chain.init(first)[1]
    for name in instruction_sets:
        run = jax.jit(functools.partial(jax.lax.scan, functools.partial(step, name)))
        (params, ours), norms = compiled(run, start, (grads, allowed))(start, (grads, allowed))
        np.testing.assert_allclose(params, expected, 0, 1e-7)
        assert ours[0].count == state[0].count == 8
        for x, y in zip(ours[0][1:], state[0][1:], strict=True):
            np.testing.assert_allclose(x, y, 0, 2e-6 * np.abs(y).max())
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(norms, np.linalg.norm(grads, axis=1), 2e-6)


def check_all(instruction_sets):
    for check, seeds in ((check_layers, 15), (check_memory, 15), (check_adam, 3)):
        for seed in range(seeds):
            check(seed, instruction_sets)


if __name__ == "__main__":
    check_all(found := library.load(Path(sys.argv[1], build.library_name())))
    print("checked", *found)
