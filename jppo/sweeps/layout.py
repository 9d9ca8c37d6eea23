"""How a sweep's runs are laid out: over devices, in batches on each, and under `vmap` in those."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jppo.core import footprint
from jppo.core.errors import InputError
from jppo.core.trees import merge_leading, split_leading, take
from jppo.core.types import PyTree
from jppo.train import sharding

# The part of a device's memory that a sweep plans to use.
_MEMORY_USED = 0.7


@dataclass(frozen=True, kw_only=True)
class Layout:
    runs: int
    num_devices: int
    batches: int

    def pad(self, tree: PyTree) -> PyTree:
        """Copies of the last run fill what doesn't divide."""
        parts = self.num_devices * self.batches
        slots = parts * math.ceil(self.runs / parts)
        return take(tree, np.minimum(np.arange(slots), self.runs - 1))

    def cut(self, tree: PyTree) -> PyTree:
        return take(tree, slice(self.runs))

    def spread(self, one: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`one(row, *shared)` for every row of a padded tree."""

        def in_batches(rows: PyTree, shared: tuple[Any, ...]) -> PyTree:
            batch = jax.vmap(lambda row: one(row, *shared))
            return merge_leading(jax.lax.map(batch, split_leading(rows, self.batches)))

        run_all: Callable[..., PyTree] = in_batches
        if self.num_devices > 1:
            ins = (sharding.SPLIT, sharding.SAME)
            run_all = sharding.shard(in_batches, self.num_devices, ins, sharding.SPLIT)
        return lambda rows, *shared: run_all(rows, shared)


def lay_out(
    sizes: Callable[[], tuple[int, int]],
    runs: int,
    num_devices: int | None,
    runs_per_batch: int | None,
) -> Layout:
    """By default a batch's size follows from one run's `sizes`: at its peak, and of its result."""
    num_devices = num_devices or sharding.most_devices(runs)
    per_device = math.ceil(runs / num_devices)
    most = runs_per_batch or _most_that_fit(*sizes(), per_device, num_devices)
    return Layout(runs=runs, num_devices=num_devices, batches=math.ceil(per_device / most))


def _most_that_fit(working: int, result: int, per_device: int, num_devices: int) -> int:
    """How many runs a device can do at once, beside the results of all its runs."""
    memory = footprint.device_bytes(num_devices)
    if memory is None:
        return per_device
    results = 2 * per_device * result  # padded, and then cut
    if results > memory:
        raise InputError(
            f"The results of {per_device:,} runs on each device need about {results / 1e9:.3g} "
            f"GB, but it has {memory / 1e9:.3g} GB. Call the sweep on fewer runs at a time. "
            f"{footprint.OVERRIDE_ADVICE}"
        )
    return max(1, int(_MEMORY_USED * memory - results) // working)
