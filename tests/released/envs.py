"""The environments of the stored runs. Like a user's, they stay as they were when those ran."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-9.0, 9.0, (2,))


class Relay:
    """Two agents with Boxes of their own sizes. `first` leaves after step 3, `second` after 5."""

    observation_spaces = dict.fromkeys(("first", "second"), VECTOR)
    action_spaces = {"first": spaces.Box(-1, 1, (1,)), "second": spaces.Box(-1, 1, (2,))}  # noqa: RUF012
    max_episode_steps = 5

    def reset(self, key):
        state = jnp.array([0.0, jax.random.uniform(key)])
        return {"first": state, "second": -state}, state

    def step(self, key, state, actions):
        rewards = {name: state[1] * action.sum() for name, action in actions.items()}
        rewards["first"] *= state[0] < 3
        state = state.at[0].add(1)
        terminated = {"first": state[0] >= 3, "second": False}
        return {"first": state, "second": -state}, state, rewards, terminated, False, {}


class Twins:
    """Two agents with the same spaces, who are paid for choosing differently."""

    observation_spaces = dict.fromkeys("ab", VECTOR)
    action_spaces, max_episode_steps = dict.fromkeys("ab", spaces.Discrete(3)), 5

    def reset(self, key):
        state = jax.random.normal(key, (2,))
        return {"a": state, "b": state[::-1]}, state

    def step(self, key, state, actions):
        return *self.reset(key), actions["a"] != actions["b"], False, False, {}


class Stones:
    """Two players take 1 or 2 of up to 6 stones, and whoever takes the last wins."""

    observation_space = spaces.Dict({"stones": VECTOR, "action_mask": spaces.MultiBinary(2)})
    action_space, num_players = spaces.Discrete(2), 2

    def reset(self, key):
        stones = jax.random.randint(key, (), 3, 7)
        return self._observe(stones), (stones, jnp.int32(0))

    def step(self, key, state, action):
        stones, seat = state[0] - 1 - action, state[1]
        rewards = (stones == 0) * jnp.where(jnp.arange(2) == seat, 1, -1)
        return self._observe(stones), (stones, 1 - seat), rewards, stones == 0, False, {}

    def seat_to_move(self, state):
        return state[1]

    def _observe(self, stones):
        seen = jnp.array([stones % 3 - 1, stones - 3], float)
        return {"stones": seen, "action_mask": jnp.array([stones >= 1, stones >= 2])}


class Heater:
    """Its action has bounds far from 1, and costs something."""

    observation_space, action_space, max_episode_steps = VECTOR, spaces.Box(0, 50, (1,)), 5
    default_params = {"loss": 0.1, "target": 1.0}  # noqa: RUF012

    def reset(self, key, params):
        heat = jax.random.uniform(key)
        return jnp.array([heat, params["loss"]]), heat

    def step(self, key, heat, action, params):
        heat = (1 - params["loss"]) * heat + action[0] / 100
        obs, reward = jnp.array([heat, params["loss"]]), -jnp.abs(heat - params["target"])
        return obs, heat, reward, False, False, {"cost": action[0] / 50}


def any_loss(key, params, progress):
    return params | {"loss": jax.random.uniform(key, maxval=0.5)}


class Doors(gymnasium.Env):
    """A Python environment with a mask in its info: one of three doors is locked."""

    observation_space, action_space = VECTOR, spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._show()

    def step(self, action):
        self._steps += 1
        obs, info = self._show()
        return obs, float(action), False, self._steps == 5, info

    def _show(self):
        mask = np.int8(np.arange(3) != self.np_random.integers(3))
        return self.np_random.normal(size=2).astype(np.float32), {"action_mask": mask}
