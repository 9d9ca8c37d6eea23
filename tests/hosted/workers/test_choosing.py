"""The steps by which an environment is timed."""

import numpy as np
import pytest
from gymnasium import spaces

from jppo.hosted.make import open_envs
from jppo.hosted.workers.choosing import Work, time_steps
from tests.host_toys import HostWalk


@pytest.mark.parametrize(
    ("mask", "legal"), [(np.int8([0, 1, 2]), (0, 1)), (np.array([False, False, True]), (0, 0))]
)
def test_they_obey_a_mask_of_flags(mask, legal):
    taken, told = [], {"action_mask": mask}

    class Switches(HostWalk):
        action_space = spaces.MultiBinary(3)

        def reset(self, *, seed=None, options=None):
            return np.zeros(2, np.float32), told

        def step(self, action):
            taken.append(tuple(action[:2]))
            return np.zeros(2, np.float32), 0.0, False, False, told

    time_steps(open_envs(None, {}, Switches, 1), Work(1000, 1, 1))
    assert len(taken) > 2
    assert set(taken) == {legal}
