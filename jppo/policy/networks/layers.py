"""The dense layers that the built-in networks are made of, and the ways to compute them."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jppo.base.types import float_dtype
from jppo.compile.kernels.layers import MOST_KERNEL_WEIGHTS, Stack, fused
from jppo.compile.kernels.primitives import can_call
from jppo.policy.networks.initializers import orthogonal

# The kernel computes a head one output at a time, which pays only for few of them.
_MOST_FUSED_OUTPUTS = 32

# A layer's matrix and its bias.
Layer = tuple[jax.Array, jax.Array]


class Items(NamedTuple):
    """The `[N, places, size]` features of a padded list, and its `[N, places]` flags."""

    features: jax.Array
    is_item: jax.Array


@dataclass(frozen=True)
class Operations:
    """By default only those that every exporter knows.

    Attributes:
        by_platform: Whether CPUs get other operations than accelerators.
        instruction_set: That of the CPU kernel, if it is on.
    """

    by_platform: bool = False
    instruction_set: str | None = None

    def choose(self, *args: Any, cpu: Callable[..., Any], default: Callable[..., Any]) -> Any:
        if not self.by_platform:
            return default(*args)
        return jax.lax.platform_dependent(*args, cpu=cpu, default=default)

    def can_fuse(self, x: jax.Array, weights: list[jax.Array]) -> bool:
        """Whether the kernel is on, and serves this input and these weights."""
        is_small = all(weight.size <= MOST_KERNEL_WEIGHTS for weight in weights)
        return self.instruction_set is not None and is_small and can_call(x, *weights)

    def kernel_for(self, x: jax.Array, weights: list[jax.Array], **stack: Any) -> Stack | None:
        """The kernel's call for `x` and each layer's matrix and bias, if it can serve them."""
        if not self.can_fuse(x, weights):
            return None
        return Stack(instruction_set=self.instruction_set, **stack)


def dense(size: int, name: str, gain: float = math.sqrt(2), bias_std: float = 0.0) -> nn.Dense:
    """A linear layer with orthogonal weights of scale `gain`."""
    return nn.Dense(
        size,
        kernel_init=orthogonal(gain),
        bias_init=nn.initializers.normal(bias_std) if bias_std else nn.initializers.zeros,
        param_dtype=float_dtype(),
        name=name,
    )


class Weights(nn.Module):
    """The parameters of such a layer, for the caller to apply."""

    @nn.compact
    def __call__(self, shape: tuple[int, ...], outputs: int, gain: float, bias: Any = 0) -> Layer:
        first = (
            orthogonal(gain) if self.is_initializing() else nn.initializers.zeros
        )  # for its shape
        return (
            self.param("kernel", first, shape, float_dtype()),
            self.param("bias", lambda _: jnp.full(outputs, bias, float_dtype())),
        )


@dataclass(frozen=True, kw_only=True)
class Features:
    """An MLP's output. It is computed on demand, so that the kernel can do the heads with it.

    A torso adds the `items` of each list that it has read as a set.
    """

    inputs: jax.Array
    weights: list[jax.Array]
    activation: str
    operations: Operations
    items: tuple[Items, ...] = ()

    @property
    def size(self) -> int:
        return (self.weights[-1] if self.weights else self.inputs).shape[-1]

    @functools.cached_property
    def array(self) -> jax.Array:
        """The features, `[N, size]`."""
        x, weights = self.inputs, self.weights
        if not weights:
            return x.astype(float_dtype())
        if stack := self.operations.kernel_for(x, weights, activation=self.activation):
            return fused(stack, x, *weights)
        for matrix, bias in zip(weights[::2], weights[1::2], strict=True):
            x = getattr(jax.nn, self.activation)(x @ matrix + bias[None])
        return x.astype(float_dtype())

    def head(self, outputs: int, gain: float, name: str, bias: Any = 0) -> Layer:
        """A new linear layer on these features. Call it in a compact module.

        Its matrix is `[outputs, size]`, which makes that matrix's gradient a wide product.
        """
        return Weights(name=name)((outputs, self.size), outputs, gain, bias)

    def through(self, heads: list[Layer]) -> list[jax.Array]:
        """The `[N, outputs]` of each of the `heads`."""
        ends = list(itertools.accumulate(len(bias) for _, bias in heads))
        if self.weights and heads and ends[-1] <= _MOST_FUSED_OUTPUTS:
            weights = [*self.weights, *map(jnp.concatenate, zip(*heads, strict=True))]
            options: dict[str, Any] = {"activation": self.activation, "has_head": True}
            if stack := self.operations.kernel_for(self.inputs, weights, **options):
                outputs = fused(stack, self.inputs, *weights)
                return jnp.split(outputs, ends[:-1], axis=1) if ends[1:] else [outputs]
        return [self._through(*head) for head in heads]

    def _through(self, matrix: jax.Array, bias: jax.Array) -> jax.Array:
        """On a CPU a product with two or three columns takes almost as long as one with 64."""

        def at_once(x: jax.Array, matrix: jax.Array, bias: jax.Array) -> jax.Array:
            return jnp.einsum("nf,sf->ns", x, matrix) + bias[None]

        def one_by_one(x: jax.Array, matrix: jax.Array, bias: jax.Array) -> jax.Array:
            return jnp.stack([x @ matrix[i] + bias[i] for i in range(len(bias))], axis=-1)

        if len(bias) > 4:
            return at_once(self.array, matrix, bias)
        return self.operations.choose(self.array, matrix, bias, cpu=one_by_one, default=at_once)


class MLP(nn.Module):
    """`[N, features]` through one activated layer for each of `sizes`, in `dtype` if given."""

    sizes: tuple[int, ...]
    activation: str
    dtype: Any = None
    operations: Operations = Operations()
    layer_norm: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> Features:
        weights: list[jax.Array] = []
        for i, shape in enumerate(itertools.pairwise((x.shape[1], *self.sizes))):
            weights += Weights(name=f"dense_{i}")(shape, shape[1], math.sqrt(2))
            if self.layer_norm:
                norm = nn.LayerNorm(param_dtype=float_dtype(), name=f"norm_{i}")
                x, weights = norm(self._features(x, weights).array), []
        return self._features(x, weights)

    def _features(self, x: jax.Array, weights: list[jax.Array]) -> Features:
        if weights:
            x, *weights = nn.dtypes.promote_dtype(x, *weights, dtype=self.dtype)
        return Features(
            inputs=x, weights=weights, activation=self.activation, operations=self.operations
        )
