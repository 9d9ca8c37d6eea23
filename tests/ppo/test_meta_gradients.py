"""`jax.grad` through a whole run, against finite differences in float64."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from tests.toys import Toy, tiny

BOX = gymnasium.spaces.Box(-1, 1, (2,), np.float64)
SMALL = {"hidden_sizes": (4,), "total_timesteps": 96, "learning_rate": 0.02, "num_devices": 1}
CARTPOLE = {"env": "CartPole-v1", "env_kwargs": {"max_steps_in_episode": 11}}
# The first rollout ends no episode, and ReLU leaves some gradients exactly 0.
CASES = {
    "feed-forward": (tiny(**SMALL, **CARTPOLE, activation="relu", normalize_obs=True), {}),
    "memory on two devices": (
        tiny(**SMALL | {"num_devices": 2}, **CARTPOLE, memory="gru", memory_size=3),
        {},
    ),
    "an algorithm in a differentiable env": (
        tiny(**SMALL, target_kl=10.0, advantage_eps_mode="std"),
        {
            "env": Toy(actions=BOX, limit=11, reward=lambda s, a: jnp.sin(a[0] + s.secret)),
            "algorithm": jppo.combine(jppo.algorithms.spo(), jppo.algorithms.rnd(sizes=(3, 2))),
        },
    ),
}


def assert_gradient_is_right(objective, point):
    value_and_grad, step = jax.jit(jax.value_and_grad(objective)), 1e-7
    _, gradient = value_and_grad(point)
    for name, x in point.items():
        above, below = (value_and_grad(point | {name: x + h})[0] for h in (step, -step))
        assert abs(gradient[name]) > 1e-4, name
        np.testing.assert_allclose(gradient[name], (above - below) / (2 * step), 1e-4, err_msg=name)


def score(result):
    weights = jnp.concatenate([x.ravel() for x in jax.tree.leaves(result.state.learner.params)])
    return weights @ jnp.cos(jnp.arange(len(weights))) + result.metrics["value_loss"].sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_gradients_for_hyperparameters(name):
    config, parts = CASES[name]
    point = {"learning_rate": 0.02, "gamma": 0.9, "gae_lambda": 0.8, "entropy_coef": 0.05}
    if parts:
        point |= {"init_std": 0.7, "spo_eps": 0.3, "rnd_weight": 0.5, "rnd_gamma": 0.8}
    with jax.enable_x64():
        train, defaults = (
            jppo.make_train(config, **parts),
            jppo.make_ppo(config, **parts).hyperparams,
        )
        assert_gradient_is_right(
            lambda point: score(train(jax.random.key(0), defaults.replace(**point))), point
        )


@pytest.mark.slow
def test_gradients_for_what_a_network_and_a_stage_close_over_and_under_vmap():
    def objective(point):
        def init(key, obs):
            return point["start"] * jax.nn.initializers.orthogonal()(key, (4, 3), float)

        def apply(w, obs):
            outputs = point["gain"] * obs @ w
            return outputs[:, :2], outputs[:, 2]

        def prepare(agent, rollout, key):
            bonus = point["bonus"] * rollout.obs[..., 2]
            return rollout.replace(rewards=rollout.rewards + bonus), None, {}

        config = tiny(**SMALL | {"hidden_sizes": (64, 64)}, **CARTPOLE)
        train = jppo.make_train(
            config, network=(init, apply), algorithm=jppo.Algorithm(prepare=prepare)
        )
        return jax.vmap(lambda key: score(train(key)))(jax.random.split(jax.random.key(0))).sum()

    with jax.enable_x64():
        assert_gradient_is_right(objective, {"start": 0.5, "gain": 2.0, "bonus": 1.0})
