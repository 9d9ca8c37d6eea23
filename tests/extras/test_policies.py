"""A policy for each side, and functions as players, in the suites."""

import jax.numpy as jnp
import numpy as np
import pytest
from pettingzoo import ParallelEnv

import jppo
from jppo.cli import main
from tests.multiagent.test_policies import CONFIG, Duel, check_fixed, dodges_once, sides
from tests.toys import tiny


class PythonDuel(ParallelEnv):
    possible_agents, agent_sides, metadata = Duel.agents, Duel.agent_sides, {}

    def observation_space(self, agent):
        return Duel.observation_spaces[agent]

    def action_space(self, agent):
        return Duel.action_spaces[agent]

    def reset(self, seed=None, options=None):
        self.rng = getattr(self, "rng", None) if seed is None else np.random.default_rng(seed)
        self.agents, self.time, self.flags = list(Duel.agents), 0, self.rng.integers(2, size=3)
        return Duel().observe(self.flags), {}

    def step(self, actions):
        rewards, self.time = Duel().pay(self.flags, actions), self.time + 1
        self.flags, each = self.rng.integers(2, size=3), lambda x: dict.fromkeys(Duel.agents, x)
        self.agents = self.agents if self.time < 3 else []
        return Duel().observe(self.flags), rewards, each(False), each(self.time == 3), each({})


def test_the_sides_learn_in_workers_and_one_is_then_frozen_or_scripted(tmp_path):
    config = CONFIG.replace(total_timesteps=6400, memory="gru", memory_size=8)
    result = jppo.run(config, env=PythonDuel, env_workers=2, progress=False)
    assert sides(result, env=PythonDuel) == {"hunters": 300, "hunted": 3}
    check_fixed(PythonDuel, result, 3, tmp_path / "frozen", env_workers=0)
    check_fixed(PythonDuel, dodges_once, 1, tmp_path / "scripted", env_workers=0)


@pytest.mark.parametrize("env", ["jaxmarl/MPE_simple_tag_v3", "pettingzoo/mpe/simple_tag_v4"])
def test_each_agent_sees_its_own_observation(env):
    sizes = {}

    def note(obs, agent):
        sizes[agent] = obs.shape
        return 0

    jppo.evaluate(note, 1, env=env)
    assert sizes == {f"adversary_{i}": (16,) for i in range(3)} | {"agent_0": (14,)}


@pytest.mark.parametrize("env", ["pgx/tic_tac_toe", "pettingzoo/tictactoe_v3"])
def test_a_rule_and_a_person_get_the_board(env, tmp_path, capsys, monkeypatch):
    def first_free(obs):
        assert obs.keys() == {"observation", "action_mask"}
        return jnp.argmax(obs["action_mask"])

    assert jppo.evaluate(first_free, 2, env=env, opponent=first_free).outcomes.tolist() == [1, -1]
    jppo.run(tiny(env=env, hidden_sizes=()), out=tmp_path, eval_every=128, progress=False)
    monkeypatch.setattr("builtins.input", lambda prompt: prompt[len("Your move (")])
    main(["play", str(tmp_path)])
    shown = capsys.readouterr().out
    assert shown.startswith("\n 0 1 2\n 3 4 5\n 6 7 8\nYou are X.\nSeat 1 plays")
    assert "\n X " in shown
