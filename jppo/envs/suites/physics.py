"""What Brax and MuJoCo Playground share: their contract, and a model that holds the parameters.

Their training wrappers replay one first state and lose the final observation, so jppo steps the
raw environment. Its `done` is a termination, or with `info["time_out"]` a time limit.
"""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.core.errors import InputError
from jppo.core.footprint import count_operations
from jppo.core.types import PyTree
from jppo.envs.base import Env, Step
from jppo.envs.spaces import Box, privileged_keys
from jppo.envs.suites import scenes
from jppo.envs.suites.parts import count, refuse_kwargs, unbounded_like, with_time_limit

TIMING = {"episode_length": 1000, "action_repeat": 1}  # the defaults of `brax.envs.create`
OLD_JAX = "its code calls jnp.clip with a_min=, which this version of JAX no longer has"
_TRAINING_WRAPPERS = ("brax.envs.wrappers.training", "mujoco_playground._src.wrapper")
# These set `time_out` when their pole falls, which is no time limit.
_FALSE_TIME_OUTS = (
    "brax.envs.inverted_pendulum",
    "mujoco_playground._src.dm_control_suite.cartpole",
)


def adapt_physics(
    name: str,
    env: Any,
    timing: Mapping[str, Any],
    kwargs: Mapping[str, Any],
    *,
    model_attribute: str,
    mj_model: Any,
    wrapper: Callable[[Any], Any] | None = None,
    reward_names: Collection[str] = (),
) -> Env:
    """`env` with its physics model as the parameters.

    Args:
        timing: The task's own `episode_length` and `action_repeat`, under `kwargs`.
        model_attribute: Where the unwrapped environment keeps that model.
        mj_model: MuJoCo's own model, to draw with, if there is one.
        wrapper: Goes around `env`, once the suite's training wrappers are off.
        reward_names: The metrics that are terms of the reward, besides those called so.
    """
    refuse_kwargs(kwargs, *TIMING)
    env, wrapped_timing = _unwrap(env)
    timing, core = {**timing, **wrapped_timing, **kwargs}, env.unwrapped
    env = wrapper(env) if wrapper else env
    length, repeat = (count(key, timing[key]) for key in TIMING)
    has_time_outs = type(core).step.__module__ not in _FALSE_TIME_OUTS

    def terms_of(state: Any) -> dict[str, Any]:
        return {k: x for k, x in state.metrics.items() if "reward" in k or k in reward_names}

    def raw_reset(key: jax.Array) -> tuple[PyTree, PyTree]:
        state = env.reset(key)
        return state.obs, state

    def raw_step(state: Any, action: jax.Array) -> Step:
        def once(state: Any, _: None) -> tuple[Any, PyTree]:
            state = env.step(state, action)
            time_out = state.info.get("time_out", False) if has_time_outs else False
            has_failed = jnp.logical_and(state.done, jnp.logical_not(time_out))
            return state, (state.reward, terms_of(state), state.done, has_failed)

        state, first = once(state, None)
        outcomes = jax.tree.map(lambda x: jnp.asarray(x)[None], first)
        if repeat > 1:
            state, later = jax.lax.scan(once, state, length=repeat - 1)
            outcomes = jax.tree.map(lambda *x: jnp.concatenate(x), outcomes, later)
        reward, terms, ends, failures = jax.tree.map(lambda x: x.sum(axis=0), outcomes)
        return Step(
            obs=state.obs,
            state=state,
            reward=reward,
            terminated=failures > 0,
            truncated=(ends > 0) & (failures == 0),
            info={**state.metrics, **terms},
        )

    nominal = getattr(core, model_attribute, None)
    reset, step = (_taking_model(f, core, model_attribute) for f in (raw_reset, raw_step))
    key, action = jax.random.key_data(jax.random.key(0)), np.zeros(env.action_size, np.float32)
    resetting, (obs, state) = jax.make_jaxpr(lambda: reset(nominal, key), return_shape=True)()
    stepping, first = jax.make_jaxpr(lambda x: step(nominal, x, action), return_shape=True)(state)
    reset_cost = count_operations(resetting.jaxpr) / count_operations(stepping.jaxpr)

    limit, seconds = math.ceil(length / repeat), float(getattr(core, "dt", 0)) * repeat
    observations, actions = unbounded_like(obs), Box(-1.0, 1.0, action.shape, action.dtype)
    adapted = Env(
        name=name,
        observation_space=observations,
        action_space=actions,
        action_space_for=lambda _: actions,
        reset=lambda key, model: reset(model, jax.random.key_data(key)),
        step=lambda key, state, action, model: step(model, state, action),
        params=nominal,
        steps_per_reset=steps_per_reset(reset_cost, limit),
        privileged=privileged_keys(observations),
        reward_terms=tuple(k for k, x in terms_of(first.state).items() if hasattr(x, "shape")),
        draw=mj_model and (lambda states, _: scenes.draw(mj_model, states)),
        uses_opengl=mj_model is not None,
        steps_per_second=1 / seconds if seconds else None,
    )
    return with_time_limit(adapted, limit)


def steps_per_reset(reset_cost: float, limit: int) -> int:
    """For how many steps the pool has one first state, if a reset costs `reset_cost` steps.

    The pool may cost an eighth of the steps, and expects no episode to be shorter than 4 steps or
    1/128 of the time `limit`. Whatever it costs, it has enough for episodes that reach the limit.

    >>> steps_per_reset(0.3, 1000), steps_per_reset(25, 300), steps_per_reset(25, 10)
    (8, 200, 10)
    """
    return min(limit, math.ceil(max(8 * reset_cost, limit / 128, 4)))


def _taking_model(function: Callable[..., Any], core: Any, attribute: str) -> Callable[..., Any]:
    """`function(*args)` as `(model, *args)`. The suites read their model from the environment."""
    nominal, traced_once = jax.tree.leaves(getattr(core, attribute, None)), jax.jit(function)

    def call(model: PyTree, *args: Any) -> Any:
        if all(map(operator.is_, jax.tree.leaves(model), nominal)):
            return traced_once(*args)
        before = getattr(core, attribute)
        setattr(core, attribute, model)
        try:  # on a copy, since the environments write into the dicts of their state
            return function(*jax.tree.map(lambda x: x, args))
        finally:
            setattr(core, attribute, before)

    return call


def _unwrap(env: Any) -> tuple[Any, dict[str, Any]]:
    """`env` without the suite's training wrappers, and the timing that they were given."""
    timing: dict[str, Any] = {}
    while type(env).__module__ in _TRAINING_WRAPPERS:
        if "Randomization" in type(env).__name__:
            raise InputError(
                f"jppo batches environments itself, so leave {type(env).__name__} out, and give "
                "its randomization_fn as randomize=."
            )
        timing |= {key: vars(env)[key] for key in TIMING if key in vars(env)}
        env = env.env
    inner = env
    while (inner := vars(inner).get("env")) is not None:
        if type(inner).__module__ in _TRAINING_WRAPPERS:
            raise InputError(
                f"{type(env).__name__} wraps {type(inner).__name__}, but jppo does the resets, the "
                "time limit and the batching itself. Wrap the raw environment instead."
            )
    return env, timing
