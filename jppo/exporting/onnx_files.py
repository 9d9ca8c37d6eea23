"""Converting a function to ONNX with jax2onnx, and running the result with ONNX Runtime."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jppo.base.optional import require


def require_onnx() -> tuple[Any, Any]:
    converter, runtime = (
        require(name, "Exporting to ONNX", "onnx") for name in ("jax2onnx", "onnxruntime")
    )
    return converter, runtime


def convert(
    function: Callable[..., list[jax.Array]], row: dict[str, Any], output_names: list[str]
) -> bytes:
    """`function`, which takes arrays like those in `row`, for a batch of any size.

    It is traced beforehand, since jax2onnx swaps the functions of JAX and Flax for its own while it
    traces, and those take fewer arguments.
    """
    closed = jax.make_jaxpr(function)(*row.values())
    needed, _ = dce_jaxpr(closed.jaxpr, [True] * len(output_names), instantiate=True)
    run = functools.partial(jax.core.eval_jaxpr, _rewritten(needed), closed.consts)

    def is_news(record: logging.LogRecord) -> bool:
        """jax2onnx leaves some inner values without a type, which any runtime infers."""
        return "The value type for shape" not in str(record.msg)

    cumsum = jnp.cumsum  # it never puts this one back
    (logger := logging.getLogger("onnx_ir.serde")).addFilter(is_news)
    try:
        model = require_onnx()[0].to_onnx(
            jax.vmap(run),
            [jax.ShapeDtypeStruct(("batch", *x.shape), x.dtype) for x in row.values()],
            model_name="policy",
            input_names=list(row),
            output_names=output_names,
        )
        return model.SerializeToString()
    finally:
        logger.removeFilter(is_news)
        jnp.cumsum = cumsum


def load(data: bytes) -> Callable[..., Sequence[np.ndarray]]:
    """The file as a function of its inputs, in their order."""
    runtime = require_onnx()[1]
    options, quiet = runtime.SessionOptions(), runtime.RunOptions()
    options.log_severity_level = quiet.log_severity_level = 4  # its errors are raised too
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)), quiet)


def _rewritten(x: Any) -> Any:
    """A jaxpr, or a parameter of one of its equations, with the `_REWRITES` made throughout."""
    if type(x) is tuple:  # the branches of a cond
        return tuple(map(_rewritten, x))
    if hasattr(getattr(x, "jaxpr", None), "eqns") and x.jaxpr is not x:
        return x.replace(jaxpr=_rewritten(x.jaxpr))
    if not hasattr(x, "eqns"):
        return x

    def rewrite(eqn: Any) -> Any:
        if eqn.primitive.name not in _REWRITES:
            return eqn.replace(params={k: _rewritten(v) for k, v in eqn.params.items()})
        function = jax.jit(functools.partial(_REWRITES[eqn.primitive.name], **eqn.params))
        (call,) = jax.make_jaxpr(function)(*(var.aval for var in eqn.invars)).eqns
        return call.replace(invars=eqn.invars, outvars=eqn.outvars)

    return x.replace(eqns=list(map(rewrite, x.eqns)))


def _pad(x: jax.Array, value: Any, *, padding_config: Sequence[Any]) -> jax.Array:
    """`jax.lax.pad` by concatenation, which jax2onnx can convert for a batch of any size."""
    if any(min(ends) < 0 or between for *ends, between in padding_config):
        return jax.lax.pad(x, value, padding_config)
    for axis, (*ends, _) in enumerate(padding_config):
        shapes = [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in ends]
        before, after = (jnp.full(shape, value, x.dtype) for shape in shapes)
        x = jnp.concatenate([part for part in (before, x, after) if part.size], axis)
    return x


def _pool(join: Callable[..., jax.Array], neutral: float, x: jax.Array, **params: Any) -> jax.Array:
    """`jax.lax.reduce_window` by slices.

    jax2onnx would make every axis of `x` a spatial one, and ONNX Runtime takes at most three.
    """
    if jnp.issubdtype(x.dtype, jnp.integer):
        neutral = int(np.clip(neutral, jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max))
    gaps = zip(params["padding"], params["base_dilation"], strict=True)
    pads = [(*ends, dilation - 1) for ends, dilation in gaps]
    x = _pad(x, np.asarray(neutral, x.dtype), padding_config=pads)
    axes = (params[name] for name in ("window_dimensions", "window_strides", "window_dilation"))
    for axis, (size, stride, gap) in enumerate(zip(*axes, strict=True)):
        if size > 1 or stride > 1:
            span = x.shape[axis] - (size - 1) * gap
            starts = range(0, size * gap, gap)
            shifted = [jax.lax.slice_in_dim(x, i, i + span, stride, axis) for i in starts]
            x = functools.reduce(join, shifted)
    return x


_REWRITES: dict[str, Callable[..., jax.Array]] = {
    "pad": _pad,
    "reduce_window_max": functools.partial(_pool, jax.lax.max, -np.inf),
    "reduce_window_min": functools.partial(_pool, jax.lax.min, np.inf),
    "reduce_window_sum": functools.partial(_pool, jax.lax.add, 0),
}
