"""Entries of a Python environment's info reach the rollout as they were given, or are refused."""

import contextlib

import gymnasium
import numpy as np
import pytest

import jppo
from jppo.hosted.make import open_envs
from jppo.policy.parts import Parts
from jppo.runs.jobs.hosted import HostJob
from tests.host_toys import HostWalk
from tests.hosted.test_hosted import collect
from tests.toys import tiny

SMALL = tiny(hidden_sizes=(), num_devices=1)
SEED = 1_234_567_891
NEEDS_SEED = jppo.Algorithm(needs=("info/seed",))


class Seeded(HostWalk):
    def __init__(self, seed=SEED):
        super().__init__(wild=False)
        self._seed = seed

    def step(self, action):
        return *super().step(action)[:4], {"seed": self._seed}


def rollout_with_seeds(env):
    with contextlib.closing(HostJob(SMALL, 0, Parts(env=env, algorithm=NEEDS_SEED))) as job:
        return collect(job, job.start())[1]


@pytest.mark.parametrize("is_vector", [False, True])
def test_an_integer_in_a_hosts_info_is_not_rounded(is_vector):
    env = gymnasium.vector.SyncVectorEnv([Seeded] * 4) if is_vector else Seeded
    rollout = rollout_with_seeds(env)
    seeds = rollout.info["seed"][rollout.valid] if is_vector else rollout.info["seed"]
    assert np.unique(seeds).tolist() == [SEED]


def test_an_integer_that_a_rollout_can_not_hold_is_refused():
    with pytest.raises(ValueError, match="holds integers only up to 2,147,483,647"):
        rollout_with_seeds(lambda: Seeded(2**31))


def test_an_entry_that_is_an_integer_in_only_one_environment_keeps_its_fractions():
    made = iter([Seeded(0), Seeded(0.5)])
    envs = open_envs(None, {}, lambda: next(made), 2, ["seed"])
    envs.reset(0)
    assert envs.step(np.zeros(2, int), False).info["seed"].tolist() == [0, 0.5]
    assert not envs.entries.whole


def test_on_a_host_an_absent_entry_adds_nothing_and_has_no_last_value():
    class Rare(HostWalk):
        def step(self, action):
            self._steps += 1
            info = {"coin": 3} if self._steps % 3 == 0 else {}
            return self._obs(), 0.0, self._steps % 4 == 0, False, info

    config = tiny(info_keys=("coin:sum", "coin:last"), num_steps=12, total_timesteps=48)
    metrics = jppo.run(config, env=Rare).metrics
    assert (metrics["episode_sum/coin"], metrics["episode_last/coin"]) == (4, 3)
