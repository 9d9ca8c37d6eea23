"""PettingZoo's agents may observe lists, whether they act at once or in turns."""

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import jppo
from tests.toys import tiny

SEEN = spaces.Sequence(spaces.Box(0, 9, (1,)), stack=True)


class Count(pettingzoo.ParallelEnv):
    """Both see the list of the steps so far, and the world's state has one more item."""

    metadata, possible_agents = {"name": "count"}, ("a", "b")
    state_space, render_mode = SEEN, None

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self._time = list(self.possible_agents), 0
        return self._for_all(self.state()[1:], {})

    def step(self, actions):
        self._time += 1
        outputs = self._for_all(self.state()[1:], 1.0, self._time == 3, False, {})
        self.agents = self.agents * (self._time < 3)
        return outputs

    def state(self):
        return np.arange(self._time + 1, dtype=np.float32)[:, None]

    def _for_all(self, *values):
        return tuple(dict.fromkeys(self.agents, x) for x in values)


def test_a_team_reads_its_lists_and_the_worlds_as_sets():
    config = tiny(max_items={"observation": 3, "world_state": 4}, central_critic=True)
    policy = jppo.run(config, env=Count, progress=False).policy
    assert [len(policy.params[x]) for x in ("actor", "critic")] == [2, 3]  # the MLP, and each set
    assert policy.act({"a": np.ones((2, 1)), "b": []})[0].keys() == {"a", "b"}
    assert jppo.evaluate(policy, 2, greedy=True, env=Count).mean_return == 3


@pytest.mark.filterwarnings("ignore:.*every episode terminated")
def test_a_game_of_turns_pads_its_lists():
    def game():
        return pettingzoo.utils.parallel_to_aec(Count())

    jppo.check_env(game, max_items=3)
    with pytest.raises(ValueError, match="has 2 items, but max_items allows it 1"):
        jppo.check_env(game, max_items=1)
