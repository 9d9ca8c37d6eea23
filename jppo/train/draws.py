"""The random numbers of a rollout.

On a CPU every split and every draw is a loop of its own, which takes long to compile, and inside
the scan over steps also to run. So each environment draws all that it needs at once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jppo.agent.model import Model
from jppo.core.keys import as_key
from jppo.core.threefry import split_data
from jppo.core.trees import split_leading, take
from jppo.core.types import PyTree
from jppo.envs.base import Env

# Up to this many bytes for each step, holding a value for all steps beats handling it in the scan.
_SMALL = 256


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
    env: Env, keys: jax.Array, env_params: PyTree
) -> tuple[PyTree, Callable[[PyTree, jax.Array], PyTree]]:
    """What to scan over for fresh first states, and how to get those of one step.

    The function takes one step's row of the scanned values, and how many resets each environment
    has used in this rollout. Where resets are costly, each environment has a pool of first states,
    and repeats one only once the pool is used up.
    """
    reset = jax.jit(lambda key: env.reset(key, env_params))  # so that it is traced only once
    if env.steps_per_reset is not None:
        size, envs = math.ceil(len(keys) / env.steps_per_reset), keys.shape[1]
        pool = jax.vmap(reset)(keys[:size].ravel())
        return None, lambda row, used: take(pool, used % size * envs + jnp.arange(envs))
    if is_small(reset.eval_shape(keys[0, 0])):
        return split_leading(jax.vmap(reset)(keys.ravel()), len(keys)), lambda row, used: row
    return keys, lambda row, used: jax.vmap(reset)(row)
