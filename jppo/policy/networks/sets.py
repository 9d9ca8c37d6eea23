"""Reading a padded list: as a set, and for actions that refer to its items by their places."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.types import float_dtype
from jppo.envs import spaces
from jppo.envs.spaces import Leaf
from jppo.math.trees import zero_where
from jppo.policy.networks.architecture import Architecture
from jppo.policy.networks.layers import MLP, Items, dense

_SIZES = (64, 64)
# The scores of each item that reach every output, by weights of that item's place.
_FREE_SCORES = 4


class SetEncoder(nn.Module):
    """One MLP reads each item beside the `context`. The mean, the maximum and the count remain."""

    spec: Architecture

    @nn.compact
    def __call__(self, items: Items, context: list[jax.Array]) -> tuple[jax.Array, Items]:
        """The features `[N, size]` of the whole set, and those of each item."""
        (x, is_item), spec = items, self.spec
        beside = (jnp.broadcast_to(c[:, None], (*is_item.shape, c.shape[1])) for c in context)
        x = jnp.concatenate([x, *beside], axis=-1).reshape(is_item.size, -1)
        x = MLP(_SIZES, "relu", spec.dtype, spec.operations, name="mlp")(x).array
        x = zero_where(~is_item, x.reshape(*is_item.shape, -1))  # no feature is below zero
        count = is_item.astype(float_dtype()).sum(axis=1, keepdims=True)
        pooled = x.sum(axis=1) / jnp.maximum(count, 1), x.max(axis=1), jnp.log1p(count)
        return jnp.concatenate(pooled, axis=-1), Items(x, is_item)


class ItemScores(nn.Module):
    """What the items add to the `outputs` of the policy's head for one part of the action.

    Nothing says how an action refers to items. So the usual ways each get a score, whose weights
    all places share, and any other way is left to weights for each place.
    """

    space: Leaf
    outputs: int

    @nn.compact
    def __call__(self, items: Items, features: jax.Array) -> jax.Array:
        x, is_item = (part[:, : self.outputs] for part in items)
        size = _SIZES[-1]
        x = jax.nn.relu(dense(size, "item")(x) + dense(size, "context", 1.0)(features)[:, None])

        def scores(name: str, places: int, count: int, gain: float) -> jax.Array:
            found = dense(count, name, gain)(x[:, :places])
            return zero_where(~is_item[:, :places], found).reshape(len(x), -1)

        total = dense(self.outputs, "by_place", 0.01)(scores("free", x.shape[1], _FREE_SCORES, 1.0))
        for name, (place, score) in _layouts(self.space, self.outputs).items():
            if (exists := (place >= 0) & (place < x.shape[1])).any():
                count = int(score.max()) + 1
                found = scores(name, int(place.max()) + 1, count, 0.01)
                total += found[:, np.where(exists, place * count + score, 0)] * exists[None]
        return total


def _layouts(space: Leaf, outputs: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each output: the place of the item that it may be about, and which score of it it is."""
    if not (sizes := spaces.choices(space)):  # a Box's head may have two outputs for each element
        half, element = np.divmod(np.arange(outputs), spaces.size(space))
        row = spaces.size(space) // (space.shape or (1,))[0]
        return {"for_each": (element // row, element % row + half * row)}
    choice = np.repeat(np.arange(len(sizes)), sizes)
    option = np.concatenate([np.arange(size) for size in sizes])
    return {
        "for_each": (choice, option),
        "pick": (option, choice),
        "pick_from_one": (option - 1, choice),
    }
