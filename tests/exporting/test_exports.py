import jax
import numpy as np
import pytest

import jppo
from jppo.envs import spaces
from jppo.envs.base import detached
from jppo.exporting import formats
from tests.exporting.exported import CASES, check_export
from tests.toys import shaken, tiny


@pytest.mark.parametrize(
    "case",
    [c if c in ("masked", "lstm") else pytest.param(c, marks=pytest.mark.slow) for c in CASES],
)
def test_stablehlo_gives_the_same_actions_without_jppo(case, tmp_path):
    check_export(case, tmp_path / "policy.stablehlo")


def with_weights(case):
    """A policy of one of the `CASES`, without compiling its training."""
    obs_space, action_space, fields = CASES[case]
    env = detached(case, spaces.from_gym(obs_space), spaces.from_gym(action_space))
    ppo = jppo.make_ppo(tiny(**fields), env=env)
    like = jax.eval_shape(ppo.init, jax.random.key(0)).replace(collector=None)
    policy = ppo.policy(shaken(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)))
    moments = jax.tree.map(np.ones_like, policy.obs_moments)
    return policy.replace(obs_moments=moments, obs_clip=moments and 10.0)


def without_mask(act):
    return lambda obs: act(obs | {"action_mask": 1 + 0 * obs["action_mask"]})


def without_carry(act):
    return lambda obs, carry: act(obs, 0 * carry)


def a_little_off(act):
    return lambda obs: act(obs) + 0.01


@pytest.mark.parametrize(
    ("case", "spoil", "message"),
    [
        ("masked", without_mask, r"at step 1 of a batch of \d+ it gives \d where the policy gives"),
        ("stack", without_carry, "at step 2 of a batch of 1 it gives"),
        ("mlp", a_little_off, "at step 1 of a batch of 1 it gives"),
    ],
)
def test_a_file_that_acts_otherwise_leaves_the_older_one(
    case, spoil, message, tmp_path, monkeypatch
):
    (path := tmp_path / "policy.stablehlo").write_text("older")
    convert = formats._as_stablehlo
    monkeypatch.setattr(formats, "_as_stablehlo", lambda act, rows: convert(spoil(act), rows))
    with pytest.raises(ValueError, match=f"nothing was written: {message}"):
        jppo.export(with_weights(case), path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["older"]


def test_a_policy_that_has_diverged_is_not_exported(tmp_path):
    policy = with_weights("masked")
    policy = policy.replace(params=jax.tree.map(lambda x: x * np.nan, policy.params))
    with pytest.raises(ValueError, match="The policy gives NaN"):
        jppo.export(policy, tmp_path / "policy.stablehlo")
