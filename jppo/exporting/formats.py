"""Each format's files, which have been run against the policy."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.optional import require
from jppo.base.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.exporting import c_files, numpy_files, onnx_files
from jppo.exporting.checks import ExpectedActions
from jppo.exporting.describing import describe
from jppo.exporting.graph import Graph
from jppo.math.trees import take
from jppo.policy import acting
from jppo.policy.acting import History, first_history
from jppo.policy.networks.sensors import Sensors
from jppo.policy.policy import Policy

# By a file's ending. Any other is StableHLO.
FORMATS = {".onnx": "ONNX", ".c": "C", ".py": "NumPy", ".pt2": "torch"}
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

# A file, and what reading it back gives: a function of the inputs, in their order.
_File = tuple[bytes, Callable[..., PyTree]]


def serialize(policy: Policy, kind: str, stem: str) -> tuple[list[bytes], str]:
    """The file, followed in C by its header, and the signature. `stem` names C's function."""
    with _prepared(policy, kind) as policy:
        act, inputs = _as_function(policy)
        found = jax.eval_shape(act, *inputs.values())
        has_carry = "carry" in inputs
        outputs = {"action": found[0], "next_carry": found[1]} if has_carry else {"action": found}
        if kind in ("ONNX", "StableHLO"):
            with _checking(policy, kind, inputs) as check:
                is_onnx = kind == "ONNX"
                data, run = (
                    _as_onnx(act, inputs, outputs) if is_onnx else _as_stablehlo(act, inputs)
                )
                check(run)
            return [data], f"({_signature(inputs)}) -> ({_signature(outputs)})"

        graph = _described(policy, kind, inputs)
        outputs |= {"next_carry": inputs["carry"]} if has_carry else {}
        with _checking(policy, kind, inputs) as check:
            if kind == "torch":
                writer = _torch_writer()
                data, loaded = writer.as_file(writer.as_module(graph), [*inputs.values()])
                check(writer.on_arrays(loaded))
            else:  # which for C, without a compiler, checks the graph
                data = (source := numpy_files.write(graph)).encode()
                check(numpy_files.load(source))
    if kind != "C":
        return [data], f"({_signature(inputs)}) -> ({_signature(outputs)})"
    name = c_files.identifier(stem)
    return [x.encode() for x in c_files.write(graph, name)], c_files.signature(name)


def as_torch_module(policy: Policy) -> Any:
    with _prepared(policy, "torch") as policy:
        writer, inputs = _torch_writer(), _as_function(policy)[1]
        module = writer.as_module(_described(policy, "torch", inputs))
        with _checking(policy, "torch", inputs) as check:
            check(writer.on_arrays(module))
    return module


def _torch_writer() -> Any:
    return require("jppo.exporting.torch_modules", "A policy in torch", "torch")


@contextlib.contextmanager
def _prepared(policy: Policy, kind: str) -> Iterator[Policy]:
    """On a CPU, and in float32 unless it becomes StableHLO."""
    policy, model = jax.device_get(policy), policy.model
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # an accelerator's rounding would hide more
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        if kind == "ONNX":
            onnx_files.require_onnx()
        elif kind == "torch":
            _torch_writer()
        if kind != "StableHLO":
            stack.enter_context(jax.enable_x64(False))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Explicitly requested dtype .*64")
            # Copies, since JAX would remember the user's own arrays as narrowed.
            policy = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, policy)
            policy = policy.replace(model=model.in_float32())
        yield policy


def _described(policy: Policy, kind: str, inputs: dict[str, PyTree]) -> Graph:
    """The graph has a carry of its own, which takes the place of that in `inputs`."""
    graph = describe(policy, _sensors(policy), kind)
    inputs |= {"carry": np.zeros(graph.carry_size, np.float32)} if graph.carry_size else {}
    return graph


@contextlib.contextmanager
def _checking(
    policy: Policy, kind: str, inputs: dict[str, PyTree]
) -> Iterator[Callable[[Callable[..., PyTree]], None]]:
    """Gives a function that compares a file with the policy. Any failure becomes one error."""
    expected, likes = ExpectedActions(policy), [*inputs.values()]

    def check(run: Callable[..., PyTree]) -> None:
        def step(obs: PyTree, carry: np.ndarray, reward: np.ndarray) -> PyTree:
            given = [_sensors(policy).narrow(obs), carry, reward][: len(likes)]
            given = jax.tree.map(lambda x, like: np.asarray(x, like.dtype), given, likes)
            found = jax.tree.leaves(run(*given))
            return (found[:-1], found[-1]) if "carry" in inputs else (found, carry)

        expected.check(step, np.zeros_like(inputs.get("carry", ())))

    try:
        yield check
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"As {kind}, the policy does not run or gives other actions, so nothing was written: "
            f"{cause:.500}. Write the operation at fault in another way"
            f"{'' if kind == 'StableHLO' else ', or export as StableHLO'}."
        ) from error


def _signature(rows: dict[str, PyTree]) -> str:
    return ", ".join(
        f"{name}: {x.dtype}[{', '.join(['batch', *map(str, x.shape)])}]"
        for name, x in _named(rows).items()
    )


def _as_stablehlo(act: Callable[..., Any], inputs: dict[str, PyTree]) -> _File:
    (batch,) = jax.export.symbolic_shape("batch")
    likes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), tuple(inputs.values())
    )
    data = jax.export.export(jax.jit(jax.vmap(act)), platforms=_PLATFORMS)(*likes).serialize()
    return bytes(data), jax.jit(jax.export.deserialize(data).call)


def _as_onnx(
    act: Callable[..., Any], inputs: dict[str, PyTree], outputs: dict[str, PyTree]
) -> _File:
    tree = jax.tree.structure(tuple(inputs.values()))
    data = onnx_files.convert(
        lambda *arrays: jax.tree.leaves(act(*jax.tree.unflatten(tree, arrays))),
        _named(inputs),
        list(_named(outputs)),
    )
    run = onnx_files.load(data)
    return data, lambda *given: run(*jax.tree.leaves(given))


def _sensors(policy: Policy) -> Sensors:
    """The part of an observation that the file takes."""
    config = policy.model.config
    is_narrowed = config.actor_obs or config.central_critic
    return policy.model.architecture.sensors if is_narrowed else Sensors()


def _as_function(policy: Policy) -> tuple[Callable[..., Any], dict[str, PyTree]]:
    """The policy as a function of one observation, and its arguments, in their order."""
    model, example = policy.model, spaces.example(policy.model.env.observation_space)
    sensors, first = _sensors(policy), first_history(model, 1)
    inputs = {"obs": sensors.narrow(example)}

    def step(obs: PyTree, history: History) -> tuple[PyTree, History]:
        on_device = jax.tree.map(jnp.asarray, policy)
        decision = acting.act(on_device, take(sensors.widen(obs, example), None), history, None)
        return take(decision.env_action, 0), decision.history

    if not model.has_memory:
        return lambda obs: step(obs, first)[0], inputs

    inputs["carry"] = _pack(first)
    if model.config.memory_feedback:
        inputs["reward"] = jnp.zeros((), float_dtype())

    def act(obs: PyTree, carry: jax.Array, reward: jax.Array | None = None) -> PyTree:
        action, history = step(obs, _unpack(carry, first).replace(last_reward=take(reward, None)))
        return action, _pack(history)

    return act, inputs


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
