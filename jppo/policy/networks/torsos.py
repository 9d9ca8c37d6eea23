"""From observations of any structure to features: an encoder, a memory and an MLP."""

import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jppo.base.errors import InputError
from jppo.base.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.sequences import item_space
from jppo.envs.spaces import IS_ITEM, ITEMS, Box, Discrete, Leaf, MultiDiscrete, is_padded
from jppo.math.trees import merge_leading, shapes_of, split_leading, zero_where
from jppo.policy.networks.architecture import Architecture, Encoded
from jppo.policy.networks.base import Inputs
from jppo.policy.networks.convolutions import CNN
from jppo.policy.networks.layers import MLP, Features, Items
from jppo.policy.networks.memories import Memory
from jppo.policy.networks.sets import SetEncoder
from jppo.policy.networks.windows import stack_frames


def run_torsos(
    spec: Architecture, carry: PyTree, inputs: Inputs
) -> tuple[PyTree, Features, Features]:
    """The new carry and the actor's and the critic's features. Call it in a compact module.

    A `carry` of None is an empty memory.
    """
    carries, features = {}, []
    for name in ("torso",) if spec.config.shared_torso else ("actor", "critic"):
        carries[name], x = Torso(spec, name=name)((carry or {}).get(name), inputs)
        features.append(x)
    return () if spec.config.memory == "none" else carries, features[0], features[-1]


class Torso(nn.Module):
    """`[T, B]` steps to `[T * B, features]`. Unless named "actor", it is the critic's."""

    spec: Architecture

    @nn.compact
    def __call__(self, carry: PyTree, inputs: Inputs) -> tuple[PyTree, Features]:
        spec, config, starts = self.spec, self.spec.config, inputs.episode_start
        role = "actor" if self.name == "actor" else "critic"
        seen = spec.encoded[role]
        obs = merge_leading(inputs.obs if seen.sensors is None else seen.sensors.narrow(inputs.obs))
        items: tuple[Items, ...] = ()
        if own := spec.own.get("encoder"):
            parts = [_check_features(own.call_within(self, "own_encoder", obs), starts.size)]
        else:
            parts, items = self._parts(seen, obs)
        encoder, mlp = Encoder(spec, name="encoder"), mlp_of(spec, role)
        if config.memory == "none":
            return (), dataclasses.replace(mlp(encoder(parts)), items=items)

        carry, new_carry = carry or {}, dict[str, Any]()
        if config.memory_feedback:
            parts += _feedback(spec.action_space, inputs)
        if config.memory == "stack":  # before the encoder, so that convolutions see motion
            frames = split_leading(parts, len(starts))
            new_carry["frames"], frames = stack_frames(
                carry.get("frames"), frames, starts, config.memory_window
            )
            parts = merge_leading(frames)
        x = split_leading(encoder(parts), len(starts))
        memory = Memory(config, spec.memory_cell, spec.operations, name="memory")
        new_carry["layers"], x = memory(carry.get("layers"), x, starts)
        return new_carry, dataclasses.replace(mlp(merge_leading(x)), items=items)

    @nn.nowrap
    def _parts(self, seen: Encoded, obs: PyTree) -> tuple[list[jax.Array], tuple[Items, ...]]:
        """The vectors and images of `obs`, with each list pooled, and the features of its items."""
        spec, parts, lists, items = self.spec, [], [], []
        leaves = (jax.tree.leaves(tree, is_leaf=is_padded) for tree in (seen.space, obs))
        for space, x, axes in zip(*leaves, seen.image_axes, strict=True):
            if is_padded(space):
                lists.append(_as_items(space, x))
            else:
                x = as_vector(space, x)
                parts.append(x if axes is None else as_image(space, x, axes))
        context = [x for x in parts if x.ndim == 2]
        # A head of the user's gets these features alone, so they must tell the items' places.
        has_own_head = self.name != "critic" and spec.own.keys() & {"policy_head", "network"}
        for i, one in enumerate(lists):
            if spec.config.encoder == "mlp" or (has_own_head and spec.config.ordered_items):
                parts += [x.reshape(len(x), -1).astype(float_dtype()) for x in one]
            if spec.config.encoder != "mlp":
                pooled, each = SetEncoder(spec, name=f"set_{i}")(one, context)
                parts.append(pooled)
                items.append(each)
        return parts, tuple(items)


class Encoder(nn.Module):
    """Joins the parts of an observation as `[N, features]`, each image after a CNN of its own."""

    spec: Architecture

    @nn.compact
    def __call__(self, parts: list[jax.Array]) -> jax.Array:
        options = self.spec.dtype, self.spec.operations, self.spec.config.image_features
        features = [
            CNN(*options, name=f"cnn_{i}")(x) if x.ndim == 4 else x for i, x in enumerate(parts)
        ]
        return jnp.concatenate(features, axis=-1)


def mlp_of(spec: Architecture, role: str) -> MLP:
    """The MLP of the actor or of the critic. Call it in a compact module."""
    config = spec.config
    own = config.critic_hidden_sizes if role == "critic" else None
    sizes = config.hidden_sizes if own is None else own
    return MLP(sizes, config.activation, spec.dtype, spec.operations, config.layer_norm, name="mlp")


def as_vector(space: Leaf, x: jax.Array) -> jax.Array:
    """`[N, *space.shape]` as floats `[N, features]`: choices one-hot, and uint8 within [0, 1]."""
    x = x.reshape(x.shape[0], spaces.size(space))
    if isinstance(space, Discrete | MultiDiscrete):
        sizes = (space.n,) if isinstance(space, Discrete) else space.sizes
        hot = [jax.nn.one_hot(x[:, i], n, dtype=float_dtype()) for i, n in enumerate(sizes)]
        return jnp.concatenate(hot, axis=-1)
    if isinstance(space, Box) and x.dtype == jnp.uint8:
        return x.astype(float_dtype()) / spaces.byte_scale(space)
    return x.astype(float_dtype())


def as_image(space: Leaf, vector: jax.Array, axes: tuple[int, int]) -> jax.Array:
    """What `as_vector` gave as `[N, height, width, channels]`."""
    image = jnp.moveaxis(vector.reshape(-1, *space.shape), [i + 1 for i in axes], [1, 2])
    return image.reshape(*image.shape[:3], math.prod(image.shape[3:]))


def _as_items(space: PyTree, padded: PyTree) -> Items:
    """A batch of padded lists, with `as_vector` of each item."""
    is_item, item = padded[IS_ITEM] != 0, jax.tree.map(item_space, space[ITEMS])
    vectors = jax.tree.leaves(jax.tree.map(as_vector, item, merge_leading(padded[ITEMS])))
    return Items(jnp.concatenate(vectors, axis=-1).reshape(*is_item.shape, -1), is_item)


def _feedback(action_space: PyTree, inputs: Inputs) -> list[jax.Array]:
    """The previous action, and the previous reward on a log scale, since it has any size."""
    action, reward = merge_leading((inputs.last_action, inputs.last_reward))
    parts = jax.tree.leaves(jax.tree.map(as_vector, action_space, action))
    parts.append((jnp.sign(reward) * jnp.log1p(jnp.abs(reward)))[:, None])
    return zero_where(inputs.episode_start.ravel(), parts)


def _check_features(features: Any, count: int) -> jax.Array:
    if getattr(features, "shape", ())[:1] != (count,):
        raise InputError(
            "For N observations, encoder must return one array of features [N, ...]. For N = "
            f"{count} it returned {shapes_of(features)}."
        )
    return features.reshape(count, -1).astype(float_dtype())


def zero_carry(spec: Architecture, batch: int) -> PyTree:
    """A carry for `batch` environments. Its values never count: an episode's start resets them."""
    if spec.config.memory == "none":
        return ()

    def first_carry() -> PyTree:
        return Torsos(spec).init_with_output(jax.random.key(0), None, spec.example_inputs(batch))

    (like, _, _), _ = jax.eval_shape(first_carry)
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)


class Torsos(nn.Module):
    """`run_torsos` as a module of its own, which gives the features as arrays."""

    spec: Architecture

    @nn.compact
    def __call__(self, carry: PyTree, inputs: Inputs) -> tuple[PyTree, jax.Array, jax.Array]:
        carry, actor, critic = run_torsos(self.spec, carry, inputs)
        return carry, actor.array, critic.array
