"""Whether the default device computes what plain XLA does on the CPU, as a worker.

Rounding grows over a run. So both start from one key, collect from the same state, and learn from
the same rollout, in full float32. On a CPU, this compares the kernel with plain XLA.
"""

from typing import Any

import jax
import numpy as np
import optax

import jppo
from benchmarks.workers import Prepared, serve

CONFIGS: dict[str, dict[str, Any]] = {
    "LSTM": {"env": "Pendulum-v1", "memory": "lstm"},
    "CNN": {"env": "Breakout-MinAtar"},
}
SIZES = {"num_envs": 16, "num_steps": 16, "num_minibatches": 2, "num_epochs": 2, "num_devices": 1}
# Of the size of the CPU's own result. Adam magnifies the rounding of a gradient that is near 0.
TOLERANCES = {"first weights": 1e-4, "rollout": 1e-4, "change of the weights": 1e-2}


def differences(fields: dict[str, Any]) -> dict[str, float]:
    config, host = jppo.Config(matmul_precision="highest", **SIZES, **fields), jax.device_get
    jppo.setup(compilation_cache=False, kernels=False)
    with jax.default_device("cpu"):
        ppo = jppo.make_ppo(config)
        first = host(ppo.init(jax.random.key(0)))
        state, rollout = host(ppo.collect(first))
        learned = host(ppo.learn(state, rollout)[0])
    jppo.setup(compilation_cache=False)
    ppo = jppo.make_ppo(config)
    ours = ppo.init(jax.random.key(0)), ppo.collect(first)[1], ppo.learn(state, rollout)[0]

    def compared(first: jppo.State, rollout: jppo.Rollout, learned: jppo.State) -> list[Any]:
        steps = rollout.obs, rollout.rewards, rollout.log_probs, rollout.values, rollout.next_values
        change = optax.tree.sub(learned.learner.params, state.learner.params)
        return [[first.learner.params], steps, [change]]

    pairs = zip(compared(*host(ours)), compared(first, rollout, learned), strict=True)
    found = (float(np.max([*map(relative_error, *pair)])) for pair in pairs)
    return dict(zip(TOLERANCES, found, strict=True))


def relative_error(ours: Any, theirs: Any) -> float:
    x, y = (
        np.concatenate([*map(np.ravel, jax.tree.leaves(t))], dtype=float) for t in (ours, theirs)
    )
    return float(np.linalg.norm(x - y) / max(np.linalg.norm(y), 1e-30))


def check(_: None) -> Prepared:
    found = {name: differences(fields) for name, fields in CONFIGS.items()}
    return list, {
        "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "platform": jax.default_backend(),
        "differences": found,
        "agrees": all(x[name] < most for x in found.values() for name, most in TOLERANCES.items()),
    }


if __name__ == "__main__":
    serve({"check": check})
