"""The adapter for JaxMARL. It calls `step_env`, since `step` resets by itself."""

import io
import sys
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jppo.core.errors import InputError
from jppo.core.names import unknown
from jppo.core.types import PyTree
from jppo.envs import spaces
from jppo.envs.agents import at_once
from jppo.envs.base import Env, Step
from jppo.envs.spaces import ACTION_MASK, Box, MultiDiscrete
from jppo.envs.suites import jaxmarl_pictures
from jppo.envs.suites.parts import plain_env, refuse_kwargs
from jppo.envs.team import OBSERVATION, WORLD_STATE

_ALL = "__all__"
_RESETS_ITSELF = "its step_env resets by itself, and so loses an episode's final observation"
_SELF_RESETTING = ("MABraxEnv", "CoinGame", "InTheGrid", "InTheGrid_2p", "InTheMatrix")


def names() -> list[str]:
    return sorted(_package().registered_envs)


def obstacle(name: str) -> str | None:
    if name.startswith("JaxRobotarium"):
        return None if _package().environments.SUBMODULE_ENVIRONMENTS else "needs jaxrobotarium"
    if name == "LearnedPolicyEnemySMAX":
        return "needs the enemy's policy, so pass it as an object"
    is_brax = name.startswith(("ant_", "halfcheetah_", "hopper_", "humanoid_", "walker2d_"))
    return _RESETS_ITSELF if is_brax or name.startswith(("storm", "coin_game")) else None


def by_name(name: str, kwargs: Mapping[str, Any]) -> Env:
    """A `layout` of Overcooked, and a `scenario` of SMAX, may be given by its name."""
    if reason := obstacle(name):
        raise InputError(f"Environment jaxmarl/{name} can't be made: {reason}.")
    environments, arguments = _package().environments, dict(kwargs)
    tables = {
        "layout": environments.overcooked_layouts if name == "overcooked" else None,
        "scenario": environments.smax.smax_env.MAP_NAME_TO_SCENARIO if "SMAX" in name else None,
    }
    for argument, table in tables.items():
        if table is not None and isinstance(chosen := arguments.get(argument), str):
            if chosen not in table:
                raise unknown(argument, chosen, table)
            arguments[argument] = table[chosen]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return _adapt(f"jaxmarl/{name}", _package().make(name, **arguments))


def adapt(env: Any, kwargs: Mapping[str, Any]) -> Env:
    refuse_kwargs(kwargs)
    name = type(env).__name__
    if not isinstance(env, _package().environments.MultiAgentEnv):
        raise InputError(
            f"jppo does the resets, the batching and the logging itself. Leave out the {name}."
        )
    if any(cls.__name__ in _SELF_RESETTING for cls in type(env).__mro__):
        raise InputError(f"Environment {name}: {_RESETS_ITSELF}.")
    return _adapt(name, env)


def _package() -> ModuleType:
    """Importing it prints, and sets both streams to the process's first, even in a notebook."""
    quiet = io.StringIO()
    with mock.patch.multiple(sys, stdout=quiet, __stdout__=quiet, stderr=sys.stderr):
        import jaxmarl

    return jaxmarl


def _adapt(name: str, env: Any) -> Env:
    agents = list(env.agents)
    first_obs, first_state = jax.eval_shape(env.reset, jax.random.key_data(jax.random.key(0)))
    masks_of = _masks_of(env, first_state)

    def observe(obs: Any, state: Any) -> dict[Any, PyTree]:
        if masks_of is None:
            return dict(obs)
        masks = masks_of(state)
        return {**obs, **{a: {OBSERVATION: obs[a], ACTION_MASK: masks[a] != 0} for a in agents}}

    def reset(key: jax.Array) -> tuple[PyTree, PyTree]:
        obs, state = env.reset(key)
        return observe(obs, state), state

    def step(key: jax.Array, before: Any, actions: PyTree) -> Step:
        obs, state, rewards, dones, info = env.step_env(key, before, actions)
        unlimited = _without_time_limit(env, key, before, actions, state, dones)
        terminated: PyTree = {a: jnp.logical_or(unlimited[a], unlimited[_ALL]) for a in agents}
        truncated: PyTree = {a: (dones[a] | dones[_ALL]) & ~terminated[a] for a in agents}
        return Step(
            obs=observe(obs, state),
            state=state,
            reward=rewards,
            terminated=terminated,
            truncated=truncated,
            info=info,
        )

    actions = {a: _action_space(env.action_space(a)) for a in agents}
    draw, rate = jaxmarl_pictures.drawing_of(env)
    plain = plain_env(
        name, reset, step, actions, steps_per_reset=8, draw=draw, steps_per_second=rate
    )
    # The declared spaces are often not the real ones. Bytes are counts here, and not pixels.
    own = jax.tree.map(_unscaled, {a: plain.observation_space[a] for a in agents})
    return at_once(
        plain.replace(observation_space={a: own[a] for a in agents}),
        world_state=(lambda _, obs: obs[WORLD_STATE]) if WORLD_STATE in first_obs else None,
    )


def _masks_of(env: Any, state: Any) -> Any:
    """The function from a state to each agent's legal actions, if the environment has one."""
    function = getattr(env, "get_legal_moves", env.get_avail_actions)
    is_discrete = all(hasattr(env.action_space(a), "n") for a in env.agents)
    try:
        return function if is_discrete and jax.eval_shape(function, state) else None
    except NotImplementedError:
        return None


def _without_time_limit(
    env: Any, key: jax.Array, before: Any, actions: PyTree, after: Any, dones: Any
) -> Any:
    """The step's `dones` as they would be if the episode could be longer."""
    if hasattr(env, "num_allies"):  # SMAX, whose step is too costly to take twice
        alive = getattr(after, "state", after).unit_alive
        is_decided = ~alive[: env.num_allies].any() | ~alive[env.num_allies :].any()
        return dones | {_ALL: is_decided}
    if "max_steps" not in vars(env):
        return dones
    longer = object.__new__(type(env))
    vars(longer).update(vars(env), max_steps=env.max_steps + 1)
    return longer.step_env(key, before, actions)[3]  # XLA merges what the two steps share


def _action_space(space: Any) -> PyTree:
    if hasattr(space, "num_categories"):
        return MultiDiscrete(tuple(np.asarray(space.num_categories).tolist()), space.shape)
    return spaces.from_gym(space)


def _unscaled(space: Box) -> Box:
    return Box(0, 1, space.shape, space.dtype) if space.dtype == np.uint8 else space
