"""Stable-Baselines3's defaults, on the tasks that Gymnasium has or that are written for it."""

import time
from typing import Any

import gymnasium
import numpy as np
import pandas as pd
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor

from benchmarks.untuned.tasks import Task


def can_run(task: Task) -> bool:
    return task.is_python or task.name in gymnasium.registry


def train(task: Task, seed: int) -> Any:
    """A row for each rollout, as in a table of `load_runs`."""
    torch.set_num_threads(1)  # the fastest for so small a network
    is_own = isinstance(task.env, type)
    env = task.env() if is_own else gymnasium.make(task.name.removeprefix("gymnasium/"))
    method = MaskablePPO if hasattr(env, "action_masks") else PPO
    is_dict = isinstance(env.observation_space, gymnasium.spaces.Dict)
    model = method("MultiInputPolicy" if is_dict else "MlpPolicy", env := Monitor(env), seed=seed)
    rows, counted, start = [], 0, time.perf_counter()
    while model.num_timesteps + model.n_steps <= task.steps:
        model.learn(model.n_steps, reset_num_timesteps=False)
        returns = env.get_episode_rewards()[counted:]
        counted += len(returns)
        mean = np.mean(returns) if returns else np.nan
        rows.append((model.num_timesteps, time.perf_counter() - start, len(returns), mean))
    table = pd.DataFrame(rows, columns=["step", "seconds", "episodes", "episode_return"])
    return table.assign(run=f"sb3 {task.name} {seed}", env=task.name, method="sb3", seed=seed)
