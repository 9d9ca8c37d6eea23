"""An environment with a legged robot's sizes and almost no cost: 12 damped joints with targets."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments import spaces

JOINTS, STEPS = 12, 200
OBSERVATIONS = spaces.Box(-jnp.inf, jnp.inf, (4 * JOINTS,))
ACTIONS = spaces.Box(-1.0, 1.0, (JOINTS,))


class Robot:
    """In jppo's own protocol. The state is the positions, velocities, targets and last actions."""

    observation_space, action_space, max_episode_steps = OBSERVATIONS, ACTIONS, STEPS

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        target = jax.random.uniform(key, (JOINTS,), minval=-1)
        state = jnp.concatenate([-target, 0.1 * target, target, jnp.roll(target, 1)])
        return state, state

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        position, velocity, target, _ = state.reshape(4, JOINTS)
        velocity = 0.9 * velocity + 0.1 * (action - position)
        state = jnp.concatenate([position + 0.1 * velocity, velocity, target, action])
        return state, state, -jnp.square(position - target).mean(), False, False, {}


class OldGymnaxRobot:
    """The same as Rejax takes it: with five values from a step, and resetting itself."""

    default_params = None

    def observation_space(self, params: None) -> spaces.Box:
        return OBSERVATIONS

    def action_space(self, params: None) -> spaces.Box:
        return ACTIONS

    def reset(self, key: jax.Array, params: None) -> tuple[jax.Array, Any]:
        obs, state = Robot().reset(key)
        return obs, (state, jnp.int32(0))

    def step(self, key: jax.Array, state: Any, action: jax.Array, params: None) -> tuple[Any, ...]:
        obs, after, reward, *_ = Robot().step(key, state[0], action)
        done, stepped = state[1] + 1 >= STEPS, (obs, (after, state[1] + 1))
        obs, state = jax.tree.map(
            lambda a, b: jnp.where(done, a, b), self.reset(key, None), stepped
        )
        return obs, state, reward, done, {}
