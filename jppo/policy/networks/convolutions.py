"""The built-in network for images."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jppo.base.types import float_dtype
from jppo.compile.kernels.layers import convolve, fused
from jppo.policy.networks.layers import Features, Operations, Weights


class CNN(nn.Module):
    """Images `[N, height, width, channels]` to `[N, features]`, by ReLU convolutions.

    With a `width`, one dense ReLU layer follows them.
    """

    dtype: Any = None
    operations: Operations = Operations()
    width: int | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for i, (channels, side, stride) in enumerate(convolutions(min(x.shape[1:3]))):
            shape = (side, side, x.shape[3], channels)
            layer = Weights(name=f"conv_{i}")(shape, channels, math.sqrt(2))
            x, *weights = nn.dtypes.promote_dtype(x, *layer, dtype=self.dtype)
            if stack := self.operations.kernel_for(x, weights, activation="relu", stride=stride):
                x = fused(stack, x, *weights)
                continue
            cpu, default = (functools.partial(f, stride=stride) for f in (as_product, convolve))
            x = self.operations.choose(x, weights[0], cpu=cpu, default=default)
            x = jax.nn.relu(x + weights[1][None, None, None])
        x = x.reshape(x.shape[0], -1)
        if self.width is None:
            return x.astype(float_dtype())
        layer = Weights(name="dense")((x.shape[1], self.width), self.width, math.sqrt(2))
        x, *weights = nn.dtypes.promote_dtype(x, *layer, dtype=self.dtype)
        return Features(
            inputs=x, weights=weights, activation="relu", operations=self.operations
        ).array


def as_product(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """An unpadded convolution as one matrix product over its patches.

    With its gradient, that is 8 to 25 times as fast on a CPU as XLA's own convolution.
    """
    side, _, channels, features = kernel.shape
    height, width = ((n - side) // stride + 1 for n in x.shape[1:3])
    rows, starts = x.reshape(*x.shape[:2], -1), range(0, width * stride, stride)
    spans = jnp.stack([rows[:, :, j * channels : (j + side) * channels] for j in starts], axis=2)
    reach = (height - 1) * stride + 1
    patches = jnp.concatenate([spans[:, i : i + reach : stride] for i in range(side)], axis=-1)
    products = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, features)
    return products.reshape(-1, height, width, features)


def convolutions(side: int) -> tuple[tuple[int, int, int], ...]:
    """(channels, kernel, stride) of each layer, for an image whose shorter side is `side`."""
    if side >= 36:  # the Atari network of Mnih et al. (2015), and the least that it accepts
        return (32, 8, 4), (64, 4, 2), (64, 3, 1)
    if side > 16:
        return (16, 4, 2), (32, 3, 2)
    return ((16, min(side, 3), 1),)  # the MinAtar network of Young and Tian (2019)
