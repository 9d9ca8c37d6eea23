"""The adapter for Brax, whose contract MuJoCo Playground shares.

Their training wrappers replay one first state and lose the final observation, so jppo steps the
raw environment. Its `done` is a termination, or with `info["time_out"]` a time limit.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.core.errors import InputError
from jppo.core.types import PyTree
from jppo.envs.base import Env, Step
from jppo.envs.spaces import Box, privileged_keys
from jppo.envs.suites.parts import count, plain_env, refuse_kwargs, with_time_limit

_TIMING = {"episode_length": 1000, "action_repeat": 1}  # the defaults of `brax.envs.create`
_TRAINING_WRAPPERS = ("brax.envs.wrappers.training", "mujoco_playground._src.wrapper")
OLD_JAX = "its code calls jnp.clip with a_min=, which this version of JAX no longer has"
# These set `time_out` when their pole falls, which is no time limit.
_FALSE_TIME_OUTS = (
    "brax.envs.inverted_pendulum",
    "mujoco_playground._src.dm_control_suite.cartpole",
)


def names() -> list[str]:
    from brax import envs

    return sorted(envs._envs)


def obstacle(name: str) -> str | None:
    return OLD_JAX if name == "swimmer" else None


def makers(name: str) -> tuple[Any, ...]:
    from brax import envs

    return (envs._envs[name],)


def by_name(name: str, kwargs: Mapping[str, Any]) -> Env:
    from brax import envs

    env = envs.get_environment(name, **{k: v for k, v in kwargs.items() if k not in _TIMING})
    return adapt_physics(
        f"brax/{name}", env, _TIMING, {k: kwargs[k] for k in kwargs if k in _TIMING}
    )


def adapt(env: Any, kwargs: Mapping[str, Any]) -> Env:
    return adapt_physics(type(env.unwrapped).__name__, env, _TIMING, kwargs)


def adapt_physics(name: str, env: Any, timing: Mapping[str, Any], kwargs: Mapping[str, Any]) -> Env:
    """`timing` is the task's own `episode_length` and `action_repeat`, under `kwargs`."""
    refuse_kwargs(kwargs, *_TIMING)
    env, wrapped_timing = _unwrap(env)
    timing = {**timing, **wrapped_timing, **kwargs}
    length, repeat = (count(key, timing[key]) for key in _TIMING)
    has_time_outs = type(env.unwrapped).step.__module__ not in _FALSE_TIME_OUTS

    def reset(key: jax.Array) -> tuple[PyTree, PyTree]:
        state = env.reset(key)
        return state.obs, state

    def step(key: jax.Array, state: Any, action: jax.Array) -> Step:
        def once(state: Any, _: None) -> tuple[Any, PyTree]:
            state = env.step(state, action)
            time_out = state.info.get("time_out", False) if has_time_outs else False
            has_failed = jnp.logical_and(state.done, jnp.logical_not(time_out))
            return state, (state.reward, state.done, has_failed)

        state, outcomes = once(state, None)
        if repeat > 1:
            state, later = jax.lax.scan(once, state, length=repeat - 1)
            outcomes = jax.tree.map(jnp.append, outcomes, later)
        rewards, ends, failures = map(jnp.asarray, outcomes)
        return Step(
            obs=state.obs,
            state=state,
            reward=rewards.sum(),
            terminated=failures.any(),
            truncated=ends.any() & ~failures.any(),
            info=state.metrics,
        )

    actions = Box(-1.0, 1.0, (env.action_size,), np.dtype(np.float32))
    adapted = plain_env(name, reset, step, actions, steps_per_reset=8)
    adapted = adapted.replace(privileged=privileged_keys(adapted.observation_space))
    return with_time_limit(adapted, math.ceil(length / repeat))


def _unwrap(env: Any) -> tuple[Any, dict[str, Any]]:
    """`env` without the suite's training wrappers, and the timing that they were given."""
    timing: dict[str, Any] = {}
    while type(env).__module__ in _TRAINING_WRAPPERS:
        if "Randomization" in type(env).__name__:
            raise InputError(
                f"jppo batches environments itself, so leave {type(env).__name__} out."
            )
        timing |= {key: vars(env)[key] for key in _TIMING if key in vars(env)}
        env = env.env
    inner = env
    while (inner := vars(inner).get("env")) is not None:
        if type(inner).__module__ in _TRAINING_WRAPPERS:
            raise InputError(
                f"{type(env).__name__} wraps {type(inner).__name__}, but jppo does the resets, the "
                "time limit and the batching itself. Wrap the raw environment instead."
            )
    return env, timing
