"""A Playground task on MuJoCo Warp, with states that can be reset one by one.

In Warp's `Data`, all environments share one buffer of contacts, which has no axis of environments.
Each step finds its contacts anew, so the states here leave that buffer out.
"""

import dataclasses
from typing import Any

import jax


class SeparateStates:
    """`env`, whose states hold only what belongs to one environment."""

    def __init__(self, env: Any) -> None:
        from mujoco.mjx.warp.types import DATA_NON_VMAP

        self.env, self.unwrapped, self.action_size = env, env.unwrapped, env.action_size
        with jax.core.eval_context():  # some of the shared arrays are constants of the model
            self._template = jax.device_get(jax.jit(env.reset)(jax.random.PRNGKey(0)).data._impl)
        self._own = [x.name for x in dataclasses.fields(self._template)]
        self._own = [name for name in self._own if name not in DATA_NON_VMAP]

    def reset(self, key: jax.Array) -> Any:
        return self._separate(self.env.reset(key))

    def step(self, state: Any, action: jax.Array) -> Any:
        data = state.data.replace(_impl=self._template.replace(**state.data._impl))
        return self._separate(self.env.step(state.replace(data=data), action))

    def _separate(self, state: Any) -> Any:
        own = {name: getattr(state.data._impl, name) for name in self._own}
        return state.replace(data=state.data.replace(_impl=own))
