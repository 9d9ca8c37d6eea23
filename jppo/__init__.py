"""Proximal Policy Optimization as pure JAX functions."""

from jppo.core.advantages import gae, normalize_advantages
from jppo.core.losses import policy_loss, value_loss
from jppo.ppo.config import Config
from jppo.ppo.entry import PPO, make_ppo, make_train
from jppo.ppo.hyperparams import Hyperparams
from jppo.ppo.rollout import Rollout
from jppo.ppo.state import Result, State
from jppo.runs.process import setup

__all__ = [
    "PPO",
    "Config",
    "Hyperparams",
    "Result",
    "Rollout",
    "State",
    "gae",
    "make_ppo",
    "make_train",
    "normalize_advantages",
    "policy_loss",
    "setup",
    "value_loss",
]
