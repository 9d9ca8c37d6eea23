"""A second run of the same shape compiles nothing, and is never given a stale program."""

import contextlib
import gc
import weakref

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from jppo.compile import programs
from tests.toys import Toy, Walk, assert_close, assert_same, differ, tiny

FIRST = tiny(
    env="CartPole-v1", hidden_sizes=(5,), normalize_obs=True, schedules={"gamma": "cosine"}
)
SECOND = FIRST.replace(total_timesteps=32 * 300, learning_rate=3e-3, gamma=0.9, entropy_coef=0.1)
reward = 1.0


@contextlib.contextmanager
def compilations():
    """The names of the programs that are compiled within."""
    names = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "train",
    [
        by_run,
        by_make_train,
        by_make_sweep,
        by_run_sweep,
        on_a_host,
    ],
)
def test_another_seed_length_and_hyperparameters_compile_nothing(train):
    jax.clear_caches()
    with compilations() as names:
        train(FIRST, 0, algorithm=jppo.algorithms.spo(0.2))
    assert names
    with compilations() as names:
        reused = train(SECOND, 1, algorithm=jppo.algorithms.spo(0.3))
    assert names == []
    jax.clear_caches()
    fresh = train(SECOND, 1, algorithm=jppo.algorithms.spo(0.3))
    assert_same(reused.metrics, fresh.metrics, nan_ok=True)


@pytest.mark.slow
def test_the_users_own_code_is_reused_if_it_traces_alike():
    config = tiny(hidden_sizes=(4,))
    by_run(config, 0, env=Toy(reward=lambda s, action: 2.0, limit=4))
    with compilations() as names:
        result = by_run(config, 1, env=Toy(reward=lambda s, action: 1.0 + 1.0, limit=4))
    assert names == []
    assert result.metrics["eval_return"][-1] == 8


@pytest.mark.slow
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


class Paid(Walk):
    """Episodes of 5 steps that pay an attribute, a global, and the sum of a large array."""

    pay, table = 0.0, np.zeros(5000, np.float32)

    def step(self, key, state, action):
        paid = self.pay + reward + jnp.sum(self.table + 0 * state[0])
        return state, state, paid, False, False, {}


@pytest.mark.slow
def test_a_kept_function_and_an_evaluation_see_each_edit(monkeypatch):
    env, config, key = Paid(), tiny(hidden_sizes=(), num_epochs=1), jax.random.key(0)
    train, sweep = jppo.make_train(config, env=env), jppo.make_sweep(config, env=env)
    first = train(key)

    def returns():
        trained = [
            x.metrics["episode_return"][..., -1].item() for x in (train(key), sweep(key[None]))
        ]
        return {*trained, jppo.evaluate(first, 2).mean_return}

    assert returns() == {5}
    monkeypatch.setitem(globals(), "reward", 2.0)
    env.pay = 1.0
    assert returns() == {15}
    env.table = np.float32(np.arange(5000) == 2500)
    assert jppo.evaluate(first, 2).mean_return == 20


@pytest.mark.slow
@pytest.mark.parametrize("train", [by_run, on_a_host])
def test_an_edit_of_jppo_takes_effect(train, monkeypatch):
    assert train(FIRST, 0).metrics["policy_loss"].all()
    edited = (lambda log_ratio, advantages, **_: 0 * log_ratio).__code__
    monkeypatch.setattr(jppo.policy_loss, "__code__", edited)  # as IPython's autoreload does
    assert not train(FIRST, 0).metrics["policy_loss"].any()


def test_a_function_that_the_program_calls_is_never_an_earlier_one():
    def calling(found):
        return programs.Jit(lambda x: jax.pure_callback(lambda x: found + x, x, x))(jnp.zeros(()))

    assert [calling(1.0), calling(2.0)] == [1, 2]


def test_programs_that_read_different_arguments_are_told_apart():
    first, second = programs.Jit(lambda a, b: -a), programs.Jit(lambda a, b: -b)
    assert (first(1.0, 2.0), second(1.0, 2.0)) == (-1, -2)


def test_arrays_that_jax_passes_by_itself_are_not_an_earlier_programs():
    def reading(value):
        ref = jax.new_ref(jnp.float32(value))
        return programs.Jit(lambda x: x + ref[...])(1.0)

    assert [reading(1), reading(2)] == [2, 3]


@pytest.mark.slow
def test_evaluating_a_folder_again_compiles_nothing_and_holds_on_to_nothing(tmp_path):
    by_run(FIRST, 0, out=tmp_path)
    jppo.evaluate(tmp_path, 4)
    with compilations() as names:
        model = weakref.ref((policy := jppo.load_policy(tmp_path)).model)
        jppo.evaluate(policy, 4)
        del policy
        for _ in range(16):
            jppo.evaluate(tmp_path, 4)
    gc.collect()
    assert names == []
    assert model() is None


class Network(nn.Module):
    activation: object

    @nn.compact
    def __call__(self, obs):
        return self.activation(nn.Dense(2)(obs)) * jnp.array([1, -1]), nn.Dense(1)(obs)


def test_a_jitted_function_of_a_result_gets_its_own_network():
    def result(activation):
        train = jppo.make_train(tiny(), env=Walk(), network=Network(activation))
        like = jax.eval_shape(train, jax.random.key(0))
        ones = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), like)
        return ones.replace(_checksum=np.int32(like._origin.checksum))

    results = [result(jnp.abs), result(jnp.negative)]
    stacked = jax.tree.map(lambda *x: np.stack(x), *results)
    with pytest.raises(ValueError, match="no longer knows its network"):
        jax.tree.map(lambda x: x[1], stacked).policy  # noqa: B018
    act = jax.jit(lambda result: result.policy.act(jnp.ones(2))[0])
    assert [act(x) for x in results] == [0, 1]


@pytest.mark.slow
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


@pytest.mark.slow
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
    scale = 4
    assert gravity() == pytest.approx(2.45)
