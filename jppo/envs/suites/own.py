"""The adapter for jppo's own small protocol, which `docs/environments.md` states."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jppo.core.errors import InputError
from jppo.core.types import PyTree
from jppo.envs import spaces
from jppo.envs.arrange import unpack
from jppo.envs.base import Env, Step
from jppo.envs.suites.parts import count, refuse_kwargs, with_time_limit

_REQUIRED = ("observation_space", "action_space", "reset", "step")


def adapt(env: Any, kwargs: Mapping[str, Any]) -> Env:
    if absent := [name for name in _REQUIRED if not hasattr(env, name)]:
        raise InputError(
            f"env is of no suite that jppo knows, and has no {', '.join(absent)}; got {env!r}. An "
            "environment of your own needs observation_space, action_space, reset(key) and "
            "step(key, state, action)."
        )
    try:
        inspect.signature(env.step).bind("key", "state", "action")
    except TypeError:
        raise InputError(
            f"The step of {type(env).__name__} does not take (key, state, action). If it keeps its "
            "state itself, Python must step it. Subclass gymnasium.Env, or pass a Gymnasium vector "
            "env, and use jppo.run."
        ) from None
    refuse_kwargs(kwargs, "max_episode_steps")
    limit = kwargs.get("max_episode_steps", getattr(env, "max_episode_steps", None))
    action_space = spaces.from_gym(env.action_space)

    def reset(key: jax.Array, _: None) -> tuple[PyTree, PyTree]:
        return unpack(env.reset(key), "reset", ("obs", "state"))

    def step(key: jax.Array, state: PyTree, action: PyTree, _: None) -> Step:
        names = ("obs", "state", "reward", "terminated", "truncated", "info")
        outputs = unpack(env.step(key, state, action), "step", names)
        return Step(**dict(zip(names, outputs, strict=True)))

    def draw(states: Any, _: None) -> list[np.ndarray]:
        return [np.asarray(env.render(state)) for state in states]

    adapted = Env(
        name=type(env).__name__,
        reset=reset,
        step=step,
        observation_space=spaces.from_gym(env.observation_space),
        action_space=action_space,
        action_space_for=lambda _: action_space,
        params=None,
        draw=draw if hasattr(env, "render") else None,
    )
    return with_time_limit(adapted, None if limit is None else count("max_episode_steps", limit))
