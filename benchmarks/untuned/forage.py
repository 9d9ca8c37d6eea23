"""A small task with an image."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from benchmarks.untuned.applied import Problem, Step

_MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class Forage(Problem):
    """Walk to the food on a grid of 6 by 6. Once it is eaten, there is new food elsewhere."""

    observation_space, action_space = spaces.Box(0, 1, (6, 6, 2)), spaces.Discrete(4)
    max_episode_steps = 40

    def observe(self, state: dict[str, Any]) -> Any:
        cells = np.indices((6, 6)).transpose(1, 2, 0)
        return 1.0 * jnp.stack(
            [(cells == state[x][None, None]).all(-1) for x in ("at", "food")], -1
        )

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        at, food = jax.random.randint(key, (2, 2), 0, 6)
        return self.started(at=at, food=food)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        at = jnp.clip(state["at"] + jnp.asarray(_MOVES)[action], 0, 5)
        eats = (at == state["food"]).all()
        food = jnp.where(eats, jax.random.randint(key, (2,), 0, 6), state["food"])
        return self.stepped(1.0 * eats, {"at": at, "food": food})
