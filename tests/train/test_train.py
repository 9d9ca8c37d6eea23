import re

import jax
import numpy as np
import pytest

import jppo
from tests.toys import Toy, ToyParams, assert_close, assert_same, differ, tiny

METRICS = {
    *("episode_return", "episode_length", "episodes", "policy_loss", "value_loss", "entropy"),
    *("approx_kl", "clip_fraction", "value_mean", "explained_variance", "grad_norm"),
    *("learning_rate", "skipped_updates", "dropped_episodes", "rollout/reward_changes"),
}
CONFIG = tiny(total_timesteps=150, target_kl=0.01)
TOY = Toy(limit=5, reward=lambda s, action: action * s.secret)


@pytest.fixture(scope="module")
def train():
    return jax.jit(jppo.make_train(CONFIG, env=TOY))


def test_train_is_the_parts_in_a_loop(train):
    ppo = jppo.make_ppo(CONFIG, env=TOY)
    state, rows = ppo.init(jax.random.key(0)), []
    for _ in range(4):
        state, metrics = ppo.learn(*ppo.collect(state))
        rows.append(metrics)
    result = train(jax.random.key(0))
    assert_close(result.state, state)
    assert_close(result.metrics, jax.tree.map(lambda *x: np.stack(x), *rows))
    assert int(result.state.learner.steps) == CONFIG.actual_timesteps == 128


@pytest.mark.parametrize("num_envs", [4, 4096])
def test_metrics_are_one_number_for_each_update(num_envs):
    config = tiny(num_envs=num_envs, total_timesteps=24 * num_envs)
    metrics = jax.eval_shape(jppo.make_train(config, env=TOY), jax.random.key(0)).metrics
    assert {name: x.shape for name, x in metrics.items()} == dict.fromkeys(METRICS, (3,))


def test_the_seed_decides_the_run_whatever_the_kind_of_key(train):
    assert_same(train(jax.random.PRNGKey(3)), train(jax.random.key(3)))
    assert differ(train(jax.random.key(3)).state, train(jax.random.key(4)).state)


@pytest.mark.slow
def test_vmap_over_seeds_hyperparams_and_env_params_equals_separate_runs():
    traces = []

    def train(key, rate, scale):
        traces.append(None)
        hyperparams = CONFIG.hyperparams.replace(learning_rate=rate)
        params = ToyParams(max_steps_in_episode=5, scale=scale)
        return jppo.make_train(CONFIG, env=TOY)(key, hyperparams, params)

    runs = jax.random.split(jax.random.key(0), 3), np.array([0, 1e-3, 3e-2]), np.array([1.0, 0, 9])
    together, alone = jax.jit(jax.vmap(train))(*runs), jax.jit(train)
    for i in range(3):
        expected = alone(*(x[i] for x in runs))
        assert_close(jax.tree.map(lambda x, i=i: np.asarray(x)[i], together), expected, 1e-4)
    assert len(traces) == 2
    assert not np.any(together.metrics["learning_rate"][0])
    assert not np.any(together.metrics["episode_return"][1])


@pytest.mark.slow
def test_seeds_under_vmap_can_each_be_split_over_devices():
    train = jppo.make_train(CONFIG.replace(num_devices=2, memory="gru"), env=TOY)
    keys = jax.random.split(jax.random.key(0), 2)
    together = jax.jit(jax.vmap(train))(keys)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[1], together), jax.jit(train)(keys[1]), 1e-4)


def test_new_hyperparams_cause_no_new_trace():
    traces, train = [], jppo.make_train(CONFIG, env=TOY)
    counted = jax.jit(lambda *args: traces.append(None) or train(*args))
    for values in ({}, {"gamma": 1}, {"learning_rate": np.float32(0.5), "clip_eps": 0.1}):
        counted.eval_shape(jax.random.key(0), CONFIG.hyperparams.replace(**values))
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key": 0}, "key must be one random key"),
        ({"key": np.zeros((3, 2), np.uint32)}, "For several seeds, use make_sweep"),
        ({"hyperparams": {"gamma": 0.9}}, "must come from config.hyperparams"),
        ({"hyperparams": CONFIG.hyperparams.replace(gamma=[0.9, 1])}, "one run takes one value"),
        ({"hyperparams": CONFIG.hyperparams.replace(gamma=None)}, "gamma must be a finite number"),
        ({"hyperparams": CONFIG.hyperparams.replace(init_std=2)}, "init_std has no effect here"),
        ({"hyperparams": CONFIG.hyperparams.replace(advantage_momentum=0.5)}, "needs advantage_n"),
        ({"env_params": (2,)}, "env_params must be like the default_params of Toy"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jppo.make_train(CONFIG, env=TOY)(**{"key": jax.random.key(0)} | arguments)
