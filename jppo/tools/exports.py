"""`export`: the greedy policy as one file, which runs without jppo."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.core.extras import require
from jppo.core.trees import take
from jppo.core.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.networks.builtin import builtin_network
from jppo.ppo.acting import first_history
from jppo.ppo.policy import Policy, decide
from jppo.ppo.rollout import History
from jppo.storage import files
from jppo.storage.folder import PathLike
from jppo.tools.playing import as_policy

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(policy: Any, path: PathLike) -> str:
    """Write the greedy policy, with its normalizer and its memory, and return its signature.

    The file is ONNX if `path` ends in .onnx, and otherwise StableHLO, for `jax.export.deserialize`.
    It maps `obs` to `action`, for a batch of any size. With memory it maps `(obs, carry)` to
    `(action, carry)`, where a row of zeros in `carry` starts an episode. With `memory_feedback` it
    also takes the last `reward`.

    Args:
        policy: A `Policy`, a run's folder, or what `run` returned.
    """
    policy, is_onnx = as_policy(policy), Path(path).suffix.lower() == ".onnx"
    if is_onnx and policy.ctx.architecture.dtype is not None:  # ONNX Runtime's CPU has no bfloat16
        network = builtin_network(dataclasses.replace(policy.ctx.architecture, dtype=None))
        policy = policy.replace(ctx=dataclasses.replace(policy.ctx, network=network))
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
    if is_onnx:
        data = _as_onnx(act, likes, outputs)
    else:
        data = bytes(
            jax.export.export(jax.jit(act), platforms=_PLATFORMS)(*likes.values()).serialize()
        )
    files.write_bytes(Path(path), data)
    shown = (
        ", ".join(f"{n}: {x.dtype}{list(x.shape)}" for n, x in _named(side).items())
        for side in (likes, outputs)
    )
    return "({}) -> ({})".format(*shown)


def _as_function(policy: Policy) -> tuple[Callable[..., Any], dict[str, PyTree]]:
    """The policy as a function of batches, and one row of each of its arguments, in their order."""
    ctx = policy.ctx
    inputs = {"obs": spaces.example(ctx.env.observation_space)}
    if not ctx.has_memory:
        return jax.vmap(
            lambda obs: take(decide(policy, take(obs, None), None, None).env_action, 0)
        ), inputs

    first = first_history(ctx, 1)
    inputs["carry"] = _pack(first)
    if ctx.config.memory_feedback:
        inputs["reward"] = jnp.zeros((), float_dtype())

    def act(obs: PyTree, carry: jax.Array, reward: jax.Array | None = None) -> PyTree:
        history = _unpack(carry, first).replace(last_reward=take(reward, None))
        decision = decide(policy, take(obs, None), history, None)
        return take(decision.env_action, 0), _pack(decision.history)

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
