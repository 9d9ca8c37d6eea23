"""The greedy policy as one file, which runs without jppo."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.agent.acting import decide
from jppo.agent.history import History, first_history
from jppo.agent.policy import Policy
from jppo.core.optional import require
from jppo.core.trees import take
from jppo.core.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.networks.builtin import builtin_network
from jppo.networks.sensors import Sensors

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def serialize(policy: Policy, *, as_onnx: bool) -> tuple[bytes, str]:
    """The greedy policy as ONNX or StableHLO, and its signature."""
    model = policy.model
    if as_onnx and model.architecture.dtype is not None:  # ONNX Runtime's CPU has no bfloat16
        spec = dataclasses.replace(model.architecture, dtype=None)
        policy = policy.replace(
            model=model.replace(architecture=spec, network=builtin_network(spec))
        )
    act, inputs = _as_function(policy)
    (batch,) = jax.export.symbolic_shape("batch")
    likes = {
        n: jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), tree)
        for n, tree in inputs.items()
    }
    found = jax.eval_shape(act, *likes.values())
    outputs = (
        dict(zip(("action", "next_carry"), found, strict=True))
        if "carry" in inputs
        else {"action": found}
    )
    if as_onnx:
        data = _as_onnx(act, likes, outputs)
    else:
        data = bytes(
            jax.export.export(jax.jit(act), platforms=_PLATFORMS)(*likes.values()).serialize()
        )
    shown = (
        ", ".join(f"{n}: {x.dtype}{list(x.shape)}" for n, x in _named(side).items())
        for side in (likes, outputs)
    )
    return data, "({}) -> ({})".format(*shown)


def _as_function(policy: Policy) -> tuple[Callable[..., Any], dict[str, PyTree]]:
    """The policy as a function of batches, and one row of each of its arguments, in their order."""
    model, example = policy.model, spaces.example(policy.model.env.observation_space)
    is_narrowed = model.config.actor_obs or model.config.central_critic
    sensors = model.architecture.sensors if is_narrowed else Sensors()
    inputs = {"obs": sensors.narrow(example)}

    def step(obs: PyTree, history: History | None) -> tuple[PyTree, History]:
        decision = decide(policy, take(sensors.widen(obs, example), None), history, None)
        return take(decision.env_action, 0), decision.history

    if not model.has_memory:
        return jax.vmap(lambda obs: step(obs, None)[0]), inputs

    first = first_history(model, 1)
    inputs["carry"] = _pack(first)
    if model.config.memory_feedback:
        inputs["reward"] = jnp.zeros((), float_dtype())

    def act(obs: PyTree, carry: jax.Array, reward: jax.Array | None = None) -> PyTree:
        action, history = step(obs, _unpack(carry, first).replace(last_reward=take(reward, None)))
        return action, _pack(history)

    return jax.vmap(act), inputs


def _memory(history: History) -> PyTree:
    return ~history.episode_start, history.last_action, history.carry


def _pack(history: History) -> jax.Array:
    return jnp.concatenate(
        [x.ravel().astype(float_dtype()) for x in jax.tree.leaves(_memory(history))]
    )


def _unpack(carry: jax.Array, like: History) -> History:
    likes, tree = jax.tree.flatten(_memory(like))
    ends = np.cumsum([x.size for x in likes])
    parts = (
        carry[end - x.size : end].reshape(x.shape).astype(x.dtype)
        for x, end in zip(likes, ends, strict=True)
    )
    has_begun, last_action, memory = jax.tree.unflatten(tree, parts)
    return like.replace(episode_start=~has_begun, last_action=last_action, carry=memory)


def _named(trees: dict[str, PyTree]) -> dict[str, Any]:
    """The arrays in order, under names such as `obs.position`."""
    return {
        ".".join(filter(None, (name, jax.tree_util.keystr(path, simple=True, separator=".")))): x
        for name, tree in trees.items()
        for path, x in jax.tree.leaves_with_path(tree)
    }


def _as_onnx(
    act: Callable[..., Any], likes: dict[str, PyTree], outputs: dict[str, PyTree]
) -> bytes:
    jax2onnx = require("jax2onnx", "Exporting to ONNX", "onnx")
    tree, inputs = jax.tree.structure(tuple(likes.values())), _named(likes)
    model = jax2onnx.to_onnx(
        lambda *arrays: jax.tree.leaves(act(*jax.tree.unflatten(tree, arrays))),
        [jax.ShapeDtypeStruct(("batch", *x.shape[1:]), x.dtype) for x in inputs.values()],
        model_name="policy",
        input_names=list(inputs),
        output_names=list(_named(outputs)),
    )
    return model.SerializeToString()
