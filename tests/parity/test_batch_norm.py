import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, PartitionSpec

import jppo
from tests.parity.batch_norm import batch_norm, check_normalization
from tests.toys import assert_close


@pytest.mark.parametrize("num_devices", [1, 2, 4])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-6)])
def test_normalize_advantages(num_devices, dtype, tolerance):
    advantages = (np.random.default_rng(0).normal(size=(8, 16)) + np.arange(8)[:, None]).astype(
        dtype
    )
    normalize = jax.shard_map(
        lambda x: jppo.normalize_advantages(x, axis_name="d"),
        mesh=Mesh(jax.devices()[:num_devices], ("d",)),
        in_specs=PartitionSpec("d"),
        out_specs=PartitionSpec("d"),
    )
    with jax.enable_x64(dtype == "float64"):
        ours = np.asarray(jax.jit(normalize)(advantages))
    theirs = batch_norm(1)(torch.as_tensor(advantages).double().reshape(-1, 1))
    assert_close(ours, theirs.numpy().reshape(8, 16), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("num_devices", "mode"), [(1, "rollout"), (2, "rollout"), (4, "rollout"), (2, "running")]
)
def test_advantages_and_observation_statistics_in_learn(num_devices, mode):
    check_normalization(num_devices, mode)
