"""TD3+BC by jppo and by Tianshou, as workers, on the same random data of Hopper's sizes."""

from importlib.metadata import version
from typing import Any

import numpy as np

from benchmarks.workers import Prepared, serve

OBS, ACTIONS, EPISODE, BATCH = 11, 3, 1000, 256


def random_columns(rows: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        "observations": rng.standard_normal((rows, OBS), np.float32),
        "actions": rng.uniform(-1, 1, (rows, ACTIONS)).astype(np.float32),
        "rewards": rng.random(rows, np.float32),
        "terminals": rng.random(rows) < 0.5 / EPISODE,
        "timeouts": np.arange(rows) % EPISODE == EPISODE - 1,
        "next_observations": rng.standard_normal((rows, OBS), np.float32),
    }


def prepare_jppo(work: dict[str, Any]) -> Prepared:
    """Each run includes the preprocessing and the networks' initialization."""
    import jax

    import jppo

    jppo.setup(compilation_cache=False)
    fields = {
        "hidden_sizes": work["hidden_sizes"],
        "gradient_steps": work["steps"],
        "batch_size": BATCH,
    }
    train = jax.jit(
        jppo.make_offline(jppo.OfflineConfig(algorithm="td3bc", normalize_obs=False, **fields))
    )
    data = jax.device_put(jppo.load_dataset(random_columns(work["rows"])))

    def run() -> object:
        return jax.block_until_ready(train(jax.random.key(0), data))

    run()
    return run, {"version": version("jppo")}


def prepare_tianshou(work: dict[str, Any]) -> Prepared:
    """Only its `update` calls are timed, without its trainer around them."""
    import gymnasium
    from tianshou.algorithm import TD3BC
    from tianshou.algorithm.modelfree.ddpg import ContinuousDeterministicPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import ReplayBuffer
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.continuous import ContinuousActorDeterministic, ContinuousCritic
    from tianshou.utils.torch_utils import policy_within_training_step

    sizes, data = (
        {"state_shape": OBS, "hidden_sizes": work["hidden_sizes"]},
        random_columns(work["rows"]),
    )
    *steps, next_obs = data.values()
    buffer = ReplayBuffer.from_data(*steps, data["terminals"] | data["timeouts"], next_obs)
    actor = ContinuousActorDeterministic(preprocess_net=Net(**sizes), action_shape=ACTIONS)
    first, second = (
        ContinuousCritic(preprocess_net=Net(**sizes, action_shape=ACTIONS, concat=True))
        for _ in range(2)
    )
    algorithm = TD3BC(
        policy=ContinuousDeterministicPolicy(
            actor=actor, action_space=gymnasium.spaces.Box(-1, 1, (ACTIONS,))
        ),
        critic=first,
        critic2=second,
        n_step_return_horizon=3,
        **{
            f"{name}_optim": AdamOptimizerFactory(lr=1e-3)
            for name in ("policy", "critic", "critic2")
        },
    )

    def run() -> None:
        with policy_within_training_step(algorithm.policy):
            for _ in range(work["steps"]):
                algorithm.update(buffer, BATCH)

    run()
    return run, {"version": version("tianshou")}


if __name__ == "__main__":
    serve({"jppo": prepare_jppo, "tianshou": prepare_tianshou})
