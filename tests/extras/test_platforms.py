"""The suites under the settings that are usual on accelerators."""

import re

import jax
import pytest

import jppo
from tests.toys import tiny

NAMES = [
    "brax/inverted_pendulum",
    "playground/CartpoleBalance",
    "jumanji/Snake-v1",
    "pgx/kuhn_poker",
    "navix/Navix-Empty-5x5-v0",
    "jaxmarl/MPE_simple_spread_v3",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_suite_takes_keys_of_another_generator_and_computes_in_full_float32(name):
    config = tiny(env=name, num_devices=1, encoder="mlp", hidden_sizes=())
    with jax.default_prng_impl("rbg"):
        ppo = jppo.make_ppo(config)
        env, key = ppo._trainer.model.env, jax.random.key(0)
        jax.eval_shape(lambda: ppo.collect(ppo.init(key)))

        def play(key):
            return env.step(key, env.reset(key, env.params)[1], env.example_action(), env.params)

        text = jax.jit(play).trace(key).lower(lowering_platforms=("cuda",)).as_text()
    found = set(re.findall(r"dot_general.*precision = \[(\w+).*f32>$", text, re.M))
    assert found == {"HIGHEST"} if name in NAMES[:2] else found <= {"HIGHEST"}


def test_the_generator_can_change_within_a_process():
    for generator in ("rbg", "threefry2x32", "rbg"):
        with jax.default_prng_impl(generator):
            ppo = jppo.make_ppo(tiny(env="pgx/kuhn_poker", num_devices=1))
            assert jax.eval_shape(ppo.init, jax.random.key(0)).collector.key.shape == (4, 2)
