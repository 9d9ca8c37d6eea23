"""Short runs against committed results. `make snapshots` renews them, after an intended change.

They run in float64, where the rounding that differs between CPUs stays far below the tolerance.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jppo
from jppo.migrations import FORMER_DEFAULTS
from tests.offline.data import columns, short
from tests.toys import assert_close, tiny

FILE = Path(__file__).parent / "fixtures/snapshots.json"
TOLERANCE = 1e-7
SMALL = {"hidden_sizes": (8,), "num_steps": 16, "total_timesteps": 192, "num_devices": 1}
CONFIGS = {
    "ppo": tiny(env="CartPole-v1", **SMALL, **FORMER_DEFAULTS),
    "ppo with memory": tiny(
        env="Pendulum-v1",
        env_kwargs={"max_steps_in_episode": 11},
        memory="lstm",
        memory_size=4,
        **SMALL | FORMER_DEFAULTS | {"normalize_obs": True},
    ),
    **{name: short(name) for name in ("bc", "awr", "td3bc")},
    "the defaults": tiny(env="CartPole-v1", **SMALL),
}


def snapshot(config):
    """The metrics, and for each array of parameters a sum that any change of an element moves."""
    with jax.enable_x64():
        if isinstance(config, jppo.Config):
            result = jax.jit(jppo.make_train(config))(jax.random.key(0))
        else:
            result = jax.jit(jppo.make_offline(config))(
                jax.random.key(0), jppo.load_dataset(columns())
            )
    metrics, params = jax.device_get((result.metrics, result.state.learner.params))
    sums = [np.sum(np.ravel(x) * np.cos(np.arange(x.size))) for x in jax.tree.leaves(params)]
    return {name: np.nan_to_num(x).tolist() for name, x in (metrics | {"params": sums}).items()}


@pytest.mark.parametrize("name", CONFIGS)
def test_results_have_not_changed(name):
    assert_close(snapshot(CONFIGS[name]), json.loads(FILE.read_text())[name], TOLERANCE)


if __name__ == "__main__":
    FILE.write_text(json.dumps({name: snapshot(c) for name, c in CONFIGS.items()}, indent=1) + "\n")
