"""What each platform runs, and what crosses between devices, read from lowered programs."""

import math
import re

import chex
import jax
import jax.numpy as jnp
import pytest

import jppo
from jppo.compile.kernels import library
from jppo.evaluation import episodes
from jppo.math.statistics import sum_episodes
from jppo.policy.parts import Parts
from jppo.runs.jobs.compiled import agent_job
from tests.toys import Toy, tiny

COLLECTIVES = r"all[_-]reduce|all[_-]gather|all[_-]to[_-]all|reduce[_-]scatter|collective[_-]\w+"
CONFIG = tiny(
    env="CartPole-v1",
    num_envs=512,
    total_timesteps=10**6,
    hidden_sizes=(8,),
    normalize_obs=True,
    target_kl=0.01,
)


def lowered(config, platform):
    """The text of the train step, and the number of parameters."""
    ppo = jppo.make_ppo(config)
    state = jax.eval_shape(ppo.init, jax.random.key(0))
    exported = jax.export.export(jax.jit(ppo.train_step), platforms=[platform])(state)
    assert (exported.platforms, exported.nr_devices) == ((platform,), config.num_devices)
    return exported.mlir_module(), sum(x.size for x in jax.tree.leaves(state.learner.params))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_one_device_has_no_collective_and_no_callback(platform):
    text, _ = lowered(CONFIG.replace(num_devices=1), platform)
    assert "stablehlo.dot_general" in text
    assert not re.search(rf"stablehlo\.({COLLECTIVES})|custom_call @\w*callback", text)


@pytest.mark.parametrize(
    ("platform", "memory"), [("cuda", "none"), ("tpu", "none"), ("cuda", "gru")]
)
def test_eight_devices_exchange_one_gradient_and_a_few_statistics(platform, memory):
    text, parameters = lowered(CONFIG.replace(num_devices=8, memory=memory), platform)
    found = re.findall(rf"stablehlo\.({COLLECTIVES})", text)
    assert set(found) == {"all_reduce"}
    shapes = re.findall(r"stablehlo\.all_reduce.*?\}\) : \(tensor<([\dx]*)[a-z]\d+>\)", text, re.S)
    *statistics, gradient = sorted(math.prod(map(int, re.findall(r"\d+", s))) for s in shapes)
    assert len(shapes) == len(found) == 14
    assert gradient == parameters + 7  # with the loss and the diagnostics
    assert max(statistics) <= max(8, CONFIG.num_epochs * CONFIG.num_minibatches)  # a count for each


def test_ten_times_the_steps_is_the_same_program_to_compile():
    def without_numbers(total_timesteps):
        train = jppo.make_train(CONFIG.replace(num_devices=1, total_timesteps=total_timesteps))
        return re.sub(r"\d+", "", jax.jit(train).lower(jax.random.key(0)).as_text())

    assert without_numbers(10**5) == without_numbers(10**6)


@pytest.mark.slow
def test_the_compiler_adds_no_exchange_of_its_own():
    def collectives(function, *args):
        text = jax.jit(function).lower(*args).compile().as_text()
        return set(re.findall(rf" ({COLLECTIVES})(?:-start)?\(", text))

    config, key = CONFIG.replace(num_devices=2), jax.random.key(0)
    assert collectives(jppo.make_train(config), key) == {"all-reduce"}
    assert collectives(jppo.make_sweep(config), jax.random.split(key)) == set()


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"memory": "lstm"},
        {"env": "Breakout-MinAtar"},
        {"env": "Pendulum-v1", "action_distribution": "beta"},
    ],
    ids=str,
)
def test_on_an_accelerator_every_loop_has_a_fixed_length(fields):
    def data_dependent_loops(platform):
        text, _ = lowered(CONFIG.replace(num_devices=1, target_kl=None, **fields), platform)
        conditions = re.findall(r"stablehlo\.while.*?cond \{(.*?)\} do \{", text, re.S)
        assert conditions
        return sum("stablehlo.compare LT" not in condition for condition in conditions)

    assert [data_dependent_loops(platform) for platform in ("cpu", "cuda", "tpu")] == [1, 0, 0]


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_each_platform_gets_its_own_convolutions_and_heads(platform):
    library.switch(False)
    text, _ = lowered(CONFIG.replace(num_devices=1, env="Breakout-MinAtar"), platform)
    has_matrix_vector_product = re.search(r"dot_general.*tensor<512x8xf32>, tensor<8xf32>", text)
    assert ("stablehlo.convolution" in text) == (platform != "cpu")
    assert bool(has_matrix_vector_product) == (platform == "cpu")


def test_the_kernel_is_in_the_cpus_program_alone(instruction_sets):
    library.switch(True)
    ppo = jppo.make_ppo(CONFIG.replace(num_devices=1))
    traced = jax.jit(ppo.train_step).trace(jax.eval_shape(ppo.init, jax.random.key(0)))
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert (library.TARGET in text) == (platform == "cpu")


@pytest.mark.parametrize(("platform", "batch"), [("cpu", ""), ("cuda", "5x6x"), ("tpu", "5x6x")])
def test_the_seeds_of_a_sweep_are_initialized_at_once_except_on_a_cpu(platform, batch):
    init = jax.jit(jax.vmap(jppo.make_ppo(CONFIG.replace(num_devices=1, hidden_sizes=(8, 8))).init))
    text = init.trace(jax.random.split(jax.random.key(0), 5)).lower(lowering_platforms=(platform,))
    factorized = re.findall(r"custom_call @\w*(?:geqrf|Qr).*? : \(tensor<(\w+)>", text.as_text())
    assert factorized == [f"{batch}64x8xf32"]


@pytest.mark.parametrize("precision", [None, "high", "highest"])
def test_the_precision_reaches_every_product(precision):
    config = CONFIG.replace(num_devices=1, env=None, memory="gru", matmul_precision=precision)
    toy = Toy(reward=lambda s, action: jnp.full(3, s.secret) @ jnp.arange(3.0))
    ppo = jppo.make_ppo(config, env=toy, algorithm=jppo.algorithms.rnd(sizes=(4,)))
    state = jax.eval_shape(ppo.init, jax.random.key(0))

    def precisions(function):
        text = jax.jit(function).trace(state).lower(lowering_platforms=("cuda",)).as_text()
        found = re.findall(r"dot_general.*precision = \[(\w+)", text)
        assert len(found) == text.count("stablehlo.dot_general")
        return found

    with jax.default_matmul_precision(None):
        training = precisions(ppo.train_step)
        acting = precisions(lambda state: ppo.policy(state).act(state.collector.obs))
    assert set(acting) == {(precision or "default").upper()}
    if precision is None:  # the environment's one product alone
        training.remove("HIGHEST")
    assert set(training) == set(acting)


def test_the_runner_gives_its_state_away():
    job = agent_job(tiny(env="CartPole-v1", hidden_sizes=(4,)), 0, Parts())
    state = job.start()
    next(job.advance(state, 1, None, False))
    assert all(x.is_deleted() for x in jax.tree.leaves(state))


def lowered_for(platform, function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(("platform", "turns"), [("cpu", 128), ("cuda", 8), ("tpu", 8)])
def test_an_accelerator_unrolls_gae_and_the_sums_of_episodes(platform, turns):
    def both(x):
        flags = {"terminated": x > 1, "truncated": x > 2}
        estimates = jppo.gae(rewards=x, values=x, next_values=x, **flags, gamma=0.9, gae_lambda=0.8)
        return estimates, sum_episodes(x[0], x, x > 1)

    text = lowered_for(platform, both, jnp.zeros((128, 3)))
    lengths = re.findall(r"cond \{\s+\S+ = stablehlo.constant dense<(\d+)>", text)
    assert lengths == [str(turns)] * 2


def test_an_accelerators_evaluation_checks_for_its_end_once_in_ten_steps():
    ppo, key = jppo.make_ppo(CONFIG.replace(num_devices=1)), jax.random.key(0)
    policy = jax.eval_shape(lambda: ppo.policy(ppo.init(key)))
    tally = jax.eval_shape(lambda x: episodes.start_tally(x, key, 4), policy)

    def has_ten_turns(platform):
        text = lowered_for(platform, lambda *x: episodes.score(*x, greedy=True), policy, tally, 9)
        return bool(re.search(r"cond \{\s+\S+ = stablehlo.constant dense<10>", text))

    assert [has_ten_turns(x) for x in ("cpu", "cuda", "tpu")] == [False, True, True]


@pytest.mark.slow
def test_the_accelerators_forms_give_the_cpus_results(monkeypatch):
    def outcome():
        config = tiny(env="CartPole-v1", num_steps=20, hidden_sizes=(4,))  # no multiple of 16
        result = jppo.run(config, progress=False)
        played = jppo.evaluate(result, 16, greedy=False, max_steps=23)  # nor of 10
        assert 0 < played.finished.sum() < 16
        return result.metrics, played.returns, played.lengths, played.finished

    expected = outcome()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    found, expected = jax.tree.map(jnp.nan_to_num, (outcome(), expected))
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-6)
