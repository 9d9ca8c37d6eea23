"""What is particular to one suite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from jppo import cli
from jppo.config import presets
from jppo.envs import catalog, spaces
from jppo.envs.make import adapt_env
from tests.toys import assert_same, differ, tiny

KEY = jax.random.key(0)


def test_every_suite_is_listed_as_installed(capsys, monkeypatch):
    monkeypatch.setattr("jppo.cli.running.setup", lambda: None)
    cli.main(["envs"])
    assert capsys.readouterr().out.count(" installed: jppo envs") == len(catalog.SUITES)
    cli.main(["envs", "brax"])
    assert "brax/hopper" in capsys.readouterr().out.splitlines()


def test_a_jumanji_game_of_several_players_is_refused():
    with pytest.raises(ValueError, match=r"game of \d+ players.+jaxmarl, pettingzoo and pgx"):
        jppo.make_train(tiny(env="jumanji/Connector-v3"))


@pytest.mark.parametrize(
    "name",
    [
        "brax/fast",
        "playground/CartpoleBalance",
        "jumanji/Maze-v0",
        "pgx/2048",
        "navix/Navix-Empty-5x5-v0",
    ],
)
def test_a_wrong_argument_or_name_is_explained(name):
    with pytest.raises(ValueError, match="colour"):
        jppo.make_train(tiny(env=name.replace("fast", "reacher"), env_kwargs={"colour": 1}))
    with pytest.raises(ValueError, match=f"Did you mean '{name}'"):
        jppo.make_train(tiny(env=name + "x"))


def test_a_joint_mask_makes_one_choice_and_the_limit_is_no_termination():
    ppo = jppo.make_ppo(tiny(env="jumanji/Tetris-v0", env_kwargs={"time_limit": 3}))
    assert ppo._trainer.model.env.action_space == spaces.Discrete(4 * 10)
    _, rollout = ppo.collect(ppo.init(KEY))
    legal = rollout.obs["action_mask"].reshape(8, 4, 40)
    assert not legal.all()
    assert jnp.take_along_axis(legal, rollout.actions[..., None], axis=-1).all()
    assert not rollout.terminated.any()  # as an illegal move would be
    assert np.flatnonzero(rollout.truncated.all(axis=1)).tolist() == [2, 5]


def test_a_true_end_at_the_limit_is_a_termination():
    env = adapt_env("jumanji/Snake-v1", {"time_limit": 1, "num_rows": 2, "num_cols": 2})
    obs, state = env.reset(KEY, None)
    steps = jax.vmap(env.step, (None, None, 0, None))(KEY, state, jnp.arange(4), None)
    assert_same(steps.terminated, ~obs["action_mask"])
    assert_same(steps.truncated, obs["action_mask"])


@pytest.mark.parametrize("suite", ["brax", "jumanji", "pgx"])
def test_every_listed_name_can_be_made_or_is_marked_with_the_reason(suite):
    suite = catalog.SUITES[suite]
    for name in suite.adapter.names():
        if (reason := suite.obstacle(name)) is None:
            jppo.make_ppo(tiny(env=suite.full_name(name)))
        elif "download" not in reason:
            with pytest.raises(ValueError, match=reason.split()[-1]):
                jppo.make_ppo(tiny(env=suite.full_name(name)))


def test_a_task_that_is_broken_under_these_versions_is_marked_and_explained():
    assert "find_body" in catalog.SUITES["playground"].obstacle("ReacherEasy")
    with pytest.raises(ValueError, match=r"can't be made: its code calls MjSpec.find_body"):
        jppo.make_ppo(tiny(env="playground/ReacherEasy"))


def test_the_marks_of_host_suites_say_what_is_in_the_way(capsys, monkeypatch):
    monkeypatch.setattr("jppo.cli.running.setup", lambda: None)
    cli.main(["envs", "gymnasium"])
    lines = capsys.readouterr().out.splitlines()
    assert {"gymnasium/Hopper-v5", "gymnasium/ALE/Pong-v5"} <= set(lines)
    assert any(line.startswith("gymnasium/Hopper-v2 (The mujoco v2") for line in lines)
    pools = catalog.SUITES["envpool"]
    assert pools.obstacle("Pong-v5") is None
    assert "players" in pools.obstacle("IntersectionMultiAgent-v0")
    assert "Box of int32" in pools.obstacle("BinPack-v2")


@pytest.mark.parametrize("name", ["hopper", "Snake-v1", "2048", "CartpoleBalance", "Pong-v5"])
def test_a_bare_name_points_to_its_suite(name):
    with pytest.raises(ValueError, match=f"Did you mean .*/{name}'"):
        jppo.make_ppo(tiny(env=name))


def test_a_time_out_is_a_truncation_but_a_fallen_pole_is_not():
    from brax.envs import fast

    class Timed(fast.Fast):
        def reset(self, rng):
            return super().reset(rng).replace(info={"time": 0, "time_out": 0.0})

        def step(self, state, action):
            time = state.info["time"] + 1
            done = jnp.float32(time == 3)
            return state.replace(done=done, info={"time": time, "time_out": done})

    ppo = jppo.make_ppo(tiny(), env=Timed())
    _, rollout = ppo.collect(ppo.init(KEY))
    assert np.flatnonzero(rollout.truncated.all(axis=1)).tolist() == [2, 5]
    assert not rollout.terminated.any()

    ppo = jppo.make_ppo(tiny(env="brax/inverted_pendulum", num_steps=32))
    _, rollout = ppo.collect(ppo.init(KEY))
    assert rollout.terminated.any()
    assert not rollout.truncated.any()


def test_craftaxs_achievements_as_means_over_steps_get_a_warning():
    config = tiny(env="craftax/Craftax-Classic-Symbolic-v1", info_keys="Achievements/collect_wood")
    with pytest.warns(UserWarning, match="Write 'Achievements/collect_wood:last'"):
        jppo.make_ppo(config)


def test_brax_wrappers_give_their_timing_and_are_taken_off():
    from brax import envs

    ppo = jppo.make_ppo(
        tiny(), env=envs.create("fast", episode_length=6, action_repeat=2, batch_size=4)
    )
    _, rollout = ppo.collect(ppo.init(KEY))
    assert np.flatnonzero(rollout.truncated.all(axis=1)).tolist() == [2, 5]
    with pytest.raises(ValueError, match="Wrap the raw environment"):
        jppo.make_ppo(tiny(), env=envs.Wrapper(envs.create("fast")))


def test_privileged_observations_reach_only_the_critic():
    from mujoco_playground._src.dm_control_suite import cartpole

    class Asymmetric(cartpole.Balance):
        def _get_obs(self, data, info):
            return {"state": data.qpos, "privileged_state": super()._get_obs(data, info)}

    env = Asymmetric(
        swing_up=False,
        sparse=False,
        config=cartpole.default_config(),
        config_overrides={"impl": "jax"},
    )
    ppo = jppo.make_ppo(tiny(), env=env)
    assert ppo.config.critic_keys == ("privileged_state",)
    state = ppo.init(KEY)
    obs = state.collector.obs
    first, second = (
        ppo.act(state, obs | {"privileged_state": obs["privileged_state"] + x}, KEY) for x in (0, 1)
    )
    assert_same(first.action, second.action)
    assert differ(first.value, second.value)
    with pytest.raises(ValueError, match="Set shared_torso=False"):
        jppo.make_ppo(tiny(shared_torso=True), env=env)


def test_a_suites_state_survives_a_checkpoint_and_it_can_draw(tmp_path):
    config = tiny(
        env="navix/Navix-Empty-Random-5x5-v0",
        env_kwargs={"observation_fn": "symbolic_first_person"},
    )
    first = jppo.run(config, out=tmp_path)
    assert_same(jppo.run(config, out=tmp_path, resume=True).state, first.state)
    jppo.save_video(tmp_path, tmp_path / "a.gif", max_steps=3)
    assert (tmp_path / "a.gif").read_bytes().startswith(b"GIF89a")


def test_every_preset_names_a_task_of_its_suite():
    for name in (name for name in presets.names() if "/" in name):
        suite, own_name = catalog.split_name(jppo.Config.preset(name).env)
        assert own_name in suite.adapter.names()
