"""Losses, the gradient of every step, and the final parameters, against plain torch."""

import dataclasses

import pytest

from tests.parity.bridge import TOLERANCE, assert_parity, by_the_papers, named, run_both
from tests.parity.torch_ppo import MEMORY, Settings

SHORT = {"num_epochs": 3, "num_minibatches": 4}


@pytest.mark.slow
def test_the_named_config_as_it_comes(continuous, dtype):
    """All 320 steps, through jppo's own flat Adam."""
    assert_parity(*run_both(named(), Settings(), continuous, dtype, record=False), TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({}, {}),
        ({"advantage_norm": "rollout"}, {"normalize": True}),
        ({"dual_clip": None}, {"dual_clip": None}),
        ({"value_clip": None}, {"clip_value": False}),
        ({"max_grad_norm": 0.5}, {"max_grad_norm": 0.5, "clip_like_torch": False}),
    ],
    ids=["plain", "normalized", "no dual clip", "no value clip", "gradient clip"],
)
def test_the_named_config_with_each_option_switched(continuous, fields, settings):
    ours, theirs = run_both(named(**SHORT, **fields), Settings(**settings), continuous)
    assert_parity(ours, theirs, 1e-8)


def test_torchs_own_gradient_clip_differs_by_no_more_than_its_eps():
    """It scales by c / (norm + 1e-6), which for norm > c is off by 1e-6 / c at most."""
    ours, theirs = run_both(named(**SHORT, max_grad_norm=0.5), Settings(max_grad_norm=0.5), False)
    assert theirs.losses["grad_norm"] > 0.5
    assert_parity(ours, theirs, 1e-6 / 0.5)


def test_the_default_formulas_follow_the_papers(continuous, dtype):
    assert_parity(*run_both(*by_the_papers(), continuous, dtype), TOLERANCE[dtype])


def test_a_shared_torso():
    assert_parity(*run_both(*by_the_papers(shared_torso=True), continuous=True), 1e-8)


@pytest.mark.parametrize(("num_devices", "continuous"), [(2, False), (4, True)])
def test_several_devices_equal_one_torch_process(num_devices, continuous):
    config, settings = by_the_papers(num_devices=num_devices, max_grad_norm=0.5)
    settings = dataclasses.replace(settings, max_grad_norm=0.5, clip_like_torch=False)
    assert_parity(*run_both(config, settings, continuous), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["lstm", "gru", "mingru"])
def test_memory_with_a_separate_critic(memory, continuous):
    """Chunks of 8 from carries that differ between actor and critic, with resets inside them."""
    config, settings = by_the_papers(memory=memory, memory_size=MEMORY, chunk_length=8)
    assert_parity(*run_both(config, settings, continuous), 1e-8)
