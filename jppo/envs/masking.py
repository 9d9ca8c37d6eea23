"""A mask that a JAX environment gives beside its observation becomes a part of that."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jppo.base.errors import InputError
from jppo.base.signatures import accepts
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.arrange import as_containers
from jppo.envs.base import Env, Step
from jppo.envs.masks import MaskForm, can_mask, has_mask, mask_in, with_mask
from jppo.envs.spaces import ACTION_MASK
from jppo.math.trees import select


def method_of(env: Any) -> Callable[[PyTree, PyTree], Any] | None:
    """The method `action_masks` of a JAX environment, as a function of `(state, params)`."""
    if not callable(method := getattr(env, "action_masks", None)):
        return None
    count = next((n for n in (2, 1, 0) if accepts(method, n)), None)
    if count is None:
        raise InputError(f"The action_masks of {type(env).__name__} must take the state.")

    def call(state: PyTree, params: PyTree) -> Any:
        layer = env
        while layer is not getattr(method, "__self__", layer):  # a gymnax wrapper has forwarded it
            layer = vars(layer).get("_env", method.__self__)
            state = getattr(state, "env_state", state)
        return method(*(state, params)[:count])

    return call


def masked(
    env: Env, of_state: Callable[[PyTree, PyTree], Any] | None = None, *, by_agent: bool = False
) -> Env:
    """A JAX `env` whose observation holds its mask, if it gives one beside it.

    That is `of_state(state, params)`, or else the mask in the info of the step that led to the
    observation. A reset has no info, so every first action is then legal. With `by_agent`, the
    spaces, the observations and the masks are dicts by agent.
    """

    def each(value: Any) -> Mapping[Any, Any]:
        return value if by_agent else {None: value}

    observed, actions = each(env.observation_space), each(env.action_space)
    if observed.keys() != actions.keys():  # it can't be stepped, and its team will say why
        return env
    names = [a for a in observed if can_mask(actions[a]) and not has_mask(observed[a])]
    forms: dict[Any, MaskForm] = {}

    def masks(state: PyTree, info: Any, params: PyTree) -> dict[Any, Any]:
        try:
            given = of_state and of_state(state, params)
        except NotImplementedError:  # a stub
            given = None
        given = mask_in(info) if given is None else given
        if not by_agent or (given is not None and not isinstance(given, Mapping)):
            return dict.fromkeys(names, given)
        if given is None and isinstance(info, Mapping):
            return {a: mask_in(info.get(a)) for a in names}
        if given and not given.keys() & observed.keys():
            raise InputError(f"its masks must be a dict by agent; got the keys {list(given)}.")
        return {a: (given or {}).get(a) for a in names}

    def find_forms() -> None:
        _, state = env.reset(key := jax.random.key(0), env.params)
        state, action = jax.tree.map(jnp.asarray, state), spaces.example(env.action_space)
        step = env.step(key, state, action, env.params)
        for a, mask in masks(step.state, step.info, env.params).items():
            if mask is not None:
                forms[a] = MaskForm.of(actions[a], mask, jnp)

    def join(values: Any, parts: Mapping[Any, Any]) -> Any:
        def join_one(a: Any, x: Any) -> Any:
            is_dict = isinstance(observed[a], dict) and x is not observed[a]
            return with_mask(as_containers(x) if is_dict else x, parts[a])

        joined = {a: join_one(a, x) if a in parts else x for a, x in each(values).items()}
        return joined if by_agent else joined[None]

    def observe(obs: PyTree, state: PyTree, info: Any, params: PyTree) -> PyTree:
        found = masks(state, info, params)
        return join(obs, {a: form.read(found[a], jnp) for a, form in forms.items()})

    def reset(key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = env.reset(key, params)
        return observe(obs, state, None, params), state

    def step(key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Step:
        raw = env.step(key, state, action, params)
        obs = observe(raw.obs, raw.state, raw.info, params)
        if raw.reset_obs is None:
            return raw.replace(obs=obs)
        first = observe(raw.reset_obs, raw.state, None, params)
        ended = jnp.logical_or(raw.terminated, raw.truncated).any()
        mask = select(ended, first[ACTION_MASK], obs[ACTION_MASK])
        return raw.replace(obs=obs, reset_obs=first | {ACTION_MASK: mask})

    try:
        if names:
            jax.eval_shape(find_forms)
    except InputError as error:
        raise InputError(f"Environment {env.name}: {error}") from error
    if not forms:
        return env
    space = join(env.observation_space, {a: form.space for a, form in forms.items()})
    return env.replace(reset=reset, step=step, observation_space=space, adds_mask=True)
