"""The kernel's operations as JAX primitives. Each is defined by a plain JAX function.

The kernel computes the values and their reverse-mode gradient. Forward-mode and second
derivatives, other platforms and exports all fall back to the plain function.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jppo.compile import devices
from jppo.compile.kernels.library import TARGET
from jppo.math.collectives import varying

Arrays = Sequence[jax.Array]
Shapes = Sequence[tuple[int, ...]]

# In the order of `kernel.cc`.
_FUNCTIONS = ("layers", "layers_backward", "memory", "memory_backward", "adam")
# Multiplications that are worth handing to a thread which is awake, and worth waking any for.
_SHORT_TASK, _LONG_JOB = 200_000, 4_000_000
_CACHE_LINE = 16  # in floats


class Work(NamedTuple):
    """One run of a call. Its `samples` are independent, and may be split into `most_parts`.

    Each of its `rows` meets each weight once. `settings` are as the operation's header reads them.
    """

    samples: int
    most_parts: int
    rows: int
    settings: Sequence[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation:
    """What a call computes, apart from its arrays. The first of those is a vector of weights.

    Attributes:
        shapes: Those of the arrays that `call` has made that vector of.
        precision: JAX's setting, for when the plain function is traced only later.
    """

    name: ClassVar[str]
    in_place: ClassVar[dict[int, int]] = {}  # from an input to the output that may overwrite it

    instruction_set: str | None = None
    shapes: Shapes = ()
    precision: str | None = None

    def plain(self, *arrays: jax.Array, saves: bool) -> tuple[Arrays, Arrays]:
        """The outputs, and if it `saves`, the arrays that the kernel's backward pass reads."""
        raise NotImplementedError

    def sizes(self, *shapes: tuple[int, ...]) -> tuple[Shapes, int]:
        """The shapes of the outputs, and how many numbers are saved."""
        raise NotImplementedError

    def work(self, *shapes: tuple[int, ...]) -> Work:
        raise NotImplementedError

    def unpack(self, weights: jax.Array) -> list[jax.Array]:
        ends = list(itertools.accumulate(map(math.prod, self.shapes)))
        return list(map(jnp.reshape, jnp.split(weights, ends), self.shapes))


def call(operation: Operation, weights: Arrays, *inputs: jax.Array) -> Arrays:
    """The operation's outputs. All arrays must be float32.

    The kernel takes the weights as one vector. For each separate array XLA would run an operation
    of its own, and would hand those to other threads, which takes longer than a small network. It
    is padded, so that each run of a `vmap` starts on a cache line.
    """
    precision = jax.config.values["jax_default_matmul_precision"]
    shapes = tuple(x.shape for x in weights)
    padding = jnp.zeros(-sum(x.size for x in weights) % _CACHE_LINE, jnp.float32)
    packed = jnp.concatenate([*(x.ravel() for x in weights), padding])
    operation = dataclasses.replace(operation, shapes=shapes, precision=precision)
    return _call(operation, *_alike(packed, *inputs))


def call_forward(operation: Operation, *arrays: jax.Array) -> Arrays:
    """The same for an operation whose every derivative is that of the plain function."""
    return _forward.bind(*_alike(*arrays), operation=operation, saves=False)[:-1]


def can_call(*arrays: jax.Array) -> bool:
    is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return not is_explicit and all(x.dtype == jnp.float32 and x.size for x in arrays)


def _alike(*arrays: jax.Array) -> Arrays:
    """Under `shard_map`, JAX's own operations do the same to their arguments."""
    axes = {axis for array in arrays for axis in jax.typeof(array).manual_axis_type.varying}
    return varying(arrays, tuple(axes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _call(operation: Operation, *arrays: jax.Array) -> Arrays:
    return _forward.bind(*arrays, operation=operation, saves=False)[:-1]


@functools.partial(_call.defjvp, symbolic_zeros=True)
def _call_jvp(operation: Operation, arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    results = _forward.bind(*arrays, operation=operation, saves=True)
    if isinstance(tangents[0], SymbolicZero):
        tangents = [jnp.zeros_like(arrays[0]), *tangents[1:]]
    moved = tuple(not isinstance(x, SymbolicZero) for x in tangents)
    given = itertools.compress(tangents, moved)
    return results[:-1], _tangent.bind(*arrays, *results, *given, operation=operation, moved=moved)


def _plain_forward(*arrays: jax.Array, operation: Operation, saves: bool) -> Arrays:
    """The outputs, and then all that is saved as one vector."""
    with jax.default_matmul_precision(operation.precision):
        outputs, saved = operation.plain(*arrays, saves=saves)
    return [*outputs, jnp.concatenate([arrays[0][:0], *map(jnp.ravel, saved)])]


def _forward_shapes(*shapes: tuple[int, ...], operation: Operation, saves: bool) -> Shapes:
    outputs, saved = operation.sizes(*shapes)
    return [*outputs, (saved if saves else 0,)]


def _outputs_of(operation: Operation) -> Callable[..., Arrays]:
    return lambda *arrays: _plain_forward(*arrays, operation=operation, saves=False)[:-1]


def _plain_tangent(*arrays: jax.Array, operation: Operation, moved: Sequence[bool]) -> Arrays:
    """From the inputs, the forward results, and the tangents of the inputs that have `moved`."""
    inputs, given = arrays[: len(moved)], iter(arrays[-sum(moved) :])
    tangents = (next(given) if m else jnp.zeros_like(x) for x, m in zip(inputs, moved, strict=True))
    return jax.jvp(_outputs_of(operation), inputs, tuple(tangents))[1]


def _transpose(grads: Arrays, *arrays: Any, operation: Operation, moved: Sequence[bool]) -> Any:
    fixed, tangents = arrays[: -sum(moved)], arrays[-sum(moved) :]
    found = _backward.bind(
        *fixed, *map(ad.instantiate_zeros, grads), operation=operation, moved=moved
    )
    pairs = zip(itertools.compress(found, moved), tangents, strict=True)
    return [None] * len(fixed) + [x if ad.is_undefined_primal(of) else None for x, of in pairs]


def _plain_backward(*arrays: jax.Array, operation: Operation, moved: Sequence[bool]) -> Arrays:
    """From the inputs, the forward results and the outputs' gradients, to those of the inputs."""
    outputs, pull_back = jax.vjp(_outputs_of(operation), *arrays[: len(moved)])
    grads = pull_back(list(arrays[-len(outputs) :]))
    return [x if m else x.ravel()[:0] for x, m in zip(grads, moved, strict=True)]


def _numbers(context: Any, operation: Operation, moved: Sequence[bool] = (), **_: Any) -> list[int]:
    """The `Plan` of `kernel.h`, and then the settings. The devices share the cores."""
    *leading, size = context.avals_in[0].shape
    inputs = context.avals_in[: len(moved) or None]
    work, runs = operation.work(*(x.shape[len(leading) :] for x in inputs)), math.prod(leading)
    mesh = getattr(context.module_context.axis_context, "mesh", None)
    products = work.rows * size
    threads = devices.usable_cores() // (1 if mesh is None else mesh.size)
    threads = max(1, min(threads, runs * products // _SHORT_TASK))
    # Each part's gradient is added to the first's, one after the other.
    parts = max(1, min(threads // runs, work.most_parts, math.isqrt(work.rows // 8)))
    function = _FUNCTIONS.index(operation.name + "_backward" * bool(moved))
    summed, is_long = len(context.avals_in) * bool(moved), runs * products >= _LONG_JOB
    return [function, runs, work.samples, parts, summed, threads, is_long, *work.settings]


def _lower_to_kernel(context: Any, *values: Any, operation: Operation, **params: Any) -> Any:
    lower = jax.ffi.ffi_lowering(TARGET, operand_output_aliases=operation.in_place)
    numbers = np.array(_numbers(context, operation, **params), np.int64)
    return lower(context, *values, instruction_set=operation.instruction_set, numbers=numbers)


def _primitive(
    name: str, plain: Callable[..., Arrays], shapes: Callable[..., Shapes], has_kernel: bool = True
) -> Primitive:
    """`plain`, whose results have those `shapes`. Under `vmap` all have further leading axes."""
    new = Primitive(name)
    new.multiple_results = True

    def over_runs(*arrays: jax.Array, **params: Any) -> Arrays:
        function = functools.partial(plain, **params)
        for _ in arrays[0].shape[:-1]:
            function = jax.vmap(function)
        return function(*arrays)

    def types(*arrays: Any, **params: Any) -> list[Any]:
        runs = arrays[0].shape[:-1]
        found = shapes(*(x.shape[len(runs) :] for x in arrays), **params)
        return [arrays[0].update(shape=(*runs, *x), weak_type=False) for x in found]

    def batch(arrays: Any, axes: Any, **params: Any) -> tuple[Any, list[int]]:
        if axes[0] is None:  # for shared weights one large product is better than many small ones
            results = jax.vmap(functools.partial(over_runs, **params), tuple(axes))(*arrays)
        else:
            results = new.bind(*jax.vmap(lambda *each: each, tuple(axes))(*arrays), **params)
        return results, [0] * len(results)

    def differentiate(arrays: Any, tangents: Any, **params: Any) -> Any:
        tangents = [ad.instantiate_zeros(x) for x in tangents]
        return jax.jvp(functools.partial(over_runs, **params), list(arrays), tangents)

    lower_plain = mlir.lower_fun(over_runs, multiple_results=True)

    def lower_for_cpu(context: Any, *values: Any, **params: Any) -> Any:
        module = context.module_context
        if not has_kernel or module.lowering_parameters.for_export or _is_split_by_xla(module):
            return lower_plain(context, *values, **params)
        return _lower_to_kernel(context, *values, **params)

    new.def_impl(over_runs)
    new.def_abstract_eval(types)
    batching.primitive_batchers[new] = batch
    ad.primitive_jvps[new] = differentiate
    mlir.register_lowering(new, lower_plain)
    mlir.register_lowering(new, lower_for_cpu, platform="cpu")
    return new


def _is_split_by_xla(module: Any) -> bool:
    """On several devices and outside `shard_map`, each would get all of a custom call to do."""
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):
        return any(n > 1 for axis, n in axes.mesh.shape.items() if axis not in axes.manual_axes)
    return getattr(axes, "num_devices", 1) > 1


_forward = _primitive("jppo_forward", _plain_forward, _forward_shapes)
_backward = _primitive(
    "jppo_backward",
    _plain_backward,
    lambda *shapes, operation, moved: [shapes[i] if m else (0,) for i, m in enumerate(moved)],
)
# Reverse mode never computes this one. It only transposes it, which gives `_backward`.
_tangent = _primitive(
    "jppo_tangent",
    _plain_tangent,
    lambda *shapes, operation, moved: shapes[len(moved) : -sum(moved) - 1],
    has_kernel=False,
)
ad.primitive_transposes[_tangent] = _transpose
