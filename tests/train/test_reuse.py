"""A second run of the same shape compiles nothing, and is never given a stale program."""

import contextlib

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from jppo.core.fingerprints import fingerprint
from tests.toys import Toy, assert_close, assert_same, differ, tiny

FIRST = tiny(
    env="CartPole-v1", hidden_sizes=(5,), normalize_obs=True, schedules={"gamma": "cosine"}
)
SECOND = FIRST.replace(total_timesteps=32 * 300, learning_rate=3e-3, gamma=0.9, entropy_coef=0.1)
reward = 1.0


@contextlib.contextmanager
def compilations():
    """The names of the programs that are lowered or compiled within."""
    names = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def by_run(config, seed, **parts):
    return jppo.run(config, seed, progress=False, eval_every=10**6, **parts)


def by_make_train(config, seed, **parts):
    return jppo.make_train(config, **parts)(jax.random.key(seed))


def by_make_sweep(config, seed, **parts):
    return jppo.make_sweep(config, **parts)(jax.random.split(jax.random.key(seed), 3))


def by_run_sweep(config, seed, **parts):
    return jppo.run_sweep(config, seeds=[seed, 7], progress=False, eval_every=10**6, **parts)


def on_a_host(config, seed, **parts):
    steps = min(config.total_timesteps, 256)
    return by_run(config.replace(env="gymnasium/CartPole-v1", total_timesteps=steps), seed, **parts)


@pytest.mark.parametrize("train", [by_run, by_make_train, by_make_sweep, by_run_sweep, on_a_host])
def test_another_seed_length_and_hyperparameters_compile_nothing(train, monkeypatch):
    jax.clear_caches()
    with compilations() as names:
        train(FIRST, 0, algorithm=jppo.algorithms.spo(0.2))
    assert names
    with compilations() as names, monkeypatch.context() as patch:
        patch.setattr("jppo.train.ppo.run_epochs", None)  # so that tracing an update raises
        reused = train(SECOND, 1, algorithm=jppo.algorithms.spo(0.3))
    assert names == []
    own = jppo.algorithms.spo(0.3)
    fresh = own.replace(policy_loss=lambda *args: own.policy_loss(*args))
    assert_same(reused.metrics, train(SECOND, 1, algorithm=fresh).metrics, nan_ok=True)


@pytest.mark.parametrize("num_devices", [1, 2])
def test_without_jit_the_result_is_that_with_it(num_devices):
    train, key = jppo.make_train(SECOND.replace(num_devices=num_devices)), jax.random.key(3)
    plain, jitted = train(key), jax.jit(train)(key)
    assert_same(plain, jitted, nan_ok=True)
    assert plain.state.learner.lr_scale.committed == jitted.state.learner.lr_scale.committed
    assert_same(jax.jit(lambda: train(key))(), jitted, nan_ok=True)  # with no traced argument


def test_the_callers_device_is_kept():
    train, device = jppo.make_train(FIRST), jax.devices()[-1]
    assert train(jax.device_put(jax.random.key(0), device)).metrics["entropy"].device == device


def test_users_code_is_traced_again_since_what_it_reads_may_have_changed(monkeypatch):
    toy, config = Toy(reward=lambda s, action: reward, limit=4), tiny(hidden_sizes=(4,))
    monkeypatch.setitem(gymnax.registration._registry, "Own-v0", lambda: toy)
    monkeypatch.setattr(gymnax, "registered_envs", [*gymnax.registered_envs, "Own-v0"])
    for value in (1.0, 2.0):
        monkeypatch.setitem(globals(), "reward", value)
        for result in (by_run(config, 0, env=toy), by_run(config.replace(env="Own-v0"), 0)):
            assert_close(result.metrics["episode_return"], np.full(4, 4 * value))


@pytest.mark.parametrize(
    "change",
    [
        {"env_kwargs": {"gravity": 30.0}},
        {"target_kl": 1e-9},
        {"schedules": {"gamma": "linear"}},
        {"activation": "relu"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_other_change_gets_its_own_program(change):
    before, after = (by_make_train(config, 0) for config in (FIRST, FIRST.replace(**change)))
    assert differ(before.state.learner.params, after.state.learner.params)


def test_fingerprints():
    def of(algorithm):
        return fingerprint(vars(algorithm))

    rnd, both = jppo.algorithms.rnd, lambda: jppo.combine(jppo.algorithms.spo(), rnd())
    assert of(both()) == of(both()) is not None
    assert len({of(rnd()), of(rnd(steps=2)), of(rnd(sizes=(3,))), None}) == 4
    assert len({fingerprint(x) for x in (1, 1.0, True, "1", np.ones(1), jnp.ones(2), [1])}) == 7
    assert fingerprint({"a": [lambda: 0]}) is fingerprint(Toy()) is None


@pytest.mark.parametrize("train", [by_make_train, by_make_sweep])
def test_the_users_code_may_hold_what_an_outer_transformation_traces(train):
    def norm(weight):
        def extra_loss(params, minibatch, predictions):
            return weight * predictions.entropy.mean()

        config = tiny(hidden_sizes=(4,), num_devices=1, total_timesteps=32)
        return train(config, 0, env=Toy(), extra_loss=extra_loss).metrics["grad_norm"].sum()

    assert_close(jax.vmap(norm)(jnp.array([0.5, 2.0]))[1], norm(2.0), 1e-4)


def test_a_patched_environment_is_made_anew(monkeypatch):
    def gravity():
        return jppo.make_ppo(FIRST)._trainer.model.env.params.gravity

    cartpole, params = gymnax.make("CartPole-v1")
    assert gravity() == pytest.approx(9.8)
    light = property(lambda self: params.replace(gravity=params.gravity / scale))
    monkeypatch.setattr(type(cartpole), "default_params", light)
    scale = 2
    assert gravity() == pytest.approx(4.9)
    scale = 4  # which jppo can't see
    jax.clear_caches()
    assert gravity() == pytest.approx(2.45)
