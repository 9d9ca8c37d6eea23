"""Proximal Policy Optimization as pure JAX functions."""

from jppo import algorithms, migrations
from jppo.base.errors import InputError
from jppo.config.config import Config
from jppo.config.files import load_config
from jppo.config.hyperparams import Hyperparams
from jppo.config.offline import OfflineConfig
from jppo.envs.make import make_env
from jppo.evaluation.checking import check_env
from jppo.experiments.comparing.comparison import compare
from jppo.experiments.entry import run_experiment
from jppo.experiments.table import load_runs
from jppo.experiments.tuning.entry import tune
from jppo.extending.algorithm import Algorithm, Stream
from jppo.extending.combining import combine
from jppo.math.advantages import gae, normalize_advantages
from jppo.math.losses import policy_loss, value_loss
from jppo.offline.agent import OfflineAlgorithm
from jppo.offline.dataset import Dataset
from jppo.offline.sources import load_dataset, save_dataset
from jppo.offline.train import make_offline, offline_algorithm
from jppo.policy.acting import Predictions
from jppo.policy.networks.distributions import Distribution
from jppo.policy.policy import Policy
from jppo.ppo.agent import Agent
from jppo.ppo.minibatches import Minibatch
from jppo.ppo.rollout import Rollout
from jppo.ppo.state import State
from jppo.runs.diagnosis.entry import diagnose
from jppo.runs.diagnosis.finding import Finding
from jppo.runs.entry import run, run_offline, run_sweep
from jppo.runs.exports import export, to_torch
from jppo.runs.imports import load_sb3
from jppo.runs.loading import load_policy
from jppo.runs.plots import plot
from jppo.runs.policies import evaluate, record, save_video
from jppo.runs.process import setup
from jppo.runs.ratings import rate
from jppo.runs.summaries import summarize
from jppo.sweeps.plans import grid, plan_sweep, random_search
from jppo.sweeps.population import Population
from jppo.sweeps.sweep import make_sweep
from jppo.train.make_ppo import PPO, make_ppo
from jppo.train.make_train import make_train
from jppo.train.result import Result

migrations.register_moved_classes()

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
