"""Environments whose right values and actions are known, learned end to end."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces

import jppo
from tests.toys import BOX, Toy

SIGNS = np.array([[0, -0.7], [0, 0.7]])


def learned(toy, **fields):
    """The final return, and a function from observations to the trained agent's decisions."""
    sizes = {"num_envs": 16, "num_steps": 8, "num_minibatches": 2, "total_timesteps": 128 * 80}
    fields = (
        sizes | {"hidden_sizes": (16,), "learning_rate": 1e-2, "normalize_reward": False} | fields
    )
    result = jax.jit(jppo.make_train(fields, env=toy))(jax.random.key(0))
    ppo = jppo.make_ppo(fields, env=toy)
    final = np.mean(np.asarray(result.metrics["episode_return"])[-5:])
    return final, lambda obs: ppo.act(result.state, obs, jax.random.key(0))


def one_step(**parts):
    return Toy(terminated=lambda s: True, **parts)


def test_values_are_discounted_back_through_an_episode():
    toy = Toy(terminated=lambda s: s.time == 2, reward=lambda s, a: (s.time == 2) * s.secret)
    _, decide = learned(toy, gamma=0.5, total_timesteps=128 * 320)
    values = decide(np.concatenate([SIGNS, SIGNS + np.array([0.25, 0])])).value
    np.testing.assert_allclose(values, [-0.35, 0.35, -0.7, 0.7], atol=0.05)


@pytest.mark.parametrize(("finite_horizon", "value"), [(False, 2), (True, 1)])
def test_a_time_limit_is_no_end_unless_the_horizon_is_finite(finite_horizon, value):
    toy = Toy(limit=1, observe=lambda s: jnp.ones(2))
    _, decide = learned(toy, gamma=0.5, finite_horizon=finite_horizon)
    np.testing.assert_allclose(decide(np.ones((1, 2))).value, value, atol=0.02)


def test_a_return_that_never_varies_is_scaled_by_its_size():
    _, decide = learned(one_step(reward=lambda s, a: 50.0), normalize_reward=True)
    np.testing.assert_allclose(decide(SIGNS).value, 1, atol=0.02)


@pytest.mark.parametrize("shared_torso", [False, True])
def test_a_discrete_action_follows_the_observation(shared_torso):
    final, _ = learned(one_step(reward=lambda s, a: a == (s.secret > 0)), shared_torso=shared_torso)
    assert final > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("squash_actions", [False, True])
def test_a_box_action_follows_the_observation(squash_actions):
    toy = one_step(
        actions=spaces.Box(0.0, 2.0, ()), reward=lambda s, a: -abs(a - (1 + s.secret / 2))
    )
    final, _ = learned(toy, squash_actions=squash_actions)
    assert final > -0.1  # the best constant action gets -0.25


def test_every_part_of_a_dict_action_is_learned():
    def reward(s, a):
        up = s.secret > 0
        right = [*(a["multi"] == jnp.array([2, up])), *(a["flags"] == jnp.array([1, ~up]))]
        return jnp.mean(jnp.array([*right, a["nested"][0] == up, a["nested"][1][0] > 0]))

    actions = {
        "multi": gymnasium.spaces.MultiDiscrete([3, 2]),
        "flags": gymnasium.spaces.MultiBinary(2),
        "nested": spaces.Tuple([spaces.Discrete(2), BOX]),
    }
    final, _ = learned(one_step(actions=spaces.Dict(actions), reward=reward))
    assert final > 0.95


def test_the_cnn_reads_a_uint8_image():
    def observe(s):
        return jnp.zeros((5, 5, 1), jnp.uint8).at[jnp.where(s.secret > 0, 1, 3), 2].set(255)

    images = spaces.Box(0, 255, (5, 5, 1), jnp.uint8)
    toy = one_step(observe=observe, observations=images, reward=lambda s, a: a == (s.secret > 0))
    assert learned(toy)[0] > 0.95


@pytest.mark.parametrize("memory", ["none", "stack", "gru", "lstm", "mingru", "transformer"])
@pytest.mark.slow
def test_a_cue_three_steps_back_takes_a_memory(memory):
    toy = Toy(
        observe=lambda s: jnp.array([s.time / 4, jnp.sign(s.secret) * (s.time == 0)]),
        reward=lambda s, a: (s.time == 4) & (a == (s.secret > 0)),
        terminated=lambda s: s.time == 4,
    )
    sized = {} if memory in ("none", "stack") else {"memory_size": 16}
    final, _ = learned(toy, memory=memory, **sized)
    assert final < 0.7 if memory == "none" else final > 0.95


@pytest.mark.slow
def test_the_defaults_solve_cartpole():
    metrics = jax.jit(jppo.make_train({"env": "CartPole-v1"}))(jax.random.key(0)).metrics
    assert np.nanmean(np.asarray(metrics["episode_return"])[-12:]) > 475
