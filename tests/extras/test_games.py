"""Self-play in PettingZoo's AEC games, against a twin in JAX and in PettingZoo's own loop."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from PIL import Image, ImageSequence

import jppo
from jppo.envs import catalog
from jppo.evaluation.runners import open_runner
from jppo.hosted.make import env_of
from jppo.math.trees import take
from jppo.policy.parts import Parts
from jppo.runs.jobs.hosted import HostJob
from jppo.runs.options import RunOptions
from tests.extras.aec_toys import RACE_LIMIT, RACE_SPACE, HostRace, Script, race_move, race_view
from tests.hosted.test_hosted import collect
from tests.toys import assert_close, assert_same, log_of, shaken, tiny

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


def collected(config, env, times, workers=0, algorithm=None):
    """The last state and rollout."""
    parts, options = Parts(env=env, algorithm=algorithm), RunOptions(env_workers=workers)
    with contextlib.closing(HostJob(config, 0, parts, options=options)) as job:
        state = shaken(job.start())
        for _ in range(times):
            state, rollout = collect(job, state)
            rollout = jax.tree.map(np.array, rollout)
        return jax.tree.map(np.array, state), rollout


POOL = {"opponent_pool": 2, "snapshot_every": 64}


@pytest.mark.parametrize("fields", [{}, MEMORY, MEMORY | POOL])
def test_a_game_gives_the_rollout_of_its_twin_in_jax(fields):
    config = tiny(num_envs=16, hidden_sizes=(8,), info_keys=["cost", "cost:sum"], **fields)
    algorithm = jppo.Algorithm(needs="next_obs")
    ppo = jppo.make_ppo(config, env=Race(), algorithm=algorithm)
    state, expected = ppo.collect(ppo.collect(shaken(ppo.init(KEY)))[0])
    assert expected.terminated.any()
    assert (expected.truncated & ~expected.terminated).any()
    assert (expected.valid.sum() < 100) == ("opponent_pool" in fields)  # of 128 moves
    ours, rollout = collected(config, HostRace, 2, algorithm=algorithm)
    assert_close(rollout, expected)
    assert_close(ours.collector, state.collector.replace(env_state=()))


def test_a_player_that_is_out_does_not_bootstrap_at_the_time_limit():
    moves = [(0, [0, 0, 0], "", ""), (1, [-1, 1, 0], "a", ""), (2, [0, 2, 3], "", "bc")]
    config = tiny(num_envs=1, num_steps=3, num_minibatches=1)
    _, rollout = collected(config, Script(moves, upcoming=1), 1)
    assert rollout.rewards[0].tolist() == [-1, 3, 3]
    assert rollout.terminated[0].tolist() == [True, False, False]
    assert (rollout.next_values[0] == 0).tolist() == [True, False, False]


@pytest.mark.parametrize(
    "fields",
    [
        {"env": "pettingzoo/leduc_holdem_v4"} | MEMORY,
        {"env": "pettingzoo/simple_speaker_listener_v4", "env_kwargs": {"max_cycles": 3}},
    ],
)
def test_workers_change_no_bit(fields):
    here, there = (collected(tiny(**fields), None, 2, workers) for workers in (0, 2))
    assert_same(there, here)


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


def test_a_name_is_a_game_unless_it_has_the_parallel_api_too():
    for name in ("classic/connect_four_v3", "connect_four_v3"):
        assert env_of(f"pettingzoo/{name}", {}).players == 2
    assert env_of("pettingzoo/rps_v2", {}).team is not None
    assert env_of(lambda: pettingzoo.make("aec", "classic/rps_v2"), {}).players == 2
    assert catalog.PETTINGZOO.obstacle("classic/leduc_holdem_v4") is None
    with pytest.raises(ValueError, match="its players are partners"):
        env_of("pettingzoo/hanabi_v5", {})


def test_a_run_resumes_is_rated_and_plays_in_pettingzoos_own_loop(tmp_path):
    config = tiny(env="pettingzoo/tictactoe_v3", total_timesteps=64, hidden_sizes=(8,))
    options = {"out": tmp_path, "eval_episodes": 4, "env_workers": 0, "progress": False}
    jppo.run(config, callback=lambda row: True, **options)
    jppo.run(config, resume=True, **options)
    rows = log_of(tmp_path)
    assert [row["step"] for row in rows] == [32, 64]
    assert rows[-1]["eval_score"] == rows[-1]["eval_win_rate"] - rows[-1]["eval_loss_rate"]
    assert (jppo.rate(tmp_path, games=4).results.sum(axis=-1) == 4 - 4 * np.eye(3)).all()

    policy = made_sure(jppo.load_policy(tmp_path, checkpoint="best"), np.random.default_rng(0))
    env, returns = pettingzoo.make("aec", "classic/tictactoe_v3"), []
    env.reset()
    for agent in env.agent_iter():
        obs, reward, terminated, _, _ = env.last()
        seat = env.possible_agents.index(agent)
        returns += [(seat, reward)] * terminated
        env.step(None if terminated else policy.act(obs | {"player": seat})[0])
    found = jppo.evaluate(policy, 2, greedy=True, opponent=policy)
    assert found.agent_returns.tolist() == [[reward for _, reward in sorted(returns)]] * 2
    assert found.lengths.tolist() == [np.count_nonzero(env.unwrapped.board.squares)] * 2
