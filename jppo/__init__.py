"""Proximal Policy Optimization as pure JAX functions."""

from jppo.core.advantages import gae, normalize_advantages
from jppo.core.losses import policy_loss, value_loss
from jppo.offline.agent import OfflineAlgorithm
from jppo.offline.config import OfflineConfig
from jppo.offline.dataset import Dataset
from jppo.offline.sources import load_dataset, save_dataset
from jppo.offline.train import make_offline, offline_algorithm
from jppo.ppo.config import Config
from jppo.ppo.entry import PPO, make_ppo, make_train
from jppo.ppo.hyperparams import Hyperparams
from jppo.ppo.policy import Policy
from jppo.ppo.rollout import Rollout
from jppo.ppo.state import Result, State
from jppo.runs.entry import run, run_offline, run_sweep
from jppo.runs.loading import load_policy
from jppo.runs.process import setup
from jppo.storage.configs import load_config
from jppo.sweeps.plans import grid, plan_sweep, random_search
from jppo.sweeps.summary import summarize
from jppo.sweeps.sweep import make_sweep
from jppo.tools.checking import check_env
from jppo.tools.exports import export
from jppo.tools.playing import evaluate, record, save_gif
from jppo.tools.plots import plot

__all__ = [
    "PPO",
    "Config",
    "Dataset",
    "Hyperparams",
    "OfflineAlgorithm",
    "OfflineConfig",
    "Policy",
    "Result",
    "Rollout",
    "State",
    "check_env",
    "evaluate",
    "export",
    "gae",
    "grid",
    "load_config",
    "load_dataset",
    "load_policy",
    "make_offline",
    "make_ppo",
    "make_sweep",
    "make_train",
    "normalize_advantages",
    "offline_algorithm",
    "plan_sweep",
    "plot",
    "policy_loss",
    "random_search",
    "record",
    "run",
    "run_offline",
    "run_sweep",
    "save_dataset",
    "save_gif",
    "setup",
    "summarize",
    "value_loss",
]
