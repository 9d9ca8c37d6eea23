"""The random numbers of a rollout.

On a CPU every split and every draw is a loop of its own, which takes long to compile, and inside
the scan over steps also to run. So each environment draws all that it needs at once.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.types import PyTree
from jppo.envs.base import RESETS_ITSELF, Env
from jppo.math.collectives import anywhere
from jppo.math.randomness import as_key, split_data
from jppo.math.trees import select, split_leading, take
from jppo.policy.model import Model

# Up to this many bytes for each step, holding a value for all steps beats handling it in the scan.
_SMALL = 256
# `(row, used, restarts, last) -> (obs, state)`, from one step's row of the scanned values, each
# environment's restarts so far in the rollout, whether it restarts now, and its last state.
GetReset = Callable[[PyTree, jax.Array, jax.Array, PyTree], PyTree]


class Draws(NamedTuple):
    """The data of each environment's `next_key`, and the rest as `[T, B, ...]`.

    `get_noise` turns one step of `noises` into the randomness of its actions, one for each column.
    """

    next_key: jax.Array
    step_keys: jax.Array
    reset_keys: jax.Array
    noises: PyTree
    get_noise: Callable[[PyTree], PyTree]


def is_small(tree: PyTree) -> bool:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) <= _SMALL


def draw_rollout(model: Model, key_data: jax.Array, num_steps: int) -> Draws:
    """From each environment's own key. Large noise is left as a key, and drawn in its step."""
    is_ready, actors = 4 * model.noise_size <= _SMALL, math.prod(model.env.actors)
    each = 2 + actors * (math.ceil(model.noise_size / 2) if is_ready else 1)
    data = jax.vmap(lambda key: split_data(key, 1 + num_steps * each))(as_key(key_data))
    steps = data[:, 1:].reshape(len(data), num_steps, 2 * each).swapaxes(0, 1)
    first = data[:, 0], as_key(steps[..., :2]), as_key(steps[..., 2:4])
    bits = steps[..., 4:].reshape(num_steps, len(data) * actors, -1)
    if not is_ready:
        return Draws(*first, as_key(bits), jax.vmap(model.draw_noise))
    return Draws(*first, model.as_noise(bits[..., : model.noise_size]), lambda noise: noise)


def draw_resets(
    env_at: Callable[[Any], Env], keys: jax.Array, env_params: PyTree
) -> tuple[PyTree, GetReset]:
    """What to scan over for fresh first states, and how to get those of one step.

    Each of the `[T, B]` keys gives at most one episode its first observation and state, in the
    environment `env_at` its column.
    """
    rows, draw = _first_states(env_at, keys, env_params)
    if (carry_over := env_at(0).carry_over) is None:
        return rows, lambda row, used, restarts, last: draw(row, used, restarts)

    def get_reset(row: PyTree, used: jax.Array, restarts: jax.Array, last: PyTree) -> PyTree:
        obs, state = draw(row, used, restarts)
        return obs, jax.vmap(carry_over)(last, state)

    return rows, get_reset


def _first_states(
    env_at: Callable[[Any], Env], keys: jax.Array, env_params: PyTree
) -> tuple[PyTree, Callable[[PyTree, jax.Array, jax.Array], PyTree]]:
    env, envs = env_at(0), keys.shape[1]
    one = jax.jit(lambda key, i: env_at(i).reset(key, env_params))  # so that it is traced only once

    def reset(keys: jax.Array) -> PyTree:
        return jax.vmap(one)(keys.ravel(), jnp.arange(keys.size, dtype=jnp.int32) % envs)

    is_cheap = env.steps_per_reset in (None, RESETS_ITSELF)
    if is_cheap and is_small(one.eval_shape(keys[0, 0], np.int32(0))):
        return split_leading(reset(keys), len(keys)), lambda row, *_: row
    if env.steps_per_reset is None:
        return keys, lambda row, *_: reset(row)

    # An environment's n-th restart has its n-th key, whether or not the pool reaches that far.
    size = math.ceil(len(keys) / env.steps_per_reset)
    pool = reset(keys[:size])
    shortest = env.shortest_episode(env_params) if env.shortest_episode else 1

    def from_pool(row: None, used: jax.Array, restarts: jax.Array) -> PyTree:
        pooled = take(pool, jnp.minimum(used, size - 1) * envs + jnp.arange(envs))
        if size * shortest >= len(keys):
            return pooled

        def with_fresh() -> PyTree:
            return select(used >= size, reset(keys[used, jnp.arange(envs)]), pooled)

        return jax.lax.cond(anywhere(restarts & (used >= size)), with_fresh, lambda: pooled)

    return None, from_pool
