"""The adapter for gymnax. Importing gymnax starts a JAX backend, so that happens on use."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.optional import postponed, require
from jppo.base.types import PyTree
from jppo.envs import masking, parameters, spaces
from jppo.envs.base import RESETS_ITSELF, Env, Step
from jppo.envs.suites.parts import DOWNLOAD, override, pixels_of
from jppo.math.randomness import unrolled
from jppo.math.trees import select

# These report the end of their task as a truncation.
_FINITE_HORIZON = {
    "BernoulliBandit-misc",
    "DiscountingChain-bsuite",
    "GaussianBandit-misc",
    "MetaMaze-misc",
    "PointRobot-misc",
}
# Under their default parameters, no game of these ends sooner. In Seaquest, two moves can end one.
_SHORTEST_MINATAR, _NEVER_SHORTER = 5, ("asterix", "breakout", "freeway", "space_invaders")
_VISUALIZED = {
    *("Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"),
    *("Catch-bsuite", "FourRooms-misc", "MetaMaze-misc", "PointRobot-misc", "Pong-misc"),
}
_DEEP_SEA = "gymnax.environments.bsuite.deep_sea"
_REQUIRED = ("default_params", "reset", "step", "observation_space", "action_space")


def names() -> list[str]:
    return sorted(_imported().registered_envs)


def obstacle(name: str) -> str | None:
    return DOWNLOAD if name == "MNISTBandit-bsuite" else None


def makers(name: str) -> tuple[Any, ...]:
    return tuple(filter(None, [_imported().registration._registry.get(name)]))


def by_name(name: str, kwargs: Mapping[str, Any]) -> Env:
    """A registered environment. Each of `kwargs` sets a parameter or goes to the constructor."""
    accepted = inspect.signature(*makers(name)).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    arguments = {k: v for k, v in kwargs.items() if takes_any or k in accepted}
    env, _ = _imported().make(name, **arguments)
    rest = {k: v for k, v in kwargs.items() if k not in arguments}
    adapted = adapt(env, rest, other_names=tuple(accepted))
    if not type(env).__module__.startswith("gymnax."):  # a user's own might store its key
        return adapted
    amounts = parameters.named(adapted.params).items()  # a whole number may set a shape
    defaults = parameters.named(env.default_params)
    parameters.refuse_unread(
        adapted, {k: x for k, x in amounts if k in rest and isinstance(defaults[k], float)}
    )
    return adapted.replace(
        reset=lambda key, *args: adapted.reset(unrolled(key), *args),
        step=lambda key, *args: adapted.step(unrolled(key), *args),
    )


def adapt(env: Any, kwargs: Mapping[str, Any], other_names: tuple[str, ...] = ()) -> Env:
    """A gymnax `Environment`, or a wrapper around one. `kwargs` set its parameters."""
    if absent := [name for name in _REQUIRED if not hasattr(env, name)]:
        raise InputError(
            f"{env!r} looks like a gymnax environment, but has no {', '.join(absent)}."
        )
    name = str(getattr(env, "name", type(env).__name__))
    params = override(env.default_params, kwargs, other_names)
    _refuse_old_api(env, name, params)
    # DeepSea has a `step` of its own only to keep two totals over its resets.
    is_deep_sea = type(env).__module__ == _DEEP_SEA and "step" not in vars(env)
    is_raw = (is_deep_sea or _inherits(env, "step")) and _inherits(env, "reset")

    def raw_step(key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Step:
        obs, state, reward, terminated, info = env.step_env(key, state, action, params)
        truncated = env.is_truncated(state, params)
        return Step(
            obs=obs,
            state=state,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            info=info,
        )

    # A wrapper forwards `step_env` to what it wraps, so calling that would bypass the wrapper.
    def own_step(key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Step:
        try:
            outputs = env.step(key, state, action, params)
        except ValueError as error:
            if "too many values to unpack (expected 5" not in str(error):
                raise
            raise InputError(
                "a wrapper unpacks the five values of gymnax 0 from a step. In gymnax 1 there are "
                "six: (obs, state, reward, terminated, truncated, info). Unpack and return those."
            ) from error
        if len(outputs) != 6 or "final_observation" not in outputs[-1]:
            raise InputError(
                "its step must return (obs, state, reward, terminated, truncated, info) with "
                "info['final_observation'], as in gymnax 1. The five values of gymnax 0 can't "
                "tell a time limit from a termination."
            )
        obs, state, reward, terminated, truncated, info = outputs
        final = info["final_observation"]
        if jax.tree.map(jax.numpy.shape, final) != jax.tree.map(jax.numpy.shape, obs):
            raise InputError(
                "its info['final_observation'] is not shaped like its observation. A wrapper "
                "that changes observations must change that one in the same way."
            )
        ended = jax.numpy.logical_or(terminated, truncated).any()
        return Step(
            obs=select(ended, final, obs),
            reset_obs=obs,
            state=state,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            info=info,
        )

    shortest = _SHORTEST_MINATAR if name.endswith("-MinAtar") else None
    adapted = Env(
        name=name,
        reset=env.reset_env if is_raw else env.reset,
        step=raw_step if is_raw else own_step,
        observation_space=spaces.from_gym(env.observation_space(params)),
        action_space=spaces.from_gym(env.action_space(params)),
        action_space_for=lambda params: spaces.from_gym(env.action_space(params)),
        params=params,
        finite_horizon=name in _FINITE_HORIZON,
        steps_per_reset=shortest if is_raw else RESETS_ITSELF,
        shortest_episode=functools.partial(_shortest_episode, env) if is_raw else None,
        carry_over=_keep_totals if is_raw and is_deep_sea else None,
        render=_renderer(env, name),
    )
    return masking.masked(adapted, method) if (method := masking.method_of(env)) else adapted


def _shortest_episode(env: Any, params: PyTree) -> int:
    """Knowing it saves a check at each step, for which an accelerator would wait for the CPU."""
    games = [f"gymnax.environments.minatar.{game}" for game in _NEVER_SHORTER]
    modules = (getattr(x, "__module__", None) for x in (type(env), env.reset_env, env.step_env))
    is_known = all(isinstance(x, int) for x in jax.tree.leaves(params))
    if not (is_known and all(module in games for module in modules)):
        return 1
    limit = params.max_steps_in_episode
    is_default = params == env.default_params.replace(max_steps_in_episode=limit)
    return min(limit, _SHORTEST_MINATAR) if is_default else 1


def _keep_totals(last: Any, first: Any) -> Any:
    return first.replace(
        total_bad_episodes=last.total_bad_episodes, denoised_return=last.denoised_return
    )


def _imported() -> Any:
    """gymnax imports two libraries only to render, which would be half of a short run's wait."""
    with postponed("seaborn", "matplotlib", "matplotlib.colors", "matplotlib.pyplot"):
        import gymnax
    return gymnax


def _renderer(
    env: Any, name: str
) -> Callable[[Sequence[PyTree], PyTree], Iterator[np.ndarray]] | None:
    """gymnax's visualizer knows its own environments by name. Others may have a `render`."""

    def by_visualizer(states: Sequence[PyTree], params: PyTree) -> Iterator[np.ndarray]:
        from gymnax.visualize import Visualizer, vis_gym
        from matplotlib import pyplot

        if name in vis_gym.SUPPORTED_GYM_ENVS:
            require("pygame", f"Rendering {name}", "render")
            yield from (vis_gym.render_gym_frame(name, state, params) for state in states)
            return
        visualizer = Visualizer(env, params, states)
        visualizer.init()
        for i in range(len(states)):
            visualizer.update(i)
            yield pixels_of(visualizer.fig)
        pyplot.close(visualizer.fig)

    def by_render(states: Sequence[PyTree], params: PyTree) -> Iterator[np.ndarray]:
        from matplotlib import pyplot

        for state in states:
            figure, _ = env.render(state, params)
            yield pixels_of(figure)
            pyplot.close(figure)

    if hasattr(env, "_env"):  # a wrapper has a state of its own
        return None
    if name in _VISUALIZED or name.endswith("-MinAtar"):
        return by_visualizer
    return by_render if hasattr(env, "render") else None


def _inherits(env: Any, method: str) -> bool:
    """Whether `env` has `method` straight from gymnax's base class."""
    from gymnax.environments.environment import Environment

    own = getattr(type(env), method, None)
    return own is getattr(Environment, method) and method not in vars(env)


def _refuse_old_api(env: Any, name: str, params: PyTree) -> None:
    """Environments written for gymnax 0 inherit the new `step`, and then go wrong silently."""
    inner = env
    while hasattr(inner, "_env"):
        inner = inner._env
    if _inherits(inner, "is_terminated") and not _inherits(inner, "is_terminal"):
        raise InputError(
            f"Environment {name} defines is_terminal but not is_terminated, as in gymnax 0, "
            "where a time limit counted as a termination. Rename it to is_terminated, take the "
            "time limit out of it, and set max_steps_in_episode in the parameters."
        )
    if _inherits(inner, "step") and _inherits(inner, "is_truncated"):
        _, state = jax.eval_shape(lambda: inner.reset_env(jax.random.key(0), params))
        if not (hasattr(state, "time") and hasattr(params, "max_steps_in_episode")):
            raise InputError(
                f"Environment {name} has no time limit that gymnax can read. Give its state a "
                "`time` and its parameters a `max_steps_in_episode`, or define is_truncated."
            )
