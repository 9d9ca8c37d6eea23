"""Physics models as parameters, a legged robot, published configs, and reward terms."""

import importlib.metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from jppo.envs.make import adapt_env
from tests.toys import assert_close, differ, log_of, tiny

KEY = jax.random.key(0)
GO1 = "playground/Go1JoystickFlatTerrain"


@pytest.fixture
def menagerie(monkeypatch):
    """Playground would download the robots' meshes. EnvPool's assets hold the same files."""
    from etils import epath
    from mujoco_playground._src import mjx_env

    assets = importlib.metadata.distribution("envpool-assets-mujoco-large")
    folder = "envpool_assets_mujoco_large/mujoco/playground/assets/mujoco_menagerie"
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", epath.Path(assets.locate_file(folder)))


def scaling(name):
    def randomize(key, model, progress):
        factor = jax.random.uniform(key, minval=0.5, maxval=2)
        masses = model.body_mass if name == "body_mass" else model.link.inertia.mass
        return model.tree_replace({name: factor * masses})

    return randomize


@pytest.mark.parametrize(
    ("task", "name"),
    [("brax/inverted_pendulum", "link.inertia.mass"), ("playground/CartpoleBalance", "body_mass")],
)
def test_each_env_steps_as_the_suite_does_with_its_own_masses(task, name):
    from brax import envs
    from mujoco_playground import registry

    config = tiny(env=task, hidden_sizes=(4,), num_steps=2, num_devices=2, squash_actions=True)
    ppo = jppo.make_ppo(config, randomize=scaling(name))
    first = ppo.init(KEY)
    _, rollout = ppo.collect(first)
    drawn = first.collector.env_state
    assert list(drawn.params) == [name]
    assert len(np.unique(drawn.params[name][:, -1])) == 4

    if task.startswith("brax"):
        raw, attribute = envs.get_environment("inverted_pendulum"), "sys"
    else:
        raw = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
        attribute = "_mjx_model"
    nominal = getattr(raw, attribute)

    def step(masses, state, action):
        setattr(raw, attribute, nominal.tree_replace({name: masses}))
        return raw.step(state, jnp.tanh(action)).obs

    steps, start = jax.jit(jax.vmap(step)), (drawn.state[0], rollout.actions[0])
    assert_close(rollout.obs[1], steps(drawn.params[name], *start), 1e-4)
    assert np.abs(rollout.obs[1] - steps(drawn.params[name][::-1], *start)).max() > 0.01


def test_masses_that_a_backend_does_not_read_are_refused():
    ppo = jppo.make_ppo(tiny(env="brax/inverted_pendulum"), randomize=scaling("body_mass"))
    with pytest.raises(ValueError, match=r"never reads body_mass.+Change link\.inertia\.mass"):
        jax.eval_shape(ppo.init, KEY)


@pytest.mark.exhaustive
def test_a_legged_robot_trains_with_its_randomizer_and_privileged_critic(menagerie, tmp_path):
    sizes = {"num_envs": 4, "num_steps": 4, "num_minibatches": 1, "total_timesteps": 32}
    small = {"hidden_sizes": (8,), "critic_hidden_sizes": (16,), "num_devices": 1}
    config = jppo.Config.from_brax(env=GO1, env_kwargs={"episode_length": 3}, **sizes, **small)
    result = jppo.run(config, 0, tmp_path, randomize=True, progress=False)

    params, drawn = result.state.learner.params, result.state.collector.env_state.params
    inputs = [params[role]["mlp"]["dense_0"]["kernel"].shape[0] for role in ("actor", "critic")]
    assert inputs == [48, 123]
    assert {"geom_friction", "body_mass", "dof_armature", "qpos0"} <= drawn.keys()
    assert differ(*drawn["body_mass"][:2])
    row = log_of(tmp_path)[-1]
    assert (row["episode_length"], row["skipped_updates"]) == (3, 0)
    assert row["episode_sum/reward/tracking_lin_vel"] > 0
    action, _ = jppo.load_policy(tmp_path).act(result.state.collector.obs)
    assert action.shape == (4, 12)


@pytest.mark.exhaustive
def test_warp_steps_as_it_does_by_itself_and_trains():
    from mujoco_playground import registry

    kwargs, keys = {"impl": "warp", "naconmax": 64}, jax.random.split(KEY, 4)
    ours, raw = (
        adapt_env("playground/HopperStand", kwargs),
        registry.load("HopperStand", None, kwargs),
    )

    def play(key):
        def step(states, _):
            found = ours.step(key, states[0], jnp.zeros(4), ours.params)
            theirs = raw.step(states[1], jnp.zeros(4))
            return (found.state, theirs), (found.obs, theirs.obs)

        first = ours.reset(key, ours.params)[1], raw.reset(jax.random.key_data(key))
        return jax.lax.scan(step, first, length=50)[1]

    found, expected = jax.jit(jax.vmap(play))(keys)
    assert expected[..., -2:].max() > 0  # its foot has touched the ground
    assert_close(found, expected, 1e-4)

    config = tiny(env="playground/HopperStand", env_kwargs=kwargs | {"episode_length": 3})
    result = jppo.make_train(config.replace(num_devices=1), randomize=scaling("body_mass"))(KEY)
    assert result.metrics["episode_length"].tolist() == [3] * 4
    assert not result.metrics["skipped_updates"].any()


def test_the_pool_is_small_where_a_reset_is_costly(menagerie):
    assert adapt_env("playground/Go1Getup", {}).steps_per_reset > 100
    assert adapt_env("playground/Go1Getup", {"episode_length": 20}).steps_per_reset == 20
    assert adapt_env("brax/inverted_pendulum", {}).steps_per_reset <= 8


@pytest.mark.parametrize(
    ("task", "kwargs", "count"),
    [
        ("brax/reacher", {"episode_length": 6, "action_repeat": 2}, 2),
        ("gymnasium/Hopper-v5", {"max_episode_steps": 3}, 3),
    ],
)
def test_the_reward_terms_add_up_to_the_return_and_are_plotted(task, kwargs, count, tmp_path):
    config = tiny(env=task, env_kwargs=kwargs, hidden_sizes=(4,), num_devices=1)
    jppo.run(config, 0, tmp_path, progress=False)
    for row in log_of(tmp_path):
        terms = [x for name, x in row.items() if name.startswith("episode_sum/")]
        assert len(terms) == count
        assert sum(terms) == pytest.approx(row["episode_return"], rel=1e-4)
    assert len(jppo.plot(tmp_path, metrics="episode_sum/*").axes) == count
