import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.environments import spaces

import jppo
from jppo.algorithms import symmetry
from tests.toys import BOX, TWO, Toy, assert_close, random_rollout, shaken, tiny

KEY = jax.random.key(0)
CONFIG = tiny(hidden_sizes=(4,), max_grad_norm=None, learning_rate=0.1, num_minibatches=1)


def same(x):
    return x


def after_learning(config, rollout, algorithm=None, actions=TWO):
    ppo = jppo.make_ppo(config, env=Toy(actions=actions), algorithm=algorithm, optimizer=optax.sgd)
    state, metrics = ppo.learn(shaken(ppo.init(KEY)), rollout)
    return state.learner.params, metrics


def test_with_the_identity_as_the_mirror_the_gradient_is_that_of_ppo():
    config, rollout = CONFIG.replace(entropy_coef=0.1), random_rollout(8, 4, box_actions=True)
    params, metrics = after_learning(config, rollout, symmetry(same, same, 1), BOX)
    assert_close(params, after_learning(config, rollout, actions=BOX)[0], 1e-6)
    assert metrics["mirror_error"] == 0


@pytest.mark.slow
@pytest.mark.slow
def test_augmenting_is_ppo_on_the_rollout_beside_its_mirror_image():
    rollout = random_rollout(8, 4, valid=np.arange(32).reshape(8, 4) < 27)
    image = rollout.replace(obs=1 - rollout.obs, actions=1 - rollout.actions)
    both = jax.tree.map(lambda *x: np.concatenate(x, axis=1), rollout, image)
    config = CONFIG.replace(entropy_coef=0)  # the bonus is of the original samples alone
    params, _ = after_learning(config, rollout, symmetry(lambda x: 1 - x, lambda a: 1 - a))
    assert_close(params, after_learning(config.replace(num_envs=8), both)[0])


@pytest.mark.parametrize(
    ("actions", "mirror_action"), [(BOX, jnp.negative), (TWO, lambda a: 1 - a)], ids=["box", "two"]
)
@pytest.mark.slow
def test_the_loss_makes_the_policy_symmetric_in_the_raw_observation(actions, mirror_action):
    """The rewards are not symmetric, and nor are the statistics of the observations."""
    env = Toy(
        observe=lambda s: jnp.array([2 + s.secret, s.time]),
        reward=lambda s, a: jnp.sum(a),
        actions=actions,
        limit=2,
    )
    config = tiny(total_timesteps=6400, hidden_sizes=(8,), normalize_obs=True, learning_rate=0.02)
    algorithm = symmetry(lambda x: x.at[0].set(5 - x[0]), mirror_action, augment=False)
    parts = {"env": env, "algorithm": jppo.combine(jppo.algorithms.spo(), algorithm)}
    train, usual = jax.jit(jppo.make_train(config, **parts)), jppo.make_ppo(config, **parts)
    free, held = (train(KEY, usual.hyperparams.replace(mirror_coef=x)) for x in (0, 30))
    assert held.metrics["mirror_error"][-1] < free.metrics["mirror_error"][-1] / 100
    obs = np.array([[2, 0], [3, 0]], np.float32)
    first, second = held.policy.act(obs)[0]
    assert_close(mirror_action(first), second, 0.1)


@pytest.mark.parametrize(
    ("fields", "mirror_action", "message"),
    [
        ({"memory": "gru"}, same, "can't mirror what a memory holds"),
        ({"squash_actions": True}, lambda a: 10 - a, "before they are squashed"),
        ({}, lambda a: a[0], "must keep shapes"),
    ],
)
def test_what_it_would_mirror_wrongly_is_refused(fields, mirror_action, message):
    parts = {
        "env": Toy(actions=spaces.Box(0, 10, (2,))),
        "algorithm": symmetry(same, mirror_action),
    }
    with pytest.raises(jppo.InputError, match=message):
        jax.eval_shape(jppo.make_train(tiny(hidden_sizes=(), **fields), **parts), KEY)
