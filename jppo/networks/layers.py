"""The linen layers that the built-in networks are made of."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from jppo.core.types import float_dtype

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "tanh": jax.nn.tanh,
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
    "swish": jax.nn.swish,
}


def dense(size: int, name: str, gain: float = math.sqrt(2), bias_std: float = 0.0) -> nn.Dense:
    """A linear layer with orthogonal weights of scale `gain`."""
    return nn.Dense(
        size,
        kernel_init=nn.initializers.orthogonal(gain),
        bias_init=nn.initializers.normal(bias_std) if bias_std else nn.initializers.zeros,
        param_dtype=float_dtype(),
        name=name,
    )


class Head(nn.Module):
    """A linear layer for few outputs, with a kernel of `[size, features]`.

    A matrix product with two or three columns takes almost as long as one with 64. This layout
    makes the kernel's gradient a wide product, and the narrowest heads are one matrix-vector
    product for each output.
    """

    size: int
    gain: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init = nn.initializers.orthogonal(self.gain)
        kernel = self.param("kernel", init, (self.size, x.shape[1]), float_dtype())
        bias = self.param("bias", nn.initializers.zeros, (self.size,), float_dtype())
        if self.size <= 4:
            return jnp.stack([x @ kernel[i] + bias[i] for i in range(self.size)], axis=-1)
        return jnp.einsum("nf,sf->ns", x, kernel) + bias[None]


class MLP(nn.Module):
    """`[N, features]` through one activated layer for each of `sizes`."""

    sizes: tuple[int, ...]
    activation: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for i, size in enumerate(self.sizes):
            x = ACTIVATIONS[self.activation](dense(size, f"dense_{i}")(x))
        return x


class CNN(nn.Module):
    """Images `[N, height, width, channels]` to `[N, features]`, by ReLU convolutions."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for i, (channels, kernel, stride) in enumerate(_convolutions(min(x.shape[1:3]))):
            x = nn.Conv(
                channels,
                (kernel, kernel),
                stride,
                padding="VALID",
                kernel_init=nn.initializers.orthogonal(math.sqrt(2)),
                param_dtype=float_dtype(),
                name=f"conv_{i}",
            )(x)
            x = jax.nn.relu(x)
        return x.reshape(x.shape[0], -1)


def _convolutions(side: int) -> tuple[tuple[int, int, int], ...]:
    """(channels, kernel, stride) of each layer, for an image whose shorter side is `side`."""
    if side >= 36:  # the Atari network of Mnih et al. (2015), and the least that it accepts
        return (32, 8, 4), (64, 4, 2), (64, 3, 1)
    if side > 16:
        return (16, 4, 2), (32, 3, 2)
    return ((16, min(side, 3), 1),)  # the MinAtar network of Young and Tian (2019)
