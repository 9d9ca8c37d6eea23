"""Gymnasium environments with known answers."""

import gymnasium
import numpy as np
from gymnasium import spaces


class HostWalk(gymnasium.Env):
    """`toys.Walk`, with the bad habits of real ones: float64, one reused array, and wild infos."""

    observation_space, action_space = spaces.Box(-9, 9, (2,), np.float64), spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, *, wild=True, fail_at=None, render_mode=None):
        self._wild, self._fail_at, self.render_mode = wild, fail_at, render_mode
        self._state, self._steps = np.zeros(2), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state[:] = 0
        return self._obs(), {"height": "ground"} if self._wild else {}

    def step(self, action):
        self._steps += 1
        if self._steps == self._fail_at:
            raise OSError("the robot is unplugged")
        self._state += [2 * action - 1, 0.25]
        height = self._state[0]
        info = {"ones": {"sometimes": 1.0}} if height > 0 else {}
        if self._wild:
            info["junk"] = [1, "text", np.zeros(self._steps % 3), {"a": object()}][
                action + self._steps % 3
            ]
        return (
            self._obs(),
            action - 0.75,
            height >= 2,
            self._state[1] >= 1.25,
            info | {"height": height},
        )

    def render(self):
        return np.full((4, 6, 3), 160 * self._state[1], np.uint8)

    def _obs(self):
        return self._state if self._wild else self._state.copy()


def vector(mode, count=4, **kwargs):
    makers = [lambda: HostWalk(wild=False, **kwargs)] * count
    return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
