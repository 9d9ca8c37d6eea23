"""The goals, and the peers' published PPO settings.

Rejax's are from `configs/gymnax` in its repository, where those for MountainCar are marked as not
fitted. Pendulum's ask for 150,000 steps, but their `eval_freq` makes Rejax take 750,000, as here.
Stable-Baselines3's are from `hyperparams/ppo.yml` of its RL Zoo, where "lin" anneals to 0.
Brax's are from its training notebook. What is not named has the library's default.
"""

from typing import Any

# By the mean of greedy episodes.
CLASSIC = {
    "CartPole-v1": 475,
    "Acrobot-v1": -90,
    "Pendulum-v1": -200,
    "MountainCar-v0": -120,
    "MountainCarContinuous-v0": 90,
}
# By preset. Tianshou's at 1M steps, PQN's at 5.2M as the Ajax library measured it, and that of
# Pgx's PPO at 20M. For connect four it is a goal, in percent of the games.
BEST = {
    "gymnasium/HalfCheetah-v5": 5784,
    "gymnasium/Hopper-v5": 2609,
    "gymnasium/Walker2d-v5": 3589,
    "gymnasium/Ant-v4": 3258,
    "Asterix-MinAtar": 18.7,
    "Breakout-MinAtar": 70.7,
    "Freeway-MinAtar": 65.1,
    "SpaceInvaders-MinAtar": 154.7,
    "pgx/minatar-seaquest": 54,
    "pgx/connect_four": 90,
}


def _table(columns: str, rows: dict[str, tuple[Any, ...]]) -> dict[str, dict[str, Any]]:
    """Each row ends with a dict of further settings."""
    return {
        env: dict(zip(columns.split(), row, strict=True)) | more
        for env, (*row, more) in rows.items()
    }


# fmt: off
REJAX = _table(
    "total_timesteps num_envs num_steps num_epochs num_minibatches learning_rate max_grad_norm "
    "gamma gae_lambda ent_coef activation",
    {
        "CartPole-v1": (100_000, 5, 100, 5, 5, 7.5e-4, 0.5, 0.99, 0.95, 0.01, "tanh", {}),
        "Acrobot-v1": (100_000, 5, 100, 5, 5, 7.5e-4, 0.5, 0.99, 0.95, 0.01, "tanh",
            {"normalize_observations": True}),
        "Pendulum-v1": (750_000, 100, 100, 10, 10, 1e-3, 10, 0.995, 0.95, 0.0, "swish",
            {"normalize_observations": True}),
        "MountainCar-v0": (100_000, 10, 20, 5, 5, 2.5e-4, 0.5, 0.99, 0.98, 0.0, "tanh", {}),
        "MountainCarContinuous-v0": (200_000, 5, 100, 10, 10, 3e-4, 10, 0.9, 0.95, 0.0, "relu", {}),
    },
)
SB3 = _table(
    "n_timesteps n_envs normalize n_steps n_epochs gamma gae_lambda",
    {
        "CartPole-v1": (100_000, 8, False, 32, 20, 0.98, 0.8,
            {"batch_size": 256, "learning_rate": ["lin", 1e-3], "clip_range": ["lin", 0.2]}),
        "Acrobot-v1": (1_000_000, 16, True, 256, 4, 0.99, 0.94, {}),
        "Pendulum-v1": (100_000, 4, False, 1024, 10, 0.9, 0.95,
            {"learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}),
        "MountainCar-v0": (1_000_000, 16, True, 16, 4, 0.99, 0.98, {}),
        "MountainCarContinuous-v0": (20_000, 1, True, 8, 10, 0.9999, 0.9,
            {"batch_size": 256, "learning_rate": 7.77e-5, "ent_coef": 0.00429, "clip_range": 0.1,
             "max_grad_norm": 5, "vf_coef": 0.19, "use_sde": True,
             "policy_kwargs": {"log_std_init": -3.29, "ortho_init": False}}),
    },
)
# fmt: on
_BRAX_PENDULUMS = {
    "episode_length": 1000,
    "num_envs": 2048,
    "unroll_length": 5,
    "batch_size": 1024,
    "num_minibatches": 32,
    "num_updates_per_batch": 4,
    "discounting": 0.97,
    "learning_rate": 3e-4,
    "entropy_cost": 0.01,
    "reward_scaling": 10,
    "normalize_observations": True,
}
BRAX = {
    "inverted_pendulum": _BRAX_PENDULUMS | {"num_timesteps": 2_000_000},
    "inverted_double_pendulum": _BRAX_PENDULUMS | {"num_timesteps": 5_000_000},
}
