"""From observations of any structure to one vector of features."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jppo.core.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.spaces import Box, Discrete, Leaf, MultiDiscrete
from jppo.networks.layers import CNN

_SMALLEST_AUTO_IMAGE = 5


def is_image(space: Leaf, encoder: str) -> bool:
    """Whether this part of an observation goes through convolutions."""
    if not isinstance(space, Box) or encoder == "mlp":
        return False
    if encoder == "cnn":
        return len(space.shape) in (2, 3)
    if len(space.shape) != 3:
        return False
    return min(space.shape[:2]) >= _SMALLEST_AUTO_IMAGE or _has_channels_first(space)


def _has_channels_first(space: Leaf) -> bool:
    return len(space.shape) == 3 and space.shape[0] <= 4 and min(space.shape[1:]) >= 16


def as_vector(space: Leaf, x: jax.Array) -> jax.Array:
    """`[N, *space.shape]` as floats `[N, features]`: choices one-hot, and uint8 within [0, 1]."""
    x = x.reshape(x.shape[0], spaces.size(space))
    if isinstance(space, Discrete | MultiDiscrete):
        sizes = (space.n,) if isinstance(space, Discrete) else space.sizes
        hot = [jax.nn.one_hot(x[:, i], n, dtype=float_dtype()) for i, n in enumerate(sizes)]
        return jnp.concatenate(hot, axis=-1)
    if isinstance(space, Box) and x.dtype == jnp.uint8:
        return x.astype(float_dtype()) / float(np.clip(np.asarray(space.high).max(), 1, 255))
    return x.astype(float_dtype())


def as_parts(space: PyTree, obs: PyTree, encoder: str) -> list[jax.Array]:
    """Each leaf of `obs` as floats: `[N, height, width, channels]` or `[N, features]`."""

    def convert(leaf: Leaf, x: jax.Array) -> jax.Array:
        vector = as_vector(leaf, x)
        if not is_image(leaf, encoder):
            return vector
        image = vector.reshape(-1, *leaf.shape, *(1,) * (3 - len(leaf.shape)))
        return jnp.moveaxis(image, 1, -1) if _has_channels_first(leaf) else image

    return jax.tree.leaves(jax.tree.map(convert, space, obs))


class Encoder(nn.Module):
    """Joins the parts of an observation as `[N, features]`, each image after a CNN of its own."""

    dtype: Any = None

    @nn.compact
    def __call__(self, parts: list[jax.Array]) -> jax.Array:
        features = [
            CNN(self.dtype, name=f"cnn_{i}")(x) if x.ndim == 4 else x for i, x in enumerate(parts)
        ]
        return jnp.concatenate(features, axis=-1)
