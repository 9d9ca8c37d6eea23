"""Proximal Policy Optimization as pure JAX functions."""

from jppo.core.advantages import gae, normalize_advantages
from jppo.core.losses import policy_loss, value_loss
from jppo.ppo.config import Config
from jppo.ppo.entry import PPO, make_ppo, make_train
from jppo.ppo.hyperparams import Hyperparams
from jppo.ppo.rollout import Rollout
from jppo.ppo.state import Result, State
from jppo.runs.process import setup
from jppo.sweeps.plans import grid, plan_sweep, random_search
from jppo.sweeps.summary import summarize
from jppo.sweeps.sweep import make_sweep

__all__ = [
    "PPO",
    "Config",
    "Hyperparams",
    "Result",
    "Rollout",
    "State",
    "gae",
    "grid",
    "make_ppo",
    "make_sweep",
    "make_train",
    "normalize_advantages",
    "plan_sweep",
    "policy_loss",
    "random_search",
    "setup",
    "summarize",
    "value_loss",
]
