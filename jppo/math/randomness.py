"""Random keys, and drawing from them in ways that a CPU compiles and runs quickly.

States store keys as `uint32` arrays, so that any tool that reads arrays can.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl, threefry_prng_impl

from jppo.base.errors import InputError
from jppo.base.types import PyTree

# A small number folded into a key would repeat one that is split off it.
_PURPOSES = ("algorithm", "seats", "local", "act", "minibatches", "update", "resets", "players")
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_SHUFFLE_ROUNDS = 3


def is_typed_key(x: PyTree) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", int), jax.dtypes.prng_key)


def as_key(key_data: jax.Array) -> jax.Array:
    """The inverse of `jax.random.key_data`, for the keys that jppo stores."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def key_of_seed(seed: int) -> jax.Array:
    """The threefry key for `jax.random.key(seed)`, for a seed below 2**32."""
    return check_key(jax.random.key(np.uint32(seed)))


def legacy_key(key: jax.Array) -> jax.Array:
    """For suites that take keys as `jax.random.PRNGKey` makes them, under any default generator."""
    # A new function each time, since JAX would reuse a trace from under another generator.
    like = jax.eval_shape(lambda: jax.random.PRNGKey(0))
    data = jax.random.key_data(key)
    return data if data.shape == like.shape else jax.random.bits(key, like.shape, like.dtype)


def next_key(key_data: jax.Array) -> jax.Array:
    """The data of a key for the next update.

    Threefry is a block cipher, so any two keys give independent numbers, even consecutive ones.
    Counting on compiles to almost nothing, whereas a split on a CPU compiles to a loop.
    """
    return key_data + np.array([1, 0], np.uint32)


def own_key(key_data: jax.Array, device: int | jax.Array) -> jax.Array:
    """Likewise a key for one device, which is no other device's in any update."""
    return as_key(key_data + np.array([0, 1], np.uint32) * jnp.asarray(device, jnp.uint32))


def side_key(key: jax.Array, purpose: str) -> jax.Array:
    """A key for one of the `_PURPOSES`, which leaves the numbers that `key` gives as they are."""
    return jax.random.fold_in(key, 2**31 - 1 - _PURPOSES.index(purpose))


def check_key(key: jax.Array) -> jax.Array:
    """A threefry key, from one typed or legacy key of any kind."""
    dtype, shape = getattr(key, "dtype", None), jnp.shape(key)
    if not (shape == () if is_typed_key(key) else dtype == jnp.uint32 and len(shape) == 1):
        raise InputError(
            f"key must be one random key, such as jax.random.key(0); got {dtype or type(key)} of "
            f"shape {shape}. For several seeds, use make_sweep."
        )
    if not is_typed_key(key):
        key = as_key(key) if shape == (2,) else jax.random.wrap_key_data(key)
    if jax.random.key_impl(key) == "threefry2x32":
        return key
    return as_key(jax.random.bits(key, (2,), jnp.uint32))


def unrolled(key: jax.Array) -> jax.Array:
    """A key that gives the same numbers as `key`. One of another kind is returned as it is.

    On a CPU JAX makes a loop of Threefry's rounds, which is about twelve kernels for each split or
    draw. Written out, they fuse into one. These keys have a dtype of their own, so they are never
    stored or given to users' code.
    """
    data = jax.random.key_data(key)
    return jax.random.wrap_key_data(data, impl=_UNROLLED) if data.shape == (2,) else key


def split_data(key: jax.Array, count: int) -> jax.Array:
    """`key_data(split(key, count))`, for a threefry key."""
    return _split(jax.random.key_data(key), (count,))


def _blocks(key: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), of the counters 0, 1, 2 and so on."""
    keys = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    a, b = keys[0], keys[1] + jnp.arange(math.prod(shape), dtype=jnp.uint32)
    for i in range(1, 6):
        for bits in _ROTATIONS[(i - 1) % 2]:
            a = a + b
            b = a ^ (b << bits | b >> 32 - bits)
        a, b = a + keys[i % 3], b + keys[(i + 1) % 3] + i
    return a.reshape(shape), b.reshape(shape)


def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.stack(_blocks(key, shape), axis=-1)


def _random_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    a, b = _blocks(key, shape)
    if width == 64:
        return a.astype(jnp.uint64) << 32 | b.astype(jnp.uint64)
    return (a ^ b).astype(f"uint{width}")


_UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=_split,
    random_bits=_random_bits,
    fold_in=threefry_prng_impl.fold_in,
    name="jppo_unrolled_threefry",
)


def random_groups(key: jax.Array, deals: int, num_groups: int, group_size: int) -> jax.Array:
    """`[deals, num_groups, group_size]` indices. Each deal holds every index once.

    `jax.random.permutation` sorts several times, which on a CPU can cost as much as the gradient
    steps that it feeds. Here the indices lie in a grid, and each round rotates every row, and
    then every column, by a random amount of its own. That is a Feistel network with random round
    functions: always a permutation, in which any two samples share a group as often as under a
    uniform shuffle.
    """
    shape = (deals, _SHUFFLE_ROUNDS, num_groups + group_size)
    turns = _random_bits(jax.random.key_data(key), 32, shape)
    return jax.vmap(lambda turns: deal(turns, num_groups, group_size))(turns)


def deal(turns: jax.Array, num_groups: int, group_size: int) -> jax.Array:
    """One deal. Each round's random `turns` are those of the rows, and then of the columns."""

    def rotate(places: PyTree, turns: PyTree) -> PyTree:
        row, column = places
        of_rows, of_columns = turns[:num_groups] % group_size, turns[num_groups:] % num_groups
        column = _wrap(column + of_rows.at[row].get(mode="promise_in_bounds"), group_size)
        row = _wrap(row + of_columns.at[column].get(mode="promise_in_bounds"), num_groups)
        return (row, column), None

    zeros = jnp.zeros_like(turns, shape=(2, num_groups, group_size))  # varying as `turns` do
    row, column = zeros + jnp.indices((num_groups, group_size), jnp.uint32)
    if num_groups > 1:
        (row, column), _ = jax.lax.scan(rotate, (row, column), turns)
    return (row * group_size + column).astype(jnp.int32)


def spread_evenly(groups: jax.Array, chosen: jax.Array) -> jax.Array:
    """Deal `groups` again, so that the indices where `chosen` is true split evenly among them."""
    indices = groups.ravel()
    return indices[chosen_first(chosen[indices])].reshape(groups.shape[::-1]).T


def chosen_first(chosen: jax.Array) -> jax.Array:
    """The indices where `chosen` is true, and then the others, each in rising order.

    >>> chosen_first(jnp.array([False, True, False, True])).tolist()
    [1, 3, 0, 2]
    """
    indices, count = jnp.arange(len(chosen), dtype=jnp.int32), jnp.cumsum(chosen, dtype=jnp.int32)
    places = jnp.where(chosen, count - 1, count[-1] + indices - count)
    return jnp.zeros_like(indices).at[places].set(indices, unique_indices=True)


def _wrap(x: jax.Array, size: int) -> jax.Array:
    """`x % size`, for `x` below `2 * size`."""
    return jnp.where(x >= size, x - size, x)
