"""The boundary: absorb an environment's harmless quirks, and refuse what contradicts its spaces.

Everything is found by tracing shapes, so nothing is compiled.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.core.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.base import Env, Step
from jppo.envs.info import numeric


def conform(env: Env) -> Env:
    """`env`, with outputs of exactly its spaces' structure and shapes, and with stable dtypes."""
    try:
        _check_action_space(env.action_space)
        observation_space, state_like = _probe(env)
    except ValueError as error:
        raise ValueError(f"Environment {env.name}: {error}") from error

    def fit_obs(obs: PyTree) -> PyTree:
        return _cast(_arrange(obs, env.observation_space), spaces.example(observation_space))

    def reset(key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = env.reset(key, params)
        return fit_obs(obs), _cast(state, state_like)

    def step(key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Step:
        raw = env.step(key, state, action, params)
        return raw.replace(
            obs=fit_obs(raw.obs),
            reset_obs=None if raw.reset_obs is None else fit_obs(raw.reset_obs),
            state=_cast(raw.state, state_like),
            info=numeric(raw.info),
            reward=jnp.reshape(raw.reward, ()).astype(float_dtype()),
            terminated=jnp.reshape(raw.terminated, ()).astype(bool),
            truncated=jnp.reshape(raw.truncated, ()).astype(bool),
        )

    return dataclasses.replace(env, reset=reset, step=step, observation_space=observation_space)


def _check_action_space(space: PyTree) -> None:
    if not jax.tree.leaves(space):
        raise ValueError("its action space is empty.")
    for leaf in jax.tree.leaves(space):
        match leaf:
            case spaces.Box() if not jnp.issubdtype(leaf.dtype, jnp.floating):
                raise ValueError(
                    f"its actions are a Box of {leaf.dtype}. Declare a float dtype, or declare "
                    "whole numbers as Discrete, MultiDiscrete or MultiBinary."
                )
            case spaces.Box() if not np.all(np.asarray(leaf.low) <= np.asarray(leaf.high)):
                raise ValueError(f"its action bounds {leaf.low} and {leaf.high} are not in order.")
            case spaces.Discrete(n=0):
                raise ValueError("its action space Discrete(0) has no action.")


def _probe(env: Env) -> tuple[PyTree, PyTree]:
    """The observation space with the dtypes that really occur, and the state's shapes."""

    def transition() -> tuple[list[PyTree], PyTree]:
        key, action = jax.random.key(0), spaces.example(env.action_space)
        obs, state = env.reset(key, env.params)
        observations = [_arrange(obs, env.observation_space, "observation from reset")]
        # A dtype can take a second step to settle: a position may start as the integer 0 and
        # turn into a float only after its velocity has.
        for _ in range(2):
            state = jax.tree.map(jnp.asarray, state)
            step = env.step(key, state, action, env.params)
            for name in ("reward", "terminated", "truncated"):
                _check_scalar(name, getattr(step, name))
            observations.append(_arrange(step.obs, env.observation_space, "observation from step"))
            state = _widen(state, step.state)
        return observations, state

    def with_real_dtype(leaf: spaces.Leaf, *seen: jax.ShapeDtypeStruct) -> spaces.Leaf:
        if not isinstance(leaf, spaces.Box):
            return leaf
        return dataclasses.replace(leaf, dtype=jnp.result_type(*(x.dtype for x in seen)))

    observations, state_like = jax.eval_shape(transition)
    return jax.tree.map(with_real_dtype, env.observation_space, *observations), state_like


def _check_scalar(name: str, value: Any) -> None:
    shapes = [jnp.shape(x) for x in jax.tree.leaves(value)]
    if isinstance(value, Mapping) or len(shapes) != 1 or math.prod(shapes[0]) != 1:
        found = jax.tree.map(jnp.shape, value)
        raise ValueError(f"its {name} has shape {found}, but must be one number for each step.")


def _widen(before: PyTree, after: PyTree) -> PyTree:
    """`after` in the shapes of `before`, and in dtypes that hold both."""
    if len({jax.tree.structure(before), jax.tree.structure(after)}) > 1:
        raise ValueError(
            f"its state is {jax.tree.structure(before)} after reset, but "
            f"{jax.tree.structure(after)} after a step. They must be the same."
        )

    def widen(path: Any, old: jax.Array, new: Any) -> jax.Array:
        new = jnp.asarray(new)
        if not _same_layout(old.shape, new.shape):
            raise ValueError(
                f"its state{jax.tree_util.keystr(path)} has shape {old.shape} after reset, but "
                f"{new.shape} after a step. They must be the same."
            )
        if old.dtype != new.dtype:
            new = new.astype(jnp.result_type(old, new))
        return new.reshape(old.shape)

    return jax.tree.map_with_path(widen, before, after)


def _arrange(value: Any, space: PyTree, where: str = "observation") -> PyTree:
    """`value` in the containers and shapes of `space`."""
    if isinstance(space, dict):
        parts = _named_parts(value)
        if parts is None or set(parts) != set(space):
            found = f"the keys {list(parts)}" if parts else f"the type {type(value).__name__}"
            raise ValueError(f"its {where} has {found}, but its space has the keys {list(space)}.")
        return {name: _arrange(parts[name], space[name], f"{where}[{name!r}]") for name in space}
    if isinstance(space, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space):
            raise ValueError(f"its {where} is not the tuple of {len(space)} that its space says.")
        return tuple(_arrange(value[i], part, f"{where}[{i}]") for i, part in enumerate(space))
    if _named_parts(value) is not None:
        raise ValueError(f"its {where} is a {type(value).__name__}, but its space is one array.")

    array = jnp.asarray(value)
    if not _same_layout(array.shape, space.shape):
        raise ValueError(f"its {where} has shape {array.shape}, but its space says {space.shape}.")
    is_index = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    if is_index and jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(
            f"its {where} is {array.dtype}, but its space is {type(space).__name__}. "
            "Return integers, or declare a Box."
        )
    return array.reshape(space.shape)


def _named_parts(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else None


def _same_layout(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether the shapes differ only by axes of length 1, or by one of them being flattened."""
    a, b = (tuple(n for n in shape if n != 1) for shape in (a, b))
    return a == b or (math.prod(a) == math.prod(b) and min(len(a), len(b)) == 1)


def _cast(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype).reshape(y.shape), tree, like)
