"""A user's linen, NNX or Equinox module, or plain functions, as one record of pure functions."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax

from jppo.core.errors import InputError
from jppo.core.types import PyTree
from jppo.networks.equinox import equinox_functions, is_equinox

ONLY_PARAMETERS = (
    "A network must give the same outputs when a step is replayed, so it can hold parameters "
    "only. Use LayerNorm in place of BatchNorm, and no dropout."
)


@dataclass(frozen=True)
class Functions:
    """`init(key, *inputs) -> params` and `apply(params, *inputs)`, on batches.

    Only a recurrent network has an `initial_carry(batch_size)`.
    """

    init: Callable[..., PyTree]
    apply: Callable[..., Any]
    initial_carry: Callable[[int], PyTree] | None = None

    def call_within(self, module: nn.Module, name: str, x: PyTree) -> Any:
        """Apply this as a part of the compact `module`, with its parameters under `name`."""
        params = module.variable("params", name, lambda: self.init(module.make_rng("params"), x))
        return self.apply(params.value, x)


def as_functions(module: Any, part: str) -> Functions:
    """`part` is the argument that `module` was given as, for errors."""
    if isinstance(module, nn.Module):
        return _from_linen(module)
    if isinstance(module, tuple | list) and len(module) in (2, 3) and all(map(callable, module)):
        return Functions(*module)
    if is_equinox(module):
        return Functions(*equinox_functions(lambda key: module))

    from flax import nnx

    is_linen_class = isinstance(module, type) and issubclass(module, nn.Module)
    if not callable(module) or is_linen_class or isinstance(module, nnx.Module):
        raise InputError(
            f"{part} must be an instance of a linen module, a function from nnx.Rngs to an NNX "
            "module (each seed builds its own), an Equinox module or a function from a key to "
            f"one, or a pair (init, apply); got {type(module).__name__}."
        )
    # A function shows which library it is written for only by what it returns.
    try:
        return _from_nnx(module, part)
    except Exception:
        if "equinox" not in sys.modules:
            raise
        with jax.core.eval_context(), contextlib.suppress(AttributeError, TypeError):
            if is_equinox(_construct(module, "key", jax.random.key(0))):
                return Functions(*equinox_functions(lambda key: _construct(module, "key", key)))
        raise


def _from_linen(module: nn.Module) -> Functions:
    def init(key: jax.Array, *inputs: PyTree) -> PyTree:
        variables = module.init(key, *inputs)
        if others := sorted(set(variables) - {"params", "intermediates"}):
            raise InputError(f"The network has the variables {others}. {ONLY_PARAMETERS}")
        return variables.get("params", {})

    def apply(params: PyTree, *inputs: PyTree) -> Any:
        return module.apply({"params": params}, *inputs)

    return Functions(init, apply, getattr(module, "initial_carry", None))


def _from_nnx(constructor: Callable[..., Any], part: str) -> Functions:
    from flax import nnx

    def split(key: jax.Array) -> Any:
        module = _construct(constructor, "rngs", nnx.Rngs(key))
        if not isinstance(module, nnx.Module):
            raise InputError(f"{part}(rngs) must return an NNX module; got {type(module)}.")
        graph, (params, others) = nnx.graphdef(module), nnx.state(module, nnx.Param, ...)
        if paths := ["/".join(map(str, path)) for path, _ in nnx.to_flat_state(others)]:
            raise InputError(f"The network has the variables {paths}. {ONLY_PARAMETERS}")
        graphs.append(graph)
        return params

    graphs: list[Any] = []
    shapes = jax.eval_shape(lambda: split(jax.random.key(0)))
    return Functions(
        lambda key, *_: split(key),
        lambda params, *inputs: nnx.merge(graphs[0], params)(*inputs),
        getattr(nnx.merge(graphs[0], shapes), "initial_carry", None),
    )


def _construct(constructor: Callable[..., Any], name: str, randomness: Any) -> Any:
    """Call `constructor` with its one argument, by `name` if it has a parameter of that name."""
    function = constructor.__init__ if inspect.isclass(constructor) else constructor
    by_name = name in inspect.signature(function).parameters
    return constructor(**{name: randomness}) if by_name else constructor(randomness)
