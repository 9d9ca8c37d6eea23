"""One step of a policy, as a few operations on flat vectors of float32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jppo.base.types import PyTree

# These work on each element, and an argument of size 1 stands for all. `if_greater(a, b, x, y)` is
# x where a > b, and y elsewhere. The others are NumPy's functions of the same names.
ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "minimum", "maximum", "if_greater"),
    *("abs", "exp", "expm1", "log", "log1p", "tanh", "trunc"),
)
NORM_EPS = 1e-6


@dataclass(frozen=True, eq=False)
class Vector:
    """`size` numbers, which the operation `op` makes of its `args` and its fixed `data`."""

    op: str
    size: int
    args: tuple["Vector", ...] = ()
    data: Any = None

    def __add__(self, other: Any) -> "Vector":
        return each("add", self, other)

    def __sub__(self, other: Any) -> "Vector":
        return each("subtract", self, other)

    def __mul__(self, other: Any) -> "Vector":
        return each("multiply", self, other)

    def part(self, start: int, size: int) -> "Vector":
        if self.op == "part":
            return self.args[0].part(self.data + start, size)
        return self if size == self.size else Vector("part", size, (self,), start)

    def split(self, sizes: Sequence[int]) -> list["Vector"]:
        return [self.part(sum(sizes[:i]), size) for i, size in enumerate(sizes)]


@dataclass(frozen=True)
class Graph:
    """From the vectors `obs` and `carry` to an `action` and the `next_carry`.

    Attributes:
        observation_space: `obs` has its arrays one after another, and then any `reward`.
        action_space: `action` has its arrays in the same way.
        next_carry: None without a memory. Zeros start an episode.
    """

    observation_space: PyTree
    takes_reward: bool
    action_space: PyTree
    action: Vector
    next_carry: Vector | None

    @property
    def carry_size(self) -> int:
        return self.next_carry.size if self.next_carry else 0

    @property
    def outputs(self) -> list[Vector]:
        return [x for x in (self.action, self.next_carry) if x]

    def steps(self) -> list[Vector]:
        """Every vector that the outputs need, each after its arguments."""
        found: dict[Vector, None] = {}
        waiting = self.outputs[::-1]
        while waiting:
            if missing := [x for x in waiting[-1].args if x not in found]:
                waiting += missing[::-1]
            else:
                found[waiting.pop()] = None
        return list(found)


def given(name: str) -> Vector:
    """The argument `obs` or `carry`, of which only parts are read."""
    return Vector("given", -1, data=name)


def constant(values: Any) -> Vector:
    with np.errstate(over="ignore"):  # a bound that only float64 holds is none
        values = np.asarray(values, np.float32).ravel()
    values = values[:1] if (values == values[0]).all() else values
    return Vector("constant", values.size, data=values)


def each(op: str, *args: Any) -> Vector:
    vectors = tuple(x if isinstance(x, Vector) else constant(x) for x in args)
    return Vector(op, max(x.size for x in vectors), vectors)


def join(parts: Sequence[Vector]) -> Vector:
    return parts[0] if len(parts) == 1 else Vector("join", sum(x.size for x in parts), tuple(parts))


def pick(x: Vector, indices: Any) -> Vector:
    indices = np.ravel(indices)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return join([x.part(int(run[0]), len(run)) for run in runs])


def transpose(x: Vector, shape: tuple[int, ...], order: Sequence[int]) -> Vector:
    is_same = list(order) == sorted(order)
    return x if is_same else Vector("transpose", x.size, (x,), (shape, tuple(order)))


def dense(x: Vector, kernel: Any, bias: Any) -> Vector:
    """`kernel` is `[inputs, outputs]`."""
    return Vector("dense", len(bias), (x,), _floats(kernel, bias))


def convolve(
    x: Vector, shape: tuple[int, ...], kernel: Any, bias: Any, stride: int
) -> tuple[Vector, tuple[int, ...]]:
    """An image `[height, width, channels]` after a kernel `[side, side, channels, outputs]`."""
    after = (*((n - len(kernel)) // stride + 1 for n in shape[:2]), len(bias))
    data = *_floats(kernel, bias), stride, shape, after
    return Vector("convolve", math.prod(after), (x,), data), after


def standardize(x: Vector) -> Vector:
    """Less the mean of its elements, over the root of their variance plus `NORM_EPS`."""
    return Vector("standardize", x.size, (x,))


def argmax(x: Vector) -> Vector:
    """The index of the first of its largest elements."""
    return Vector("argmax", 1, (x,))


def _floats(*arrays: Any) -> tuple[np.ndarray, ...]:
    return tuple(np.array(x, np.float32, order="C") for x in arrays)
