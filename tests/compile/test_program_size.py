"""Compile time follows the number of kernels in the program, so that number has a bound.

If a change passes a bound, look for the operations that it has added to plain PPO.
"""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest

# In a process of its own, with the compiler's settings as users have them.
CODE = """
import sys, jax, jppo
jppo.setup(1, compilation_cache=False, kernels=sys.argv[1] == "kernel")
sizes = {"num_envs": 4, "num_minibatches": 4}
ppo = jppo.make_ppo({"env": "CartPole-v1", "normalize_obs": False, **sizes})
key = jax.random.key(0)
for function, argument in ((ppo.init, key), (ppo.train_step, jax.eval_shape(ppo.init, key))):
    print(jax.jit(function).lower(argument).compile().as_text().count(" fusion("))
"""
MOST = {"kernel": (36, 212), "plain": (36, 267)}


@pytest.mark.slow
@pytest.mark.skipif(not version("jaxlib").startswith("0.10."), reason="each XLA fuses differently")
def test_the_number_of_kernels_in_init_and_in_an_update(each_path):
    env = {name: x for name, x in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-c", CODE, each_path]
    output = subprocess.check_output(command, env=env | {"JAX_PLATFORMS": "cpu"}, timeout=300)
    for count, most in zip(map(int, output.split()), MOST[each_path], strict=True):
        assert 0.8 * most < count <= most, output
