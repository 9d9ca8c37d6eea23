"""A Python environment's mask is obeyed wherever it is put, and whatever its space."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

from jppo.envs.make import adapt_env
from jppo.hosted.make import open_envs
from tests.hosted.test_hosted import collect_on_host
from tests.toys import Walk, tiny

SMALL = tiny(hidden_sizes=(), num_devices=1)
ONE, FOUR = spaces.Box(0, 1, (1,)), spaces.Discrete(4)


def unfinished(self):
    raise NotImplementedError


class Host(gymnasium.Env):
    """It gives each of its `masks` in turn: the first at a reset, and the last for good."""

    observation_space = ONE

    def __init__(self, actions, *masks):
        self.action_space, self._masks = actions, masks

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return np.zeros(1, np.float32), {"action_mask": self._masks[0]}

    def step(self, action):
        self._time += 1
        mask = self._masks[min(self._time, len(self._masks) - 1)]
        return np.zeros(1, np.float32), 0.0, self._time == 4, False, {"action_mask": mask}


@pytest.mark.parametrize("method", [unfinished, lambda self: None])
def test_a_stub_is_no_mask(method):
    walk = type("Stub", (Walk,), {"action_masks": method})()
    assert adapt_env(None, {}, walk).observation_space.shape == (2,)
    host = type("Stub", (Host,), {"action_masks": method})
    envs = open_envs(None, {}, lambda: host(FOUR, None), 2)
    assert envs.reset(0).shape == envs.step(np.zeros(2, int), False).obs.shape == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("is_vector", [False, True])
def test_a_hosts_policy_takes_exactly_the_actions_that_gymnasium_samples(is_vector):
    space = spaces.Dict(
        flags=spaces.MultiBinary(3),
        choices=spaces.MultiDiscrete([2, 3]),
        pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, ())]),
    )
    mask = {
        "flags": np.int8([0, 1, 2]),
        "choices": (np.int8([0, 1]), np.int8([1, 0, 1])),
        "pair": (np.int8([0, 1, 1]), None),
    }

    def choices(actions):
        columns = [np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(actions)[:-1]]
        return [np.unique(column).tolist() for column in np.hstack(columns).T]

    def make():
        return Host(space, mask)

    env = gymnasium.vector.SyncVectorEnv([make] * 4) if is_vector else make
    taken = collect_on_host(SMALL, env)[2].actions
    space.seed(0)
    sampled = jax.tree.map(lambda *x: np.array(x), *(dict(space.sample(mask)) for _ in range(50)))
    taken = jax.tree.map(lambda x: x.reshape(32, -1), taken)
    assert choices(taken) == choices(sampled) == [[1], [0, 2], [0], [1], [0, 1], [1, 2]]


def masks_of(make, steps):
    envs = open_envs(None, {}, make, 1)
    found = [envs.reset(0), *(envs.step(np.zeros(1, int), False).obs for _ in range(steps))]
    return [obs["action_mask"][0].tolist() for obs in found]


def test_a_mask_that_only_a_step_gives_is_found_and_a_later_one_is_refused():
    some = [0, 1, 1, 0]
    assert masks_of(lambda: Host(FOUR, None, some), 4) == [[1] * 4, some, some, some, [1] * 4]
    with pytest.raises(ValueError, match="has an action_mask now, but had none at the start"):
        masks_of(lambda: Host(FOUR, None, None, some), 2)


def test_a_mask_in_an_observation_whose_space_lacks_it_is_not_dropped():
    class Undeclared(gymnasium.ObservationWrapper):
        observation_space = spaces.Dict(x=ONE)

        def observation(self, obs):
            return {"x": obs, "action_mask": [0, 0, 1, 0]}

    assert masks_of(lambda: Undeclared(Host(FOUR, None)), 1) == [[0, 0, 1, 0]] * 2
