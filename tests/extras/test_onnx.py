import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import jppo
from jppo.envs import spaces
from jppo.envs.base import detached
from tests.exporting.exported import CASES, check_export
from tests.toys import assert_close, shaken, tiny

CUMSUM = jnp.cumsum


@pytest.mark.parametrize("case", CASES)
def test_onnx_gives_the_same_actions_without_jppo(case, tmp_path):
    check_export(case, tmp_path / "policy.onnx")


class Layers(nn.Module):
    layers: object

    @nn.compact
    def __call__(self, obs):
        return self.layers(nn.Conv(2, (3, 3))(obs["image"]) + obs["light"][:, None, None])


def camera_policy(layers, dtype=np.float32):
    seen = {"image": spaces.Box(0, 1, (9, 8, 3), dtype), "light": spaces.Box(0, 1, (1,), dtype)}
    env = detached("camera", seen, spaces.Box(-9, 9, (2,), dtype))
    config = tiny(hidden_sizes=(), normalize_obs=True, scale_actions=False, num_devices=1)
    ppo = jppo.make_ppo(config, env=env, encoder=Layers(layers))
    return ppo.policy(shaken(ppo.init(jax.random.key(0)), 0.1))


def pooled(x):
    x = nn.max_pool(jnp.pad(x, ((0, 0), (1, 2), (0, 1), (0, 0))), (3, 3), (2, 2), "SAME")
    x = jax.checkpoint(lambda x: nn.avg_pool(x, (2, 3), padding="SAME"))(x)
    return nn.pooling.min_pool(x, (2, 2), (2, 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pooling_and_padding_are_exported_and_leave_no_trace(dtype, tmp_path, caplog):
    rng = np.random.default_rng(0)
    obs = {"image": rng.random((3, 9, 8, 3), np.float32), "light": rng.random((3, 1), np.float32)}
    with jax.enable_x64(dtype is np.float64):
        policy = camera_policy(pooled, np.dtype(dtype))
        assert "float64" not in jppo.export(policy, tmp_path / "policy.onnx")
        expected = policy.act(obs)[0]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert_close(session.run(None, {f"obs.{k}": x for k, x in obs.items()})[0], expected)
    assert not caplog.records
    assert jnp.cumsum is CUMSUM


def test_what_onnx_lacks_is_refused_and_leaves_the_older_file(tmp_path):
    (path := tmp_path / "policy.onnx").write_text("older")
    policy = camera_policy(lambda x: jax.lax.pad(x, 0.0, [(0, 0, 0), *[(0, 0, 1)] * 3]))
    with pytest.raises(ValueError, match=r"nothing was written: .+ or export as StableHLO"):
        jppo.export(policy, path)
    assert path.read_text() == "older"
