import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces

import jppo
from jppo import algorithms
from tests.agent_toys import Nim
from tests.toys import BOX, Toy, assert_close, assert_same, tiny, with_learner

KEY = jax.random.key(0)


def masked(observe, mask, **options):
    """Three actions, and two numbers to see."""
    observations = spaces.Dict({"seen": BOX, "action_mask": spaces.Box(0, 1, (3,), bool)})
    return Toy(
        observe=lambda s: {"seen": observe(s), "action_mask": jnp.array(mask)},
        observations=observations,
        actions=spaces.Discrete(3),
        **options,
    )


def with_q(state, kernel):
    head = {"q": {"kernel": jnp.array(kernel, float), "bias": jnp.zeros(3)}}
    return with_learner(state, params=state.learner.params | {"policy": head})


@pytest.mark.parametrize("limit", [2, pytest.param(1000, marks=pytest.mark.slow)])
def test_the_targets_are_those_of_q_lambda(limit):
    """The legal Q-values are t and 2t at the time t. Those of the third action are higher."""
    env = masked(lambda s: jnp.array([1.0 * s.time, 0]), [True, True, False], limit=limit)
    config = tiny(num_steps=2, hidden_sizes=(), gamma=0.5, gae_lambda=0.5, normalize_reward=False)
    spy = jppo.Algorithm(
        update=lambda agent, rollout, key: (agent, dict(zip("ab", rollout.targets[:, 0])))  # noqa: B905
    )
    ppo = jppo.make_ppo(config, env=env, algorithm=jppo.combine(algorithms.pqn(), spy))
    metrics = jax.jit(lambda: ppo.train_step(with_q(ppo.init(KEY), [[1, 2, 9], [0, 0, 0]]))[1])()
    assert_close([metrics["a"], metrics["b"]], [2.25, 3])


def test_it_explores_the_legal_actions_and_its_policy_is_greedy():
    env = masked(lambda s: jnp.ones(2), [True, False, True])
    config = tiny(num_envs=1024, total_timesteps=8192, hidden_sizes=(), num_devices=1)
    ppo = jppo.make_ppo(config, env=env, algorithm=algorithms.pqn(0.4))
    state = with_q(ppo.init(KEY), [[1, 9, 1.001], [0, 0, 0]])
    rollout = jax.device_get(ppo.collect(state)[1])
    assert np.bincount(rollout.actions.ravel()) / 8192 == pytest.approx([0.2, 0, 0.8], abs=0.015)
    assert not (rollout.actions == 1).any()
    assert_close(np.exp(rollout.log_probs), np.where(rollout.actions == 2, 0.8, 0.2))
    sampled, _ = ppo.policy(state).act(jax.tree.map(lambda x: x[0], rollout.obs), key=KEY)
    assert (sampled == 2).all()


@pytest.mark.slow
@pytest.mark.slow
def test_q_reaches_the_rewards_whatever_the_entropy_bonus():
    bandit = Toy(
        observe=lambda s: jnp.ones(2), reward=lambda s, a: 1 + a, terminated=lambda s: True
    )
    config = tiny(total_timesteps=3200, hidden_sizes=(), normalize_reward=False, learning_rate=0.03)
    config = config.replace(normalize_obs=False)
    parts = {"env": bandit, "algorithm": algorithms.pqn(1, 0.5, 0.5)}
    train, usual = jax.jit(jppo.make_train(config, **parts)), jppo.make_ppo(config, **parts)
    plain, bonus = (train(KEY, usual.hyperparams.replace(entropy_coef=x)) for x in (0, 1))
    head = plain.policy.params["policy"]["q"]
    assert_close(head["kernel"].sum(axis=0) + head["bias"], np.array([1, 2]), 1e-3)
    assert_same(bonus.policy.params, plain.policy.params)
    assert_close(
        np.asarray(plain.metrics["epsilon"])[[0, 25, 50, 99]], np.array([1, 0.75, 0.5, 0.5])
    )


@pytest.mark.slow
def test_it_learns_the_winning_moves_of_a_game():
    config = tiny(total_timesteps=8000, hidden_sizes=(16,), learning_rate=0.01, algorithm=("pqn",))
    policy = jax.jit(jppo.make_train(config, env=Nim()))(KEY).policy
    obs = {"stones": np.array([2, 4, 5]), "action_mask": np.ones((3, 2), np.int8)}
    assert list(policy.act(obs | {"player": np.array([0, 0, 0])})[0]) == [1, 0, 1]


@pytest.mark.parametrize(
    ("fields", "parts", "message"),
    [
        ({}, {"env": Toy(actions=BOX)}, "one Discrete choice"),
        ({"target_kl": 0.01}, {}, "Leave target_kl"),
        ({}, {"algorithm": algorithms.rnd()}, "no Q-values for the stream intrinsic"),
        ({}, {"algorithm": algorithms.ppg()}, "field shared_torso"),
        ({}, {"algorithm": algorithms.symmetry(abs, abs, augment=False)}, "symmetry can't learn"),
    ],
)
def test_what_needs_a_random_policy_or_a_critic_is_refused(fields, parts, message):
    config = tiny(algorithm=("pqn",), hidden_sizes=(), **fields)
    with pytest.raises(jppo.InputError, match=message):
        jax.eval_shape(jppo.make_train(config, **{"env": Toy()} | parts), KEY)
