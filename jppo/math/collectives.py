"""Operations across devices. With `axis_name=None` each is the single-device case."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree

from jppo.base.types import AxisName, PyTree
from jppo.math.randomness import is_typed_key


def axis_size(axis_name: AxisName) -> int:
    """The number of devices."""
    return 1 if axis_name is None else jax.lax.axis_size(axis_name)


def axis_index(axis_name: AxisName) -> int | jax.Array:
    """This device's position among them."""
    return 0 if axis_name is None else jax.lax.axis_index(axis_name)


def psum(tree: PyTree, axis_name: AxisName) -> PyTree:
    """Sum over devices, as one message: a message costs far more than its bytes do."""
    if axis_name is None:
        return tree
    flat, unravel = ravel_pytree(tree)
    return unravel(jax.lax.psum(flat, axis_name))


def varying(tree: PyTree, axis_name: AxisName) -> PyTree:
    """Mark `tree` as each device's own.

    Under `shard_map(check_vma=True)` the gradient for a replicated value arrives summed over
    devices, and under `check_vma=False` it does not. The gradient for a value marked here is the
    device's own in both, so one explicit `psum` after it is always right.
    """
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    manual = [name for name in names if name in jax.sharding.get_abstract_mesh().manual_axes]

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(n for n in manual if n not in jax.typeof(x).manual_axis_type.varying)
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)


@jax.custom_batching.custom_vmap
def anywhere(flags: jax.Array) -> jax.Array:
    """`flags.any()`, under `vmap` over all runs. A `cond` on each run's own takes both branches."""
    return flags.any()


@anywhere.def_vmap
def _anywhere_in_batch(size: int, is_batched: list[bool], flags: jax.Array) -> tuple[Any, bool]:
    return anywhere(flags), False


def fetch(tree: PyTree) -> PyTree:
    """`tree` whole, in this node's memory. All nodes must call it."""

    def get(x: Any) -> Any:
        if is_typed_key(x):
            return jax.random.wrap_key_data(
                get(jax.random.key_data(x)), impl=jax.random.key_impl(x)
            )
        if getattr(x, "is_fully_addressable", True) or x.is_fully_replicated:
            return np.asarray(x)
        return multihost_utils.process_allgather(x, tiled=True)

    return jax.tree.map(get, tree)


def place(x: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """An array that every node holds whole, on the devices of `sharding`."""
    if is_typed_key(x):
        key_data = place(np.asarray(jax.random.key_data(x)), sharding)
        return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(x))
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index], x.dtype)
