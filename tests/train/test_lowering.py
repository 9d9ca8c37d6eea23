"""What crosses between devices, read from programs lowered for hardware that isn't here."""

import math
import re

import jax
import pytest

import jppo
from tests.toys import tiny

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
