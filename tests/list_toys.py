"""Gymnasium environments whose observations hold lists. It avoids JAX, for worker processes."""

import gymnasium
import numpy as np
from gymnasium import spaces

JOB = spaces.Dict(size=spaces.Box(0, 10, (1,)), kind=spaces.Discrete(3))


class Jobs(gymnasium.Env):
    """Each step shows up to `longest` new jobs. Action i + 1 runs job i, and the largest pays."""

    action_space = spaces.Discrete(5)

    def __init__(self, stack=False, longest=4):
        jobs = spaces.Sequence(JOB, stack=stack)
        self.observation_space = spaces.Dict(jobs=jobs, clock=spaces.Box(0, 3, (1,)))
        self._stack, self._longest = stack, longest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._clock = 0
        return self._draw(), {}

    def step(self, action):
        best = 1 + self._sizes.argmax() if len(self._sizes) else 0
        self._clock += 1
        return self._draw(), float(action == best), False, self._clock == 3, {}

    def action_masks(self):
        return np.arange(5) <= len(self._sizes)

    def _draw(self):
        count = self.np_random.integers(self._longest + 1)
        self._sizes = self.np_random.uniform(4, 6, (count, 1)).astype(np.float32)
        jobs = {"size": self._sizes, "kind": self.np_random.integers(3, size=count)}
        if not self._stack:
            jobs = tuple({name: x[i] for name, x in jobs.items()} for i in range(count))
        return {"jobs": jobs, "clock": np.float32([self._clock])}


class Tokens(gymnasium.Env):
    """The whole observation is a list, and the mask comes beside it."""

    observation_space, action_space = spaces.Sequence(spaces.Discrete(3)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._taken = []
        return (), {"action_mask": np.array([1, 1])}

    def step(self, action):
        self._taken.append(action)
        info = {"action_mask": np.array([1, 0])}
        return self._taken, float(action), len(self._taken) == 3, False, info
