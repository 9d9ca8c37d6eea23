from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jppo
from jppo import algorithms
from tests.toys import Toy, assert_close, assert_same, differ, tiny

KEY = jax.random.key(0)


def agent_of(algorithm, extras=None):
    return SimpleNamespace(hyperparams=SimpleNamespace(**algorithm.hyperparams), extras=extras)


@pytest.mark.parametrize(("advantage", "peak"), [(1.0, 1.2), (-1.0, 0.8), (3.0, 1.2)])
def test_spo_peaks_where_the_ratio_has_moved_by_epsilon(advantage, peak):
    spo = algorithms.spo(0.2)

    def objective(ratio):
        minibatch = SimpleNamespace(log_probs=0.0, advantages=advantage)
        return -spo.policy_loss(agent_of(spo), minibatch, SimpleNamespace(log_probs=jnp.log(ratio)))

    slopes = [jax.grad(objective)(peak + shift) for shift in (-0.1, 0, 0.1)]
    assert_close(slopes, [0.5 * abs(advantage), 0, -0.5 * abs(advantage)])
    assert_close(objective(1.0), advantage)


@pytest.mark.parametrize(
    ("kl", "beta"), [(0.0066, 2), (0.0067, 4), (0.0149, 4), (0.0151, 8), (np.nan, 4)]
)
def test_the_kl_weight_halves_and_doubles_outside_its_band(kl, beta):
    penalty = algorithms.kl_penalty(0.01)
    assert penalty.finish(agent_of(penalty, {"beta": 4.0}), {"kl": kl}) == {"beta": beta}


@pytest.mark.slow
def test_rnd_with_a_weight_of_0_has_the_policy_gradient_of_ppo():
    config = tiny(hidden_sizes=(4,), max_grad_norm=None, learning_rate=0.1, num_epochs=1)
    parts = {"env": Toy(limit=3, reward=lambda s, a: a * s.secret), "optimizer": optax.sgd}

    def actor_after_an_update(ppo, **hyperparams):
        state, _ = ppo.train_step(ppo.init(KEY, ppo.hyperparams.replace(**hyperparams)))
        return [state.learner.params[name] for name in ("actor", "policy")]

    expected = actor_after_an_update(jppo.make_ppo(config, **parts))
    curious = jppo.make_ppo(config, algorithm=algorithms.rnd(sizes=(4, 2)), **parts)
    assert_close(actor_after_an_update(curious, rnd_weight=0), expected, 1e-7)
    assert differ(actor_after_an_update(curious, rnd_weight=1), expected)


@pytest.mark.slow
def test_the_rnd_bonus_is_of_the_next_observation_and_falls_where_that_is_common():
    """Every step leads to one observation, except a single step in each rollout."""
    rnd = algorithms.rnd(steps=2)

    def prepare(agent, rollout, key):
        next_obs = jnp.ones_like(rollout.obs).at[3, 0].set(jax.random.normal(key, (2,)))
        rollout, extras, _ = rnd.prepare(agent, rollout.replace(next_obs=next_obs), key)
        bonus = rollout.stream_rewards["intrinsic"]
        return rollout, extras, {"common": bonus[0, 0], "other": bonus[7, 3], "rare": bonus[3, 0]}

    config = tiny(hidden_sizes=(4,), total_timesteps=32 * 60, learning_rate=3e-3)
    train = jppo.make_train(config, env=Toy(), algorithm=rnd.replace(prepare=prepare))
    metrics = jax.device_get(jax.jit(train)(KEY).metrics)
    assert_same(metrics["common"], metrics["other"])
    assert metrics["common"][-10:].mean() < metrics["common"][0] / 20
    assert metrics["common"][-10:].mean() < metrics["rare"][-10:].mean() / 20


@pytest.mark.slow
def test_the_lagrangian_takes_a_costly_arm_as_often_as_its_limit_allows():
    bandit = Toy(
        observe=lambda s: jnp.ones(2),
        reward=lambda s, arm: 1.0 * arm,
        info=lambda s, arm: {"cost": 1.0 * arm},
        terminated=lambda s: True,
    )
    config = tiny(num_envs=32, total_timesteps=256 * 400, hidden_sizes=(4,), learning_rate=3e-3)
    algorithm = algorithms.lagrangian()
    plan = jppo.plan_sweep(
        config, jppo.grid({"cost_limit": [0.3, 2]}), seeds=1, algorithm=algorithm
    )
    sweep = jppo.make_sweep(config.replace(num_devices=1), env=bandit, algorithm=algorithm)
    metrics = jax.device_get(sweep(plan.keys, plan.hyperparams).metrics)
    assert_same(metrics["episode_cost"], metrics["episode_return"])
    limited, free = metrics["episode_cost"][:, 200:].mean(axis=1)
    assert (limited, free) == (pytest.approx(0.3, abs=0.02), pytest.approx(1, abs=0.02))
    assert metrics["multiplier"].min() == metrics["multiplier"][1].max() == 0


def test_the_lagrangian_advantage_and_a_rollout_without_an_episode():
    algorithm = algorithms.lagrangian(1)
    agent = agent_of(algorithm, {"integral": 0.5, "multiplier": 3.0})
    assert algorithm.streams["cost"].mix(agent, 2.0, 1.0) == (2 - 3 * 1) / (1 + 3)
    assert algorithm.finish(agent, {"episode_cost": np.nan}) == agent.extras
    assert algorithm.finish(agent, {"episode_cost": 2.0})["integral"] > 0.5
    assert algorithm.finish(agent, {"episode_cost": 0.5})["integral"] < 0.5
