import dataclasses
import functools
import itertools
import math
import random
import time

import flax.linen as nn
import gymnasium.spaces as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jppo.envs import spaces
from jppo.envs.base import detached
from jppo.players.reach import Reach
from jppo.players.scripts import Script

ENV = detached("toy", spaces.from_gym(gym.Box(-1, 1, (2,))), spaces.Discrete(2))
GAINS, CALLS, RNG, SPACE = np.array([1.0, 2.0]), 0, np.random.default_rng(0), gym.Discrete(2)


def counts(obs):
    global CALLS
    CALLS += 1
    return CALLS > 9


def imports_its_dice(obs):
    from random import randrange

    return randrange(2)


def with_closure():
    total = 0.0

    def act(obs):
        nonlocal total
        total += obs[0]
        return total > 0

    return act


@dataclasses.dataclass
class Rule:
    gain: float = 2.0
    unused: gym.Discrete = dataclasses.field(default_factory=lambda: gym.Discrete(2))

    def act(self, obs):
        return self.gain * obs[0] > 0


class Smoother:
    last = 0.0

    def __call__(self, obs):
        return self.smooth(obs[0]) > 0

    def smooth(self, x):
        self.last = 0.9 * self.last + x
        return self.last


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x)


WEIGHTS = {"params": {"Dense_0": {"kernel": np.eye(2), "bias": np.zeros(2)}}}
COMPILED = {
    "plain": lambda obs: obs[0] > 0,
    "arrays": lambda obs: jnp.dot(GAINS, obs) > np.pi * math.sqrt(2),
    "method": Rule().act,
    "partial": functools.partial(lambda gain, obs: gain * obs[0] > 0, 3),
    "own key": lambda obs, key: jax.random.bernoulli(key, np.float32(0.5)),
    "own state": lambda obs, state=0.0: (state > 0, state + obs[0]),
    "flax": lambda obs: Net().apply(WEIGHTS, obs).argmax(),
    "jit": jax.jit(lambda obs: obs[0] > 0),
}
SIDE_BY_SIDE = {
    "if": lambda obs: 1 if obs[0] > 0 else 0,
    "int": lambda obs: int(obs[0] > 0),
    "a state that changes its kind": lambda obs, state=0: (state > 0, state + obs[0]),
}
IN_ORDER = {
    "numpy's dice": lambda obs: np.random.randint(2),
    "a generator": lambda obs: RNG.integers(2),
    "python's dice": lambda obs: random.randrange(2),
    "imported": imports_its_dice,
    "a space": lambda obs: SPACE.sample(),
    "a clock": lambda obs: time.time() % 2 > 1,
    "an iterator": functools.partial(lambda moves, obs: next(moves), itertools.cycle([0, 1])),
    "a global": counts,
    "a closure": with_closure(),
    "an object": Smoother(),
    "a default": lambda obs, seen=[]: seen.append(0) or len(seen) > 3,
    "an array": functools.partial(lambda x, obs: np.add(x, 1, out=x)[0] > 3, np.zeros(1)),
}


@pytest.mark.parametrize("name", COMPILED | SIDE_BY_SIDE | IN_ORDER)
def test_only_what_a_trace_tells_whole_is_compiled_and_trying_leaves_no_mark(name):
    function = (COMPILED | SIDE_BY_SIDE | IN_ORDER)[name]
    before, script = Reach(function), Script(function, ENV, 0)
    assert (script.is_compiled, script.needs_order) == (name in COMPILED, name in IN_ORDER)
    assert not before.has_changed()
    assert (CALLS, vars(IN_ORDER["an object"])) == (0, {})
