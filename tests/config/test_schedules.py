import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jppo
from jppo.config.factors import factor
from tests.offline.data import columns, short
from tests.toys import Toy, assert_close, assert_same, log_of, tiny

PROGRESS = np.linspace(0, 1, 41)


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        ("linear", optax.linear_schedule(1, 0, 40)),
        ("cosine", optax.cosine_decay_schedule(1, 40)),
        ("warmup_cosine", optax.warmup_cosine_decay_schedule(0, 1, 2, 40)),
        ("warmup_cosine:0.25", optax.warmup_cosine_decay_schedule(0, 1, 10, 40)),
        ([[0.25, 2], [0.5, 1]], optax.linear_schedule(2, 1, 10, transition_begin=10)),
        (optax.linear_schedule(1, 0, 1), optax.linear_schedule(1, 0, 40)),
        (lambda progress: 0.5**progress, optax.exponential_decay(1, 40, 0.5)),
    ],
)
def test_each_form_equals_its_optax_schedule(schedule, reference):
    parsed = jppo.Config(schedules={"clip_eps": schedule}).schedules["clip_eps"]
    assert_close(factor(parsed, jnp.array(PROGRESS)), reference(jnp.arange(41)))


def test_a_schedule_is_a_factor_on_each_value_of_a_sweep_and_replaces_annealing():
    def report(agent, minibatch, predictions):
        return 0 * predictions.entropy + agent.hyperparams.clip_eps

    config = tiny(
        hidden_sizes=(4,),
        num_devices=1,
        learning_rate=1e-3,
        schedules={"clip_eps": "linear", "learning_rate": [[0, 0], [0.5, 1]]},
    )
    plan = jppo.plan_sweep(config, jppo.grid({"clip_eps": [0.4, 0.8]}), seeds=1)
    sweep = jppo.make_sweep(config, env=Toy(), algorithm=jppo.Algorithm(policy_loss=report))
    metrics = sweep(plan.keys, plan.hyperparams).metrics
    assert_close(metrics["policy_loss"], np.outer([0.4, 0.8], [1, 0.75, 0.5, 0.25]))
    assert_close(metrics["clip_eps"], metrics["policy_loss"])
    assert_close(1e3 * metrics["learning_rate"][0], np.array([0, 0.5, 1, 1]))


@pytest.mark.slow
def test_a_run_with_a_function_opens_and_resumes_only_with_that_function(tmp_path):
    schedules = {"gamma": lambda progress: 1 - progress / 2, "obs_clip": [[0, 1], [1, 0.01]]}
    config = tiny(env="CartPole-v1", hidden_sizes=(4,), normalize_obs=True, schedules=schedules)
    options = {"out": tmp_path, "progress": False}
    first = jppo.run(config, callback=lambda row: row["step"] == 64, **options)
    assert_close(jppo.load_policy(tmp_path).obs_clip, first.policy.obs_clip)
    assert_close(first.policy.obs_clip, 5.05)

    with pytest.raises(ValueError, match="had a Python function for gamma"):
        jppo.load_config(tmp_path / "run.json")
    jppo.run(jppo.load_config(tmp_path / "run.json", schedules=schedules), resume=True, **options)
    gammas = np.array([row["gamma"] for row in log_of(tmp_path)])
    assert_close(gammas, 0.995 * np.array([1, 0.875, 0.75, 0.625]))


def test_an_offline_run_follows_its_schedule():
    config = short("bc", schedules={"learning_rate": [[0.49, 1], [0.5, 0]]}, learning_rate=1)
    result = jax.jit(jppo.make_offline(config))(jax.random.key(0), jppo.load_dataset(columns()))
    assert_same(result.metrics["learning_rate"], np.array([1, 0]))


def test_schedules_are_read_from_text_and_hashable():
    config = jppo.Config(schedules='{"gamma": [[0, 0.9], [1, 1]], "clip_eps": "cosine"}')
    same = jppo.Config(schedules={"clip_eps": "cosine", "gamma": np.array([[0, 0.9], [1, 1]])})
    assert (config, hash(config)) == (same, hash(same))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"learning_rate": optax.cosine_decay_schedule(1e-3, 100)},
            "optax schedule. Set it to the peak value, and add schedules={'learning_rate': 'warm",
        ),
        ({"schedules": "linear"}, "schedules must map names to schedules"),
        ({"schedules": {"entropy": "linear"}}, "Did you mean 'entropy_coef'?"),
        ({"schedules": {"num_envs": "linear"}}, "Unknown hyperparameter in schedules 'num_envs'"),
        ({"schedules": {"gamma": "lineal"}}, "must give gamma one of 'linear', 'cosine'"),
        ({"schedules": {"gamma": "warmup_cosine:500"}}, "must give gamma one of"),
        ({"schedules": {"gamma": [[0.5, 1], [0, 1]]}}, "with rising progress"),
        ({"schedules": {"gamma": [[0, 1], [1000, 0]]}}, "from 0 to 1"),
        ({"schedules": {"gamma": optax.linear_schedule(1, 0, 99)}}, "that counts steps"),
        ({"schedules": {"obs_clip": abs}, "normalize_obs": True}, "in place of the function"),
        ({"schedules": {"gamma": 0.5}}, "must give gamma one of"),
        ({"schedules": {"gamma": lambda p: 1 if p < 0.5 else 0}}, "JAX can't trace"),
        ({"schedules": {"gamma": [[0, 1], [1, 2]]}}, "multiplies 0.995 by 2, but gamma must be"),
        ({"schedules": {"dual_clip": "linear"}, "dual_clip": 3}, "multiplies 3 by 0"),
        ({"schedules": {"value_clip": "linear"}}, "is None and so is off"),
        (
            {"schedules": {"obs_clip": "linear"}, "normalize_obs": False},
            "it needs normalize_obs=True",
        ),
    ],
)
def test_mistakes(fields, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jppo.make_ppo(fields, env=Toy())


def test_an_optax_schedule_in_hyperparams_or_offline_shows_the_way():
    schedule = optax.constant_schedule(1e-3)
    for make in (jppo.Config().hyperparams.replace, jppo.OfflineConfig):
        with pytest.raises(ValueError, match="add schedules="):
            make(learning_rate=schedule)


def test_what_must_stay_positive_may_decay_toward_zero():
    schedules = dict.fromkeys(("clip_eps", "max_grad_norm", "spo_eps"), "linear")
    train = jppo.make_train(tiny(schedules=schedules), env=Toy(), algorithm=jppo.algorithms.spo())
    assert schedules.keys() <= jax.eval_shape(train, jax.random.key(0)).metrics.keys()
