"""The linen layers that the built-in networks are made of."""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jppo.core.types import float_dtype


def dense(
    size: int, name: str, gain: float = math.sqrt(2), bias_std: float = 0.0, dtype: Any = None
) -> nn.Dense:
    """A linear layer with orthogonal weights of scale `gain`."""
    return nn.Dense(
        size,
        kernel_init=nn.initializers.orthogonal(gain),
        bias_init=nn.initializers.normal(bias_std) if bias_std else nn.initializers.zeros,
        dtype=dtype,
        param_dtype=float_dtype(),
        name=name,
    )


class Head(nn.Module):
    """A linear layer for few outputs, with a kernel of `[size, features]`.

    A matrix product with two or three columns takes almost as long as one with 64. This layout
    makes the kernel's gradient a wide product. On a CPU the narrowest heads are one matrix-vector
    product for each output; on an accelerator those would only be more launches.
    """

    size: int
    gain: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init = nn.initializers.orthogonal(self.gain)
        kernel = self.param("kernel", init, (self.size, x.shape[1]), float_dtype())
        bias = self.param("bias", nn.initializers.zeros, (self.size,), float_dtype())
        if self.size <= 4 and jax.default_backend() == "cpu":
            return jnp.stack([x @ kernel[i] + bias[i] for i in range(self.size)], axis=-1)
        return jnp.einsum("nf,sf->ns", x, kernel) + bias[None]


class MLP(nn.Module):
    """`[N, features]` through one activated layer for each of `sizes`."""

    sizes: tuple[int, ...]
    activation: str
    dtype: Any = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for i, size in enumerate(self.sizes):
            x = getattr(jax.nn, self.activation)(dense(size, f"dense_{i}", dtype=self.dtype)(x))
        return x.astype(float_dtype())


class CNN(nn.Module):
    """Images `[N, height, width, channels]` to `[N, features]`, by ReLU convolutions."""

    dtype: Any = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for i, (channels, kernel, stride) in enumerate(_convolutions(min(x.shape[1:3]))):
            x = nn.Conv(
                channels,
                (kernel, kernel),
                stride,
                padding="VALID",
                kernel_init=nn.initializers.orthogonal(math.sqrt(2)),
                conv_general_dilated=_as_product if jax.default_backend() == "cpu" else None,
                dtype=self.dtype,
                param_dtype=float_dtype(),
                name=f"conv_{i}",
            )(x)
            x = jax.nn.relu(x)
        return x.reshape(x.shape[0], -1).astype(float_dtype())


def _as_product(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], *_: Any, **__: Any
) -> jax.Array:
    """An unpadded convolution as one matrix product over its patches.

    With its gradient, that is 8 to 25 times as fast on a CPU as XLA's own convolution.
    """
    (side, _, channels, features), stride = kernel.shape, strides[0]  # type: ignore[assignment]
    height, width = ((n - side) // stride + 1 for n in x.shape[1:3])
    rows, starts = x.reshape(*x.shape[:2], -1), range(0, width * stride, stride)
    spans = jnp.stack([rows[:, :, j * channels : (j + side) * channels] for j in starts], axis=2)
    reach = (height - 1) * stride + 1
    patches = jnp.concatenate([spans[:, i : i + reach : stride] for i in range(side)], axis=-1)
    products = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, features)
    return products.reshape(-1, height, width, features)


def _convolutions(side: int) -> tuple[tuple[int, int, int], ...]:
    """(channels, kernel, stride) of each layer, for an image whose shorter side is `side`."""
    if side >= 36:  # the Atari network of Mnih et al. (2015), and the least that it accepts
        return (32, 8, 4), (64, 4, 2), (64, 3, 1)
    if side > 16:
        return (16, 4, 2), (32, 3, 2)
    return ((16, min(side, 3), 1),)  # the MinAtar network of Young and Tian (2019)
