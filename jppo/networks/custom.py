"""A user's own network: a linen module, an NNX constructor, or a pair of plain functions."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp

from jppo.core.trees import merge_leading, split_leading
from jppo.core.types import PyTree, Scalar, as_float
from jppo.envs.spaces import Box, Leaf
from jppo.networks.actions import output_size
from jppo.networks.architecture import Architecture, Torsos, zero_carry
from jppo.networks.base import Inputs, Network, Outputs

Init = Callable[[jax.Array, PyTree], PyTree]
Apply = Callable[[PyTree, PyTree], Any]

_PURE = (
    "A network must give the same outputs when a step is replayed, so it can hold parameters "
    "only. Use LayerNorm in place of BatchNorm, and no dropout."
)


def custom_network(spec: Architecture, network: Any) -> Network:
    """`network` maps observations `[N, ...]`, or a memory's features, to `(policy, value)`."""
    user_init, user_apply = _as_functions(network)
    torsos = Torsos(dataclasses.replace(spec, hidden_sizes=()))

    def views(params: PyTree, carry: PyTree, inputs: Inputs) -> PyTree:
        """The new carry, and what the network is shown as the actor and as the critic."""
        if spec.memory is not None:
            return torsos.apply({"params": params["memory"]}, carry, inputs)
        obs = merge_leading(inputs.obs)
        blanks = {name: jax.tree.map(jnp.zeros_like, obs[name]) for name in spec.critic_keys}
        return (), obs | blanks if blanks else obs, obs

    def init(key: jax.Array, init_std: Scalar) -> PyTree:
        inputs = spec.example_inputs(1)
        if spec.memory is None:
            return user_init(key, merge_leading(inputs.obs))
        memory_key, key = jax.random.split(key)
        (_, features, _), variables = torsos.init_with_output(memory_key, None, inputs)
        return {"memory": variables.get("params", {}), "network": user_init(key, features)}

    def apply(params: PyTree, carry: PyTree, inputs: Inputs) -> Outputs:
        carry, actor_view, critic_view = views(params, carry, inputs)
        own, count = params if spec.memory is None else params["network"], inputs.episode_start.size
        policy, value = _checked(spec.action_space, user_apply(own, actor_view), count)
        if critic_view is not actor_view:
            _, value = _checked(spec.action_space, user_apply(own, critic_view), count)
        policy, value = split_leading((policy, value), len(inputs.episode_start))
        return Outputs(policy=policy, value=value, carry=carry)

    return Network(init=init, initial_carry=functools.partial(zero_carry, spec), apply=apply)


def _as_functions(network: Any) -> tuple[Init, Apply]:
    if isinstance(network, nn.Module):
        return _from_linen(network)
    if isinstance(network, tuple | list) and len(network) == 2 and all(map(callable, network)):
        return network[0], network[1]

    from flax import nnx

    is_linen_class = isinstance(network, type) and issubclass(network, nn.Module)
    if callable(network) and not is_linen_class and not isinstance(network, nnx.Module):
        return _from_nnx(network)
    raise ValueError(
        "network must be an instance of a linen module, a function from nnx.Rngs to an NNX module "
        f"(each seed builds its own), or a pair (init, apply); got {type(network).__name__}."
    )


def _from_linen(module: nn.Module) -> tuple[Init, Apply]:
    def init(key: jax.Array, x: PyTree) -> PyTree:
        variables = module.init(key, x)
        if others := sorted(set(variables) - {"params", "intermediates"}):
            raise ValueError(f"The network has the variables {others}. {_PURE}")
        return variables.get("params", {})

    return init, lambda params, x: module.apply({"params": params}, x)


def _from_nnx(constructor: Callable[..., Any]) -> tuple[Init, Apply]:
    from flax import nnx

    def split(key: jax.Array) -> Any:
        rngs = nnx.Rngs(key)
        function = constructor.__init__ if inspect.isclass(constructor) else constructor
        by_name = "rngs" in inspect.signature(function).parameters
        module = constructor(rngs=rngs) if by_name else constructor(rngs)
        if not isinstance(module, nnx.Module):
            raise ValueError(f"network(rngs) must return an NNX module; got {type(module)}.")
        graph, (params, others) = nnx.graphdef(module), nnx.state(module, nnx.Param, ...)
        if paths := ["/".join(map(str, path)) for path, _ in nnx.to_flat_state(others)]:
            raise ValueError(f"The network has the variables {paths}. {_PURE}")
        return graph, params

    graphs = []
    jax.eval_shape(lambda: graphs.append(split(jax.random.key(0))[0]))
    return lambda key, _: split(key)[1], lambda params, x: nnx.merge(graphs[0], params)(x)


def _checked(action_space: PyTree, outputs: Any, count: int) -> tuple[PyTree, jax.Array]:
    """`(policy, value)` in `ActionDistribution`'s shapes, or an error that gives those."""

    def fit(x: Any, *allowed: tuple[int, ...]) -> jax.Array:
        if getattr(x, "shape", None) not in allowed:
            raise ValueError
        return as_float(x)

    def fit_part(space: Leaf, part: Any) -> PyTree:
        shape = (count, output_size(space))
        if not isinstance(space, Box):
            return fit(part, shape)
        if not isinstance(part, tuple | list):
            raise ValueError
        mean, log_std = part
        log_std = fit(log_std, shape, (1, shape[1]), shape[1:], ())
        return fit(mean, shape), jnp.broadcast_to(log_std, shape)

    def describe(space: Leaf) -> str:
        size = output_size(space)
        is_box = isinstance(space, Box)
        return f"(mean[N, {size}], log_std[{size}])" if is_box else f"logits[N, {size}]"

    try:
        policy, value = outputs if isinstance(outputs, tuple | list) else ()
        policy = jax.tree.map(fit_part, action_space, policy)
        return policy, fit(value, (count,), (count, 1)).reshape(count)
    except ValueError:
        found = jax.tree.map(lambda x: list(getattr(x, "shape", [type(x).__name__])), outputs)
        raise ValueError(
            f"For N observations the network must return ({jax.tree.map(describe, action_space)}, "
            f"value[N]). For N = {count} it returned {found}."
        ) from None


def check_network(spec: Architecture, network: Network) -> None:
    """Trace `network` once, so that a broken contract is reported before anything compiles."""
    batch = 7  # unlike the usual sizes, so that a mix-up of axes shows

    def trace() -> Outputs:
        params = network.init(jax.random.key(0), 1.0)
        return network.apply(params, network.initial_carry(batch), spec.example_inputs(batch))

    try:
        jax.eval_shape(trace)
    except (
        flax.errors.InvalidRngError,
        flax.errors.ModifyScopeVariableError,
        flax.errors.ScopeCollectionNotFound,
    ) as error:
        raise ValueError(f"The network needs more than its parameters. {_PURE}") from error
