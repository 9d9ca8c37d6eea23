"""SPO and the KL penalty against plain torch: losses, every gradient, and the parameters."""

import dataclasses

import numpy as np
import pytest

import jppo
from tests.parity.bridge import TOLERANCE, assert_parity, by_the_papers, run_both
from tests.parity.torch_ppo import MEMORY

VARIANTS = {
    "spo": (jppo.algorithms.spo(0.3), {"spo_eps": 0.3}),
    "kl_penalty": (jppo.algorithms.kl_penalty(kl_initial_beta=3), {"kl_beta": 3}),
}


def compare(name, continuous, dtype="float64", most_log_ratio=np.inf, **fields):
    (config, settings), (algorithm, own) = by_the_papers(**fields), VARIANTS[name]
    settings = dataclasses.replace(settings, **own)
    ours, theirs = run_both(
        config, settings, continuous, dtype, algorithm=algorithm, most_log_ratio=most_log_ratio
    )
    assert ("kl" in theirs.losses) == (name == "kl_penalty")
    assert_parity(ours, theirs, TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_float64(name, continuous):
    compare(name, continuous)


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_float32(name, continuous, each_path):
    """The ratios stop at 5, since SPO squares them.

    The largest that the batch has for the dual clip would give gradients near 800, which float32
    rounds by more than the tolerance.
    """
    compare(name, continuous, "float32", most_log_ratio=np.log(5))


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_with_a_memory_on_two_devices(name):
    compare(name, False, memory="gru", memory_size=MEMORY, chunk_length=8, num_devices=2)
