"""An episode whose worker process is lost is thrown away, and another is played in its place."""

import numpy as np

from jppo.evaluation.episodes import played_steps
from jppo.evaluation.hosted import HostEpisodes
from jppo.evaluation.random_play import random_policy
from jppo.hosted.make import open_envs
from tests.host_toys import HostWalk


class Stumbles(HostWalk):
    """Episodes have 3 steps, each of which pays the episode's number. The 5th step of all fails."""

    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode, self._steps = (self.episode + 1, self._steps) if seed is None else (1, 0)
        return super().reset(seed=seed)

    def step(self, action):
        self._steps += 1
        self._state[1] += 1
        reward = np.nan if self._steps == 5 else self.episode
        return self._obs(), reward, self._state[1] == 3, False, {}


def test_a_lost_episode_is_neither_counted_nor_blown_up():
    envs = open_envs(None, {}, Stumbles, 2)

    def step(*arguments, step=envs.step):
        """Of the two that fail, the first is taken to have lost its worker."""
        found = step(*arguments)
        found.lost = found.faulty & [True, False]
        return found

    envs.step, episodes = step, HostEpisodes(envs, 6)
    transitions = list(episodes.transitions(random_policy(envs.spec), None, None, 0, True, 99))
    *_, found = episodes.score(transitions, [], False)
    np.testing.assert_array_equal(np.sort(found.returns), [3, 3, 9, 9, 12, np.nan])
    assert sorted(found.lengths) == [2, 3, 3, 3, 3, 3]
    rewards = played_steps(transitions).reward
    np.testing.assert_array_equal(rewards, [1, 1, 1, 3, 3, 3, 4, 4, 4, 1, 1, 1, 2, np.nan, 3, 3, 3])
