"""What a user's own settings of JAX, and a faulty release of it, must not change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from tests.toys import Toy, assert_same, tiny

CONFIG = tiny(env="CartPole-v1", hidden_sizes=(4,), total_timesteps=32)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the fault is the CPU backend's")
def test_each_of_forty_thousand_environments_gets_its_own_reward():
    matrix = np.float32([[2, 1], [0, 3], [1, 1]])

    def observe(state):
        return jnp.array([state.secret, 1 - state.secret])

    toy = Toy(observe=observe, reward=lambda s, action: jnp.sum((matrix @ observe(s)) ** 2))
    config = jppo.Config(num_envs=40_000, num_steps=1, num_devices=1, hidden_sizes=())
    ppo = jppo.make_ppo(config, env=toy)
    rollout = jax.jit(lambda key: ppo.collect(ppo.init(key))[1])(jax.random.key(0))
    expected = np.sum((np.asarray(rollout.obs) @ matrix.T) ** 2, axis=-1)
    np.testing.assert_allclose(rollout.rewards, expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "train",
    [
        lambda: jppo.run(CONFIG, eval_every=32, progress=False),
        lambda: jppo.run(CONFIG.replace(env="gymnasium/CartPole-v1"), progress=False),
        lambda: jppo.run_sweep(CONFIG, seeds=2, progress=False),
        lambda: jppo.make_train(CONFIG.replace(num_envs=512, total_timesteps=4096))(
            jax.random.key(0)
        ),
    ],
    ids=["run", "host", "sweep", "large"],
)
def test_training_is_on_the_default_device_alone(train):
    with jax.default_device(chosen := jax.devices("cpu")[-1]):
        learner = train().state.learner
    assert {device for x in jax.tree.leaves(learner) for device in x.devices()} == {chosen}


@pytest.mark.slow
def test_several_devices_begin_with_the_default_one():
    with jax.default_device((cpus := jax.devices("cpu"))[2]):
        result = jppo.run(CONFIG.replace(num_devices=2), progress=False)
    assert result.state.collector.obs.devices() == {cpus[2], cpus[3]}


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", "gymnasium/CartPole-v1"])
def test_another_default_generator(env):
    with jax.default_prng_impl("rbg"):
        result = jppo.run(CONFIG.replace(env=env), 3, progress=False)
        assert (jppo.evaluate(result, 2, greedy=False).returns > 5).all()
        assert result.policy.act(np.zeros(4), key=jax.random.PRNGKey(0))[0] in (0, 1)
        if env == CONFIG.env:
            plain = jppo.make_train(CONFIG)(jax.random.key(3))
            assert_same(plain.state, result.state)
