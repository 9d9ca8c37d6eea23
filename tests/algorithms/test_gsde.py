import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces

import jppo
from jppo.algorithms import gsde
from tests.toys import BOX, Toy, assert_close, tiny

KEY = jax.random.key(0)
# Without hidden layers, the features are the observation.
CONFIG = tiny(hidden_sizes=(), num_envs=1024, total_timesteps=8192, num_devices=1)


def at_3_4(actions=BOX):
    return Toy(observe=lambda s: jnp.array([3.0, 4.0]), actions=actions, limit=5)


def first_rollout(config, env, algorithm):
    ppo = jppo.make_ppo(config, env=env, algorithm=algorithm)
    return jax.device_get(jax.jit(lambda: ppo.collect(ppo.init(KEY))[1])())


@pytest.mark.parametrize(
    ("bounds", "fields", "center", "std"),
    [
        ((-1, 1), {}, 0, 5),
        pytest.param((100, 120), {}, 110, 50, marks=pytest.mark.slow),
        pytest.param((100, 120), {"squash_actions": True}, 0, 5, marks=pytest.mark.slow),
    ],
)
def test_features_3_and_4_give_a_standard_deviation_of_5(bounds, fields, center, std):
    env = at_3_4(spaces.Box(*bounds, (2,)))
    rollout = first_rollout(CONFIG.replace(**fields), env, gsde(1, log_std_init=0))
    actions = rollout.actions.reshape(-1, 2)
    assert actions.std(axis=0) == pytest.approx([std, std], rel=0.03)
    assert actions.mean(axis=0) == pytest.approx([center, center], abs=0.05 * std)
    assert abs(np.corrcoef(actions.T)[0, 1]) < 0.05
    if not fields:
        entropy = 2 * np.log(std * np.sqrt(2 * np.pi * np.e))
        assert -rollout.log_probs.mean() == pytest.approx(entropy, abs=0.05)


def test_equal_states_get_equal_noise_until_it_is_drawn_again():
    ppo = jppo.make_ppo(tiny(hidden_sizes=(4,)), env=at_3_4(), algorithm=gsde())

    @jax.jit
    def two_rollouts(hyperparams):
        state = ppo.init(KEY, hyperparams)
        return jax.lax.scan(lambda state, _: ppo.collect(state), state, length=2)[1].actions

    for interval, draws in {3: [0, 3, 6, 8, 11, 14], 0: [0, 8], 1: list(range(16))}.items():
        actions = np.reshape(two_rollouts(ppo.hyperparams.replace(sde_interval=interval)), (16, -1))
        assert [0, *1 + np.flatnonzero(np.diff(actions, axis=0).any(axis=1))] == draws
        assert len(np.unique(actions)) == len(draws) * 4 * 2  # each environment has its own


@pytest.mark.slow
def test_the_noise_is_linear_in_the_features():
    env = Toy(observe=lambda s: jnp.array([3.0, 4.0]) * (1 - s.time), actions=BOX)
    rollout = first_rollout(tiny(hidden_sizes=(), normalize_obs=False), env, gsde(0))
    assert_close(rollout.actions, (1 - np.arange(8))[:, None, None] * rollout.actions[:1])


def test_discrete_actions_and_another_spread_are_refused():
    with pytest.raises(jppo.InputError, match="gsde needs actions that are one Box"):
        jppo.make_ppo(tiny(algorithm=("gsde",)), env=Toy())
    with pytest.raises(jppo.InputError, match="init_std"):
        jppo.make_ppo(tiny(algorithm=("gsde",), init_std=0.5), env=Toy(actions=BOX))


def test_arguments_from_a_file_may_be_text():
    config = tiny(algorithm=("gsde",), algorithm_kwargs={"full_std": "false", "sde_interval": "4"})
    ppo = jppo.make_ppo(config, env=Toy(actions=BOX))
    assert ppo.hyperparams.sde_interval == 4
    assert jax.eval_shape(ppo.init, KEY).learner.params["policy"]["log_std"].shape == (64, 1)
