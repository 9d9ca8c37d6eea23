"""The throughput workloads. All have separate actors and critics, and a clipped value loss."""

from dataclasses import dataclass
from typing import Any

ROBOT = "robot"  # the environment in `robot.py`


@dataclass(frozen=True, kw_only=True)
class Workload:
    """`updates` sets the length of one timed run, and `peer` is what jppo is compared with.

    A slow peer runs for `peer_scale` of that length. An `instruction_set` holds both the kernel and
    XLA. `unroll` replaces that of GAE and of the episodes' sums on an accelerator.
    """

    env: str = "CartPole-v1"
    num_envs: int = 4
    num_steps: int = 128
    num_minibatches: int = 4
    num_epochs: int = 4
    gamma: float = 0.99
    entropy_coef: float = 0.01
    init_std: float = 1.0
    normalize_obs: bool = False
    activation: str = "tanh"
    seeds: int = 1
    hidden_sizes: tuple[int, ...] = (64, 64)
    encoder: str = "mlp"
    memory: str = "none"
    num_devices: int | None = None
    compute_dtype: str = "float32"
    xla_flags: str = ""
    instruction_set: str | None = None
    unroll: int | None = None
    updates: int
    peer: str = "rejax"
    peer_scale: float = 1

    @property
    def timesteps(self) -> int:
        """The steps of one seed."""
        return self.updates * self.num_envs * self.num_steps


WORKLOADS = {
    "small": Workload(updates=400),
    "sweep": Workload(seeds=32, updates=32),
    "wide": Workload(num_envs=2048, num_steps=32, num_minibatches=16, updates=8),
    "pixels": Workload(
        env="Breakout-MinAtar", num_envs=64, num_minibatches=8, activation="relu", updates=24
    ),
    "pendulum": Workload(  # the setting of rl-tools' own benchmark
        env="Pendulum-v1",
        num_steps=1024,
        num_minibatches=16,
        num_epochs=2,
        gamma=0.9,
        entropy_coef=0.0,
        init_std=2.0,
        normalize_obs=True,
        updates=74,
    ),
    "robot": Workload(
        env=ROBOT, num_envs=512, num_steps=32, hidden_sizes=(256, 256), activation="elu", updates=3
    ),
    "conv": Workload(
        env="Breakout-MinAtar",
        num_envs=64,
        num_minibatches=8,
        activation="relu",
        encoder="cnn",
        updates=3,
        peer_scale=1 / 3,
    ),
    "recurrent": Workload(memory="lstm", updates=192, peer="sb3_contrib", peer_scale=1 / 48),
    "mingru": Workload(memory="mingru", updates=192, peer="jppo_lstm"),
}

# The last release's defaults. Benchmarks that are not about the defaults start from these.
PINNED: dict[str, Any] = {
    "normalize_obs": False,
    "learning_rate": 1e-3,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "entropy_coef": 0.0,
    "max_grad_norm": 0.5,
}
LEARNING_RATE = 2.5e-4
CLIP_EPS = 0.2
MAX_GRAD_NORM = 0.5
