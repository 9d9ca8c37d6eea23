"""Distillation from a teacher, and PPO after it."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.environments import spaces

import jppo
from jppo.algorithms import distill, finetune
from jppo.math.trees import take
from tests.host_toys import HostWalk
from tests.toys import BOX, Toy, Walk, assert_close, assert_same, differ, shaken, tiny, with_learner

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
CONFIG = tiny(hidden_sizes=(4,), num_minibatches=1, num_devices=1, learning_rate=0.01)
MEMORY = {"memory": "gru", "memory_size": 4, "memory_feedback": True}


def some_policy(config, env):
    ppo = jppo.make_ppo(config, env=env)
    return ppo.policy(shaken(ppo.init(KEY), 0.5))


@pytest.mark.parametrize(
    ("actions", "fields"),
    [
        (spaces.Discrete(3), MEMORY),
        (BOX, {"squash_actions": True, "state_dependent_std": True}),
        (BOX, {"action_distribution": "beta", "memory": "stack"}),
    ],
    ids=["gru", "squashed", "beta"],
)
def test_a_copy_of_the_teacher_has_no_loss_and_no_gradient(actions, fields):
    env, config = Toy(actions=actions, limit=5), CONFIG.replace(entropy_coef=0.5, **fields)
    config = config.replace(normalize_obs=False)  # or the copy's statistics would move
    teacher = some_policy(config, env)
    parts = {"algorithm": distill(teacher), "optimizer": optax.sgd}
    ppo = jppo.make_ppo(config, env=env, **parts)
    other, losses = ppo.init(jax.random.key(1)), []
    state = with_learner(other, params=teacher.params)
    for _ in range(3):  # episodes go on across rollouts, and so must the teacher's memory
        state, metrics = ppo.train_step(state)
        losses.append(metrics["policy_loss"])
    np.testing.assert_allclose(losses, 0, atol=1e-5)
    assert_close(state.learner.params["policy"], teacher.params["policy"])
    assert ppo.train_step(other)[1]["policy_loss"] > 0.01


def test_the_loss_is_the_kl_from_the_teacher_to_the_student():
    def with_logits(policy, logits):
        head = {"kernel": jnp.zeros((2, 4)), "bias": jnp.log(jnp.array(logits))}
        return policy.params | {"policy": head}

    teacher = some_policy(CONFIG, Toy())
    algorithm = distill(teacher.replace(params=with_logits(teacher, [0.5, 0.5])))
    ppo = jppo.make_ppo(CONFIG.replace(num_epochs=1), env=Toy(), algorithm=algorithm)
    state = with_learner(ppo.init(KEY), params=with_logits(teacher, [0.25, 0.75]))
    assert_close(ppo.train_step(state)[1]["policy_loss"], 0.143841)


def test_a_student_with_a_memory_learns_what_only_the_teacher_sees(tmp_path):
    """The secret shows in the first element only at the start, and always in the second."""
    env = Toy(
        observe=lambda s: jnp.array([s.secret * (s.time == 0), s.secret]),
        reward=lambda s, action: jnp.where(action == (s.secret > 0), 1.0, 0.0),
        limit=4,
    )
    config = CONFIG.replace(num_envs=32, total_timesteps=16_384, hidden_sizes=(8,), gamma=0.1)
    jppo.run(config.replace(actor_obs="1"), 0, tmp_path, env=env, progress=False)

    def score(**fields):
        student = config.replace(actor_obs="0", **fields)
        result = jppo.make_train(student, env=env, algorithm=distill(tmp_path))(KEY)
        return jppo.evaluate(result, 256).mean_return

    assert score(memory="gru", memory_size=8) > 3.7
    assert score() < 2.9  # 2.5 by chance


def test_it_is_the_same_on_two_devices_on_a_host_in_a_sweep_and_resumed(tmp_path):
    teacher = some_policy(CONFIG.replace(normalize_obs=True, **MEMORY), Walk())
    parts = {"env": Walk(), "algorithm": distill(teacher), "progress": False}
    config, on_two = CONFIG.replace(actor_obs="0"), CONFIG.replace(actor_obs="0", num_devices=2)
    unbroken = jppo.run(on_two, 0, tmp_path, checkpoint_every=64, **parts)
    shutil.rmtree(tmp_path / "checkpoints/128")
    resumed = jppo.run(on_two, out=tmp_path, resume=True, **parts)
    assert_same((resumed.state, resumed.metrics), (unbroken.state, unbroken.metrics))
    assert_close(take(jppo.run_sweep(config, seeds=2, **parts).metrics, 0), unbroken.metrics, 1e-4)
    hosted = jppo.run(config, 0, **parts | {"env": HostWalk}).metrics
    assert not hosted.pop("env_restarts").any()
    assert_close(hosted, unbroken.metrics, 1e-4)

    another = distill(teacher.replace(params=jax.tree.map(jnp.negative, teacher.params)))
    with pytest.raises(ValueError, match="reference policies"):
        jppo.run(on_two, out=tmp_path, resume=True, **parts | {"algorithm": another})


def test_a_teacher_that_does_not_fit_is_explained():
    teacher = distill(some_policy(CONFIG.replace(squash_actions=True), Toy(actions=BOX)))
    with pytest.raises(ValueError, match="action_space of the teacher"):
        jppo.make_ppo(CONFIG, env=Toy(), algorithm=teacher)
    with pytest.raises(ValueError, match="squash_actions=True"):
        jppo.make_ppo(CONFIG, env=Toy(actions=BOX), algorithm=teacher)
    wider = Toy(actions=spaces.Box(-2.0, 2.0, (2,)))
    with pytest.raises(ValueError, match="other bounds"):
        jppo.make_ppo(CONFIG.replace(squash_actions=True), env=wider, algorithm=teacher)
    with pytest.raises(ValueError, match=r"must be a function or one jppo\.Policy"):
        distill({"params": 1})


def test_only_the_critic_learns_while_it_warms_up_and_then_it_is_ppo():
    config, env = CONFIG.replace(entropy_coef=0.5), Toy(actions=BOX, reward=lambda s, a: a[0])
    ppo = jppo.make_ppo(config, env=env, algorithm=finetune(critic_warmup=0.5))
    first = state = shaken(ppo.init(KEY))
    for _ in range(2):
        state, metrics = ppo.train_step(state)
        assert metrics["warming_up"] == 1
    before, after = first.learner.params, state.learner.params
    assert {name for name in before if differ(before[name], after[name])} == {"critic", "value"}

    plain = jppo.make_ppo(config, env=env)
    expected = with_learner(state, opt_state=first.learner.opt_state, extras=None)
    expected = with_learner(expected, hyperparams=plain.init(KEY).learner.hyperparams)
    for _ in range(2):
        (state, metrics), (expected, _) = ppo.train_step(state), plain.train_step(expected)
        assert metrics["warming_up"] == 0
    assert_close(state.learner.params, expected.learner.params)
    assert differ(state.learner.params["actor"], before["actor"])


def test_an_adaptive_learning_rate_does_not_keep_what_it_gained_in_the_warm_up():
    config = CONFIG.replace(adaptive_kl=0.01, anneal_lr=False)
    result = jppo.make_train(config, env=Toy(), algorithm=finetune(critic_warmup=0.75))(KEY)
    assert_close(result.metrics["learning_rate"], np.array([0.01, 0.015, 0.0225, 0.01]))
