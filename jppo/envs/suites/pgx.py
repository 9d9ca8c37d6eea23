"""The adapter for Pgx's one-player games. They have no time limit but `max_episode_steps`."""

from collections.abc import Mapping
from typing import Any

import jax

from jppo.core.types import PyTree
from jppo.envs.base import Env, Step
from jppo.envs.spaces import ACTION_MASK, Discrete
from jppo.envs.suites.parts import (
    SEVERAL_PLAYERS,
    count,
    multi_player,
    plain_env,
    refuse_kwargs,
    with_time_limit,
)

_LIMIT = "max_episode_steps"


def names() -> list[str]:
    import pgx

    return sorted(pgx.available_envs())


def obstacle(name: str) -> str | None:
    return None if name == "2048" or name.startswith("minatar-") else SEVERAL_PLAYERS


def by_name(name: str, kwargs: Mapping[str, Any]) -> Env:
    import pgx

    if name == "bridge_bidding":  # which would first ask for a download
        raise multi_player(f"pgx/{name}", 4)
    env = pgx.make(name)
    if arguments := {k: v for k, v in kwargs.items() if k != _LIMIT}:
        env = type(env)(**arguments)
    return adapt(env, {k: v for k, v in kwargs.items() if k == _LIMIT})


def adapt(env: Any, kwargs: Mapping[str, Any]) -> Env:
    refuse_kwargs(kwargs, _LIMIT)
    name = f"pgx/{env.id}"
    if env.num_players > 1:
        raise multi_player(name, env.num_players)

    def observe(state: Any) -> PyTree:
        return {"observation": state.observation, ACTION_MASK: state.legal_action_mask}

    def reset(key: jax.Array) -> tuple[PyTree, PyTree]:
        state = env.init(key)
        return observe(state), state

    def step(key: jax.Array, state: Any, action: jax.Array) -> Step:
        state = env.step(state, action, key)
        return Step(
            obs=observe(state),
            state=state,
            reward=state.rewards[0],
            terminated=state.terminated,
            truncated=state.truncated,
            info={},
        )

    (choices,) = jax.eval_shape(env.init, jax.random.key(0)).legal_action_mask.shape
    adapted = plain_env(name, reset, step, Discrete(choices), steps_per_reset=4)
    return with_time_limit(adapted, count(_LIMIT, kwargs[_LIMIT]) if _LIMIT in kwargs else None)
