"""The built-in network's greedy step as a `Graph`. It follows `jppo/policy/networks`."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.config.model import ModelConfig
from jppo.envs import spaces
from jppo.envs.masks import mask_in, read_masks
from jppo.envs.sequences import maxima
from jppo.envs.spaces import ACTION_MASK, Box, Leaf
from jppo.exporting import graph
from jppo.exporting.graph import Graph, Vector, dense, each, join
from jppo.math.families import ILLEGAL
from jppo.math.statistics import Moments
from jppo.policy.acting import bounds_of
from jppo.policy.model import Model
from jppo.policy.networks.actions import center_and_scale, output_size
from jppo.policy.networks.convolutions import convolutions
from jppo.policy.networks.sensors import Sensors
from jppo.policy.normalization import obs_factor
from jppo.policy.policy import Policy

# A vector, and its shape: of one axis, or that of an image as `[height, width, channels]`.
_Part = tuple[Vector, tuple[int, ...]]
# The greedy action of these shipped algorithms comes from one dense layer, of this name.
_SHIPPED_HEADS = {"policy_head=NoisyHead": "mean", "policy_head=QHead": "q"}


def _relu(x: Vector) -> Vector:
    return each("maximum", x, 0)


def _sigmoid(x: Vector) -> Vector:
    return each("tanh", x * 0.5) * 0.5 + 0.5


def _softplus(x: Vector) -> Vector:
    return _relu(x) + each("log1p", each("exp", each("abs", x) * -1))


def _gelu(x: Vector) -> Vector:
    return x * (each("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) * 0.5 + 0.5)


_ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "tanh": lambda x: each("tanh", x),
    "relu": _relu,
    "elu": lambda x: _relu(x) + each("expm1", each("minimum", x, 0)),
    "gelu": _gelu,
    "swish": lambda x: x * _sigmoid(x),
}


class _Carry:
    """Hands out parts of the carry, and takes what each becomes."""

    def __init__(self) -> None:
        self._whole, self.next = graph.given("carry"), dict[Vector, Vector]()

    def new(self, size: int) -> Vector:
        part = self._whole.part(sum(x.size for x in self.next), size)
        return self.next.setdefault(part, part)

    def stacked(self, x: Vector, shape: tuple[int, ...], window: int) -> _Part:
        """The last `window` of `x`, oldest first, joined on their last axis."""
        past = self.new((window - 1) * x.size)
        frames = join([past, x])
        self.next[past] = frames.part(x.size, past.size)
        order = (*range(1, len(shape)), 0, len(shape))
        return graph.transpose(frames, (window, *shape), order), (*shape[:-1], window * shape[-1])


def obstacle(model: Model) -> str | None:
    """What no `Graph` can express of it."""
    if own := [x for x in model.parts if not (x.startswith("value_head") or x in _SHIPPED_HEADS)]:
        return own[0]
    if model.config.memory in ("transformer", "custom"):
        return f"memory={model.config.memory!r}"
    return "a Sequence in the observation" if maxima(model.env.observation_space) else None


def describe(policy: Policy, sensors: Sensors, language: str) -> Graph:
    """`sensors` pick the part of an observation that the graph takes."""
    model, config, carry = policy.model, policy.model.config, _Carry()
    if what := obstacle(model):
        raise InputError(
            f"An export to {language} can't express {what}. Export the policy as ONNX or StableHLO."
        )
    space, obs = sensors.narrow(model.env.observation_space), graph.given("obs")
    places = sensors.widen(_places(space), spaces.example(model.env.observation_space))
    parts = _seen(policy, obs, places)
    actions = jax.tree.leaves(model.env.action_space)
    last_actions = [carry.new(spaces.one_hot_size(x)) for x in actions if config.memory_feedback]
    if config.memory_feedback:
        has_begun, reward = carry.new(1), obs.part(sum(map(spaces.size, jax.tree.leaves(space))), 1)
        carry.next[has_begun] = each("maximum", has_begun, 1)
        logarithm = each("log1p", each("abs", reward)) * each("if_greater", reward, 0, 1, -1)
        paid = each("if_greater", has_begun, 0, logarithm, 0)
        parts += [(x, (x.size,)) for x in (*last_actions, paid)]

    torso = policy.params.get("torso" if config.shared_torso else "actor")
    features = _torso(config, torso, parts, carry)
    heads = jax.tree.leaves_with_path(model.architecture.action_space)
    masks, samples = _masks(model, obs, places), []
    for (path, leaf), legal in zip(heads, masks, strict=True):
        head = policy.params[f"policy{jax.tree_util.keystr(path)}"]
        if layer := next(filter(None, map(_SHIPPED_HEADS.get, model.parts)), None):
            output = dense(features, **head[layer])
        else:
            output = dense(features, head["kernel"].T, head["bias"])
        is_box = isinstance(leaf, Box)
        samples.append(_box_mode(config, leaf, output) if is_box else _choose(leaf, output, legal))
    for slot, leaf, sample in zip(last_actions, actions, samples, strict=False):
        carry.next[slot] = _one_hot(leaf, sample)
    bounded = zip(jax.tree.leaves(bounds_of(policy)), samples, strict=True)
    return Graph(
        observation_space=space,
        takes_reward=config.memory_feedback,
        action_space=model.env.action_space,
        action=join([_within(model, *x) if isinstance(x[0], Box) else x[1] for x in bounded]),
        next_carry=join([*carry.next.values()]) if carry.next else None,
    )


def _places(space: PyTree) -> PyTree:
    """For each element of an observation, its index in the flat one."""
    leaves, tree = jax.tree.flatten(space)
    ends = itertools.accumulate(map(spaces.size, leaves))
    return jax.tree.unflatten(
        tree,
        (
            np.arange(end - spaces.size(x), end).reshape(x.shape)
            for x, end in zip(leaves, ends, strict=True)
        ),
    )


def _seen(policy: Policy, obs: Vector, places: PyTree) -> list[_Part]:
    """What the actor's torso is given."""
    spec, config = policy.model.architecture, policy.model.config
    role = "critic" if config.shared_torso else "actor"

    def numbers(leaf: Leaf, seen: Moments | None) -> np.ndarray:
        """Each element's mean, its factor, and the limit of what comes of them."""
        is_bytes = isinstance(leaf, Box) and leaf.dtype == np.uint8
        found: Any = 0, 1 / spaces.byte_scale(leaf) if is_bytes else 1, np.inf  # type: ignore[arg-type]
        if seen is not None:
            limit = np.inf if policy.obs_clip is None else policy.obs_clip
            found = seen.mean, obs_factor(seen.var, config), limit
        return np.stack([np.broadcast_to(np.asarray(x, np.float32), leaf.shape) for x in found])

    space, parts = spec.observation_space, []
    known = jax.tree.map(numbers, space, policy.obs_moments or jax.tree.map(lambda _: None, space))
    leaves = (jax.tree.leaves(spec.seen_by(role, x)) for x in (space, places, known))
    for leaf, where, own, sides in zip(*leaves, spec.encoded[role].image_axes, strict=True):
        x, (mean, factor, limit) = graph.pick(obs, where), np.asarray(own)
        x = x - mean if mean.any() else x
        x = x * factor if (factor != 1).any() else x
        x = _one_hot(leaf, _clip(x, -limit, limit))
        if sides is None:
            parts.append((x, (x.size,)))
        else:
            order = (*sides, *(i for i in range(len(leaf.shape)) if i not in sides))
            height, width = (leaf.shape[i] for i in sides)
            shape: tuple[int, ...] = height, width, x.size // (height * width)
            parts.append((graph.transpose(x, leaf.shape, order), shape))  # type: ignore[arg-type]
    return parts  # type: ignore[return-value]


def _clip(x: Vector, low: Any, high: Any) -> Vector:
    x = each("maximum", x, low) if np.isfinite(low).any() else x
    return each("minimum", x, high) if np.isfinite(high).any() else x


def _one_hot(leaf: Leaf, x: Vector) -> Vector:
    def hot(choice: Vector, count: int) -> Vector:
        return each("if_greater", each("abs", choice - np.arange(count)), 0.5, 0, 1)

    sizes = spaces.choices(leaf)
    return join([hot(x.part(i, 1), n) for i, n in enumerate(sizes)]) if sizes else x


def _torso(config: ModelConfig, params: PyTree, parts: list[_Part], carry: _Carry) -> Vector:
    activate, window = _ACTIVATIONS[config.activation], config.memory_window
    if config.memory == "stack":
        parts = [carry.stacked(*part, window) for part in parts]
    x = join(
        [
            _cnn(params["encoder"][f"cnn_{i}"], x, shape) if shape[1:] else x
            for i, (x, shape) in enumerate(parts)
        ]
    )
    for i in range(config.memory == "stack", config.memory_layers * (config.memory != "none")):
        layer = params["memory"][f"layer_{i}"]
        if config.memory == "stack":
            x = activate(dense(x, **layer["dense"]))
            x = carry.stacked(x, (x.size,), window)[0]
        else:
            x = _CELLS[config.memory](layer, dense(x, **layer["input"]), carry)
    for i in range(len(config.hidden_sizes)):
        x = activate(dense(x, **params["mlp"][f"dense_{i}"]))
        if config.layer_norm:
            norm = params["mlp"][f"norm_{i}"]
            x = graph.standardize(x) * norm["scale"] + norm["bias"]
    return x


def _cnn(params: PyTree, x: Vector, shape: tuple[int, ...]) -> Vector:
    for i, (_, _, stride) in enumerate(convolutions(min(shape[:2]))):
        x, shape = graph.convolve(x, shape, **params[f"conv_{i}"], stride=stride)
        x = _relu(x)
    return _relu(dense(x, **params["dense"])) if "dense" in params else x


def _lstm(params: PyTree, gates: Vector, carry: _Carry) -> Vector:
    size = gates.size // 4
    h, c = carry.new(size), carry.new(size)
    gates += dense(h, params["recurrent_kernel"], np.zeros(gates.size))
    i, f, g, o = gates.split(4 * [size])
    carry.next[c] = _sigmoid(f) * c + _sigmoid(i) * each("tanh", g)
    carry.next[h] = _sigmoid(o) * each("tanh", carry.next[c])
    return carry.next[h]


def _gru(params: PyTree, gates: Vector, carry: _Carry) -> Vector:
    h = carry.new(size := gates.size // 3)
    bias = np.concatenate([np.zeros(2 * size), params["recurrent_bias"]])
    x_r, x_z, x_n = gates.split(3 * [size])
    h_r, h_z, h_n = dense(h, params["recurrent_kernel"], bias).split(3 * [size])
    new = each("tanh", x_n + _sigmoid(x_r + h_r) * h_n)
    carry.next[h] = new + _sigmoid(x_z + h_z) * (h - new)
    return carry.next[h]


def _mingru(params: PyTree, gates: Vector, carry: _Carry) -> Vector:
    h = carry.new(gates.size // 2)
    gate, candidate = gates.split(2 * [h.size])
    carry.next[h] = h + _sigmoid(gate) * (candidate - h)
    return carry.next[h]


_CELLS = {"lstm": _lstm, "gru": _gru, "mingru": _mingru}


def _masks(model: Model, obs: Vector, places: PyTree) -> list[list[Vector]]:
    """For each part of the action, what is above 0 where a choice is legal.

    That is one vector or none, or two for flags that can be forced: to be off, and to be on.
    `read_masks` takes many forms, so it is shown each bit of the elements' indices in turn, which
    tells the element that each of its flags comes from.
    """
    actions, declared = model.env.action_space, model.env.observation_space
    if not model.has_mask:
        return [[] for _ in jax.tree.leaves(actions)]
    bits = np.arange(33)  # the last is 0 in every index

    def spelled(where: Any) -> np.ndarray:
        return np.stack([np.asarray(where, np.int64) >> bit & 1 for bit in bits])

    probe = {ACTION_MASK: jax.tree.map(spelled, mask_in(places))}
    read = read_masks(actions, probe, bits.shape, declared)
    found = jax.tree.leaves(read, is_leaf=lambda x: x is None)

    def legal(flags: np.ndarray) -> Vector:
        x = graph.pick(obs, (1 << bits) @ (flags != flags[-1]))
        return each("abs", x - 1 if flags[-1, 0] else x)

    sides = (
        0 if x is None else x.shape[1] // output_size(leaf)
        for leaf, x in zip(jax.tree.leaves(actions), found, strict=True)
    )
    return [
        [legal(np.asarray(x)[:, i::n]) for i in range(n)] for x, n in zip(found, sides, strict=True)
    ]


def _choose(leaf: Leaf, logits: Vector, legal: list[Vector]) -> Vector:
    logits = each("if_greater", legal[-1], 0, logits, ILLEGAL) if legal else logits
    if sizes := spaces.choices(leaf):
        return join([*map(graph.argmax, logits.split(sizes))])
    off = each("if_greater", legal[0], 0, 0, ILLEGAL) if legal[1:] else 0
    return each("if_greater", logits, off, 1, 0)


def _box_mode(config: ModelConfig, leaf: Box, output: Vector) -> Vector:
    size = spaces.size(leaf)
    if config.action_distribution == "beta":
        up, down = each("maximum", _softplus(output), 1e-6).split([size, size])
        return each("log", each("divide", up, down)) * 0.5
    center, scale = center_and_scale(leaf)
    return output.part(0, size) * scale + center if config.scale_actions else output.part(0, size)


def _within(model: Model, leaf: Box, x: Vector) -> Vector:
    low, high = (np.broadcast_to(bound, leaf.shape) for bound in spaces.inner_bounds(leaf))
    if model.is_squashed:
        x = (each("tanh", x) + 1) * ((high - low) / 2) + low
    x = _clip(x, low, high) if model.config.clip_actions else x
    return each("trunc", x) if np.dtype(leaf.dtype).kind in "iu" else x
