"""A stack of dense layers as one JAX function. `plain` defines it, and the kernel speeds it up."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jppo.compile.kernels.primitives import Arrays, Operation, Shapes, Work, call

# In the order of the C++ enum.
KERNEL_ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "swish")
# Beyond this a layer's weights leave a core's cache, and XLA's own products are faster.
MOST_KERNEL_WEIGHTS = 1024 * 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stack(Operation):
    """From `(weights, input)` to the output.

    Attributes:
        has_head: The last layer is linear, and its matrix is `[outputs, inputs]`.
        stride: If not 0, the one layer is an unpadded convolution with square patches.
    """

    name = "layers"

    activation: str
    has_head: bool = False
    stride: int = 0

    def plain(self, *arrays: jax.Array, saves: bool) -> tuple[Arrays, Arrays]:
        sums, values = _each_layer(self, arrays[1], _swapped(self.unpack(arrays[0])))
        if not saves:
            return values[-1:], []
        activate, inner = getattr(jax.nn, self.activation), sums[: self._layers_with_slopes]
        slopes = [jax.jvp(activate, (z,), (jnp.ones_like(z),))[1] for z in inner]
        return values[-1:], values[:-1] + slopes

    def sizes(self, *shapes: tuple[int, ...]) -> tuple[Shapes, int]:
        rows, widths = self._rows(shapes[1]), self._widths
        saved = sum(widths[:-1] + widths[: self._layers_with_slopes])
        return [(*rows, widths[-1])], math.prod(rows) * saved

    def work(self, *shapes: tuple[int, ...]) -> Work:
        (samples, *sample), widths = shapes[1], self._widths
        patches = [self.shapes[1][0], self.stride, *sample] if self.stride else [0] * 5
        settings = [KERNEL_ACTIVATIONS.index(self.activation), self.has_head, *patches, len(widths)]
        settings += [math.prod(self.shapes[1]) // widths[0], *widths]
        return Work(samples, samples, math.prod(self._rows(shapes[1])), settings)

    @property
    def _widths(self) -> list[int]:
        return [n for (n,) in self.shapes[::2]]

    @property
    def _layers_with_slopes(self) -> int:
        """The values of these two activations don't tell their derivative."""
        return len(self._widths) - self.has_head if self.activation in ("gelu", "swish") else 0

    def _rows(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sides = ((n - self.shapes[1][0]) // self.stride + 1 for n in shape[1:-1])
        return (shape[0], *sides)


def plain(stack: Stack, x: jax.Array, *weights: jax.Array) -> jax.Array:
    """`x` through the layers. `weights` alternate between a layer's matrix and its bias."""
    return _each_layer(stack, x, weights)[1][-1]


def fused(stack: Stack, x: jax.Array, *weights: jax.Array) -> jax.Array:
    """`plain`, by the kernel."""
    return call(stack, _swapped(weights), x)[0]


def convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """An unpadded convolution of `[N, height, width, channels]`."""
    layout, strides = ("NHWC", "HWIO", "NHWC"), (stride, stride)
    return jax.lax.conv_general_dilated(images, kernel, strides, "VALID", dimension_numbers=layout)


def _swapped(weights: Sequence[Any]) -> list[Any]:
    """Each bias before its matrix, as in the optimizer's vector, so that XLA copies them as one."""
    return [weights[i ^ 1] for i in range(len(weights))]


def _each_layer(stack: Stack, x: jax.Array, weights: Arrays) -> tuple[list[Any], list[Any]]:
    """Each layer's sums, and its values after the activation."""
    sums, values = [], []
    for i in range(0, len(weights), 2):
        matrix, bias, is_head = *weights[i : i + 2], stack.has_head and i + 2 == len(weights)
        if stack.stride:
            sums.append(convolve(x, matrix, stack.stride) + bias[None, None, None])
        else:
            sums.append(x @ (matrix.T if is_head else matrix) + bias[None])
        values.append(x := sums[-1] if is_head else getattr(jax.nn, stack.activation)(sums[-1]))
    return sums, values
