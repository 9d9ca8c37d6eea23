"""Random streams of its own for each environment that draws from NumPy's or Python's global ones.

Without them, what an environment draws would depend on which others share its process.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

# Switching streams takes longer than a cheap step. So an environment that draws nothing in this
# many calls after a seeded reset is left with those of its process.
_WATCHED_CALLS = 32


class Streams:
    """States of the two global generators, from some whole numbers as the `seed`."""

    def __init__(self, *seed: int) -> None:
        self._numpy: Any = np.random.MT19937(seed)
        self._python = random.Random(int(self._numpy.random_raw())).getstate()
        self._first = self._fingerprint()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        before = get_bit_generator(), random.getstate()
        set_bit_generator(self._numpy)
        random.setstate(self._python)
        try:
            yield
        finally:
            self._numpy, self._python = get_bit_generator(), random.getstate()
            set_bit_generator(before[0])
            random.setstate(before[1])

    @property
    def were_used(self) -> bool:
        return self._fingerprint() != self._first

    def _fingerprint(self) -> Any:
        state = self._numpy.state["state"]
        return state["pos"], state["key"].tobytes(), self._python


def give_streams(envs: list[Any], seed: int) -> None:
    """From now on `envs[i]` resets and steps with the streams of `seed + i`."""
    for i, env in enumerate(envs):
        envs[i] = _WithStreams(envs, i, env._env if type(env) is _WithStreams else env, seed + i)


class _WithStreams:
    """Stands in a list for an environment of any suite, until that turns out not to need it."""

    def __init__(self, envs: list[Any], index: int, env: Any, seed: int) -> None:
        self._envs, self._index, self._env = envs, index, env
        self._streams, self._calls = Streams(seed), 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, **options: Any) -> Any:
        with self._streams.in_use():
            return self._env.reset(**options)

    def step(self, action: Any) -> Any:
        self._calls += 1
        if self._calls == _WATCHED_CALLS and not self._streams.were_used:
            self._envs[self._index] = self._env
        with self._streams.in_use():
            return self._env.step(action)
