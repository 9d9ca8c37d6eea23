"""Gymnasium environments with known answers. Workers import this, so it avoids JAX."""

import ctypes
import os
import signal
import time
from pathlib import Path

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


class Flaky(HostWalk):
    """A whole episode has `length` steps that pay 1. Each file in `plan` is a fault at one step.

    Its first step is taken before the run, in search of a mask.
    """

    def __init__(self, plan, always=None, length=5):
        super().__init__(wild=False)
        self._plan, self._always, self._length = Path(plan), always, length

    def step(self, action):
        self._steps, self._state[1] = self._steps + 1, self._state[1] + 0.25
        if self._steps == self._always:
            ctypes.string_at(0)
        for kind in ("segfault", "hang", "exit", "connection"):
            try:
                (self._plan / f"{kind}-{self._steps}").unlink()
            except FileNotFoundError:
                continue
            getattr(self, f"_{kind}")()
        return self._obs(), 1.0, False, self._state[1] >= self._length / 4, {}

    def close(self):
        with (self._plan / "closed").open("a") as file:
            file.write("x")

    def _segfault(self):
        ctypes.string_at(0)

    def _hang(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)

    def _exit(self):
        if not os.fork():  # a child of its own, which holds all its files open
            time.sleep(600)
        os._exit(3)

    def _connection(self):
        raise BrokenPipeError
