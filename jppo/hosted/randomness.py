"""Random streams of its own for each environment that draws from a library's global generator.

Without them, what an environment draws would depend on which others share its process.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

# Switching streams takes longer than a cheap step. So an environment that draws nothing in this
# many calls after a seeded reset is left with those of its process.
_WATCHED_CALLS = 32


class Streams:
    """States of the global generators of Python, NumPy and torch, from the numbers of a `seed`."""

    def __init__(self, *seed: int) -> None:
        self._numpy: Any = np.random.MT19937(seed)
        self._python = random.Random(int(self._numpy.random_raw())).getstate()
        self._torch_seed, self._torch = int(self._numpy.random_raw()), list[Any]()
        self._first = self._fingerprint()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        before = get_bit_generator(), random.getstate()
        set_bit_generator(self._numpy)
        random.setstate(self._python)
        try:
            with self._torch_in_use() if "torch" in sys.modules else contextlib.nullcontext():
                yield
        finally:
            self._numpy, self._python = get_bit_generator(), random.getstate()
            set_bit_generator(before[0])
            random.setstate(before[1])

    @property
    def were_used(self) -> bool:
        has_torch = self._torch and not self._torch[0].equal(self._torch[1])
        return bool(has_torch) or self._fingerprint() != self._first

    @contextlib.contextmanager
    def _torch_in_use(self) -> Iterator[None]:
        """`_torch` holds the first state and the present one."""
        generator = sys.modules["torch"].default_generator
        before = generator.get_state()
        self._torch = self._torch or [generator.manual_seed(self._torch_seed).get_state()] * 2
        generator.set_state(self._torch[1])
        try:
            yield
        finally:
            self._torch[1] = generator.get_state()
            generator.set_state(before)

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
