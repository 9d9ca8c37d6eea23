# The public names. Each is imported when it is first used, which keeps the command line quick.

from . import algorithms
from .base.errors import InputError
from .config.config import Config
from .config.files import load_config
from .config.hyperparams import Hyperparams
from .config.offline import OfflineConfig
from .envs.make import make_env
from .evaluation.checking import check_env
from .experiments.comparing.comparison import compare
from .experiments.entry import run_experiment
from .experiments.table import load_runs
from .experiments.tuning.entry import tune
from .extending.algorithm import Algorithm, Stream
from .extending.combining import combine
from .math.advantages import gae, normalize_advantages
from .math.losses import policy_loss, value_loss
from .offline.agent import OfflineAlgorithm
from .offline.dataset import Dataset
from .offline.sources import load_dataset, save_dataset
from .offline.train import make_offline, offline_algorithm
from .policy.acting import Predictions
from .policy.networks.distributions import Distribution
from .policy.policy import Policy
from .ppo.agent import Agent
from .ppo.minibatches import Minibatch
from .ppo.rollout import Rollout
from .ppo.state import State
from .runs.diagnosis.entry import diagnose
from .runs.diagnosis.finding import Finding
from .runs.entry import run, run_offline, run_sweep
from .runs.exports import export, to_torch
from .runs.imports import load_sb3
from .runs.loading import load_policy
from .runs.plots import plot
from .runs.policies import evaluate, record, save_video
from .runs.process import setup
from .runs.ratings import rate
from .runs.summaries import summarize
from .sweeps.plans import grid, plan_sweep, random_search
from .sweeps.population import Population
from .sweeps.sweep import make_sweep
from .train.make_ppo import PPO, make_ppo
from .train.make_train import make_train
from .train.result import Result

__all__ = [
    "PPO",
    "Agent",
    "Algorithm",
    "Config",
    "Dataset",
    "Distribution",
    "Finding",
    "Hyperparams",
    "InputError",
    "Minibatch",
    "OfflineAlgorithm",
    "OfflineConfig",
    "Policy",
    "Population",
    "Predictions",
    "Result",
    "Rollout",
    "State",
    "Stream",
    "algorithms",
    "check_env",
    "combine",
    "compare",
    "diagnose",
    "evaluate",
    "export",
    "gae",
    "grid",
    "load_config",
    "load_dataset",
    "load_policy",
    "load_runs",
    "load_sb3",
    "make_env",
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
    "rate",
    "record",
    "run",
    "run_experiment",
    "run_offline",
    "run_sweep",
    "save_dataset",
    "save_video",
    "setup",
    "summarize",
    "to_torch",
    "tune",
    "value_loss",
]
