"""Reading the entries that a user names out of an environment's `info`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jppo.core.names import unknown
from jppo.core.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.base import Env


def read_info(info: PyTree, names: Sequence[str]) -> dict[str, jax.Array]:
    """For B environments, each named entry as `[B]`: the mean over any axes of its own."""
    entries = {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(info)
    }
    for name in names:
        if name not in entries:
            raise unknown("entry in info_keys", name, entries)
    flat = {name: entries[name].reshape(len(entries[name]), -1) for name in names}
    return {name: x.astype(float_dtype()).mean(axis=1) for name, x in flat.items()}


def numeric(info: PyTree) -> PyTree:
    """`info` without the entries that JAX can't hold, such as text."""

    def keep(x: object) -> jax.Array | None:
        try:
            return jnp.asarray(x)
        except (TypeError, ValueError):
            return None

    return jax.tree.map(keep, info)


def check_info(env: Env, names: Sequence[str]) -> None:
    """Raise if `env` does not give each of `names`."""

    def info_of(key: jax.Array) -> PyTree:
        _, state = env.reset(key, env.params)
        return env.step(key, state, spaces.example(env.action_space), env.params).info

    if names and not env.is_detached:
        jax.eval_shape(lambda: read_info(jax.vmap(info_of)(jax.random.key(0)[None]), names))
