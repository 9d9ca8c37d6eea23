"""Self-play in PettingZoo's AEC games, against a twin in JAX and in PettingZoo's own loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image, ImageSequence

import jppo
from jppo.evaluation.runners import open_runner
from jppo.math.trees import take
from tests.extras.aec_toys import RACE_LIMIT, RACE_SPACE, HostRace, Script, race_move, race_view
from tests.toys import assert_close, tiny

KEY = jax.random.key(0)
MEMORY = {"memory": "gru", "memory_size": 4, "memory_feedback": True}
COSTLY = jppo.algorithms.lagrangian(cost_limit=1.0)


class Race:
    observation_space, action_space = RACE_SPACE, spaces.Discrete(3)
    num_players, max_episode_steps = 3, RACE_LIMIT

    def reset(self, key):
        return race_view(0, 0, jnp), (0, 0, 0)

    def step(self, key, state, action):
        total, seat, pay, is_over = race_move(state[0], state[1], action, jnp)
        state, info = (total, seat, state[2] + 1), {"cost": total.astype(float)}
        return race_view(total, state[2], jnp), state, pay, is_over, False, info

    def seat_to_move(self, state):
        return state[1]


def policy_of(algorithm=None, **fields):
    ppo = jppo.make_ppo(tiny(hidden_sizes=(8,), **fields), env=Race(), algorithm=algorithm)
    return ppo.policy(ppo.init(KEY))


def made_sure(policy, rng):
    """With random weights, and logits so large that even a sample is the likeliest action."""
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), policy.params)
    head = jax.tree.map(lambda x: 1e6 * x, params["policy"])
    return policy.replace(params=params | {"policy": head})


@pytest.mark.parametrize("fields", [{}, MEMORY])
def test_an_evaluation_plays_the_games_that_it_does_in_jax(fields):
    like, rng, seen = policy_of(COSTLY, **fields), np.random.default_rng(0), set()
    runners = open_runner(like.model, None, 3), open_runner(like.model, HostRace, 39)
    for _ in range(12):
        policy, opponent = made_sure(like, rng), made_sure(like, rng)
        for runner in runners:
            runner.play_against(opponent)
        theirs, ours = ([*runner.score(policy, 0, True, 99)][-1] for runner in runners)
        assert np.bincount(ours.seats).tolist() == [13] * 3
        assert_close(ours, take(theirs, ours.seats))
        seen |= set(theirs.returns.tolist())
    runners[1].close()
    assert len(seen) > 5


def test_the_opponent_samples_and_games_may_be_cut_off():
    policy = policy_of()
    found = jppo.evaluate(policy, 24, env=HostRace, greedy=True)
    assert len(np.unique(found.agent_returns[found.seats == 0], axis=0)) > 1
    assert_close(found.returns, found.agent_returns[np.arange(24), found.seats])
    with pytest.warns(UserWarning, match="6 episodes were cut off"):
        found = jppo.evaluate(policy, 6, env=HostRace(), greedy=True, max_steps=2)
    assert (found.seats.tolist(), found.lengths.tolist()) == ([0, 1, 2] * 2, [2] * 6)


@pytest.mark.parametrize("max_steps", [2, 99])
def test_a_video_ends_with_the_result_of_the_last_move(tmp_path, max_steps):
    options = {"env": HostRace(render_mode="rgb_array"), "greedy": True}
    jppo.save_video(policy := policy_of(), tmp_path / "a.gif", max_steps=max_steps, **options)
    (length,) = jppo.evaluate(policy, 1, **options).lengths
    frames = ImageSequence.Iterator(Image.open(tmp_path / "a.gif"))
    shades = [frame.convert("L").getpixel((0, 0)) for frame in frames]
    assert shades == [40 * time for time in range(min(length, max_steps) + 1)]


def test_check_env_plays_a_game(recwarn):
    jppo.check_env(HostRace)
    assert [x for x in recwarn if str(x.message).startswith("Environment")] == []
    with pytest.raises(ValueError, match="rewards that are NaN"):
        jppo.check_env(Script([(0, [0, np.nan, 0], "abc", "")]))
