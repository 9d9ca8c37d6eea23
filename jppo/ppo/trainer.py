"""`Trainer`: all that is fixed during a run."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jppo.base.types import AxisName, Scalar, float_dtype
from jppo.compile.programs import Jit
from jppo.config.config import Config
from jppo.config.hyperparams import Hyperparams, scheduled
from jppo.config.schedules import Schedule
from jppo.policy.learner import Learner
from jppo.policy.model import Model
from jppo.policy.optimizer import Optimizer
from jppo.policy.policy import Policy
from jppo.ppo.agent import Agent
from jppo.ppo.rollout import Rollout
from jppo.ppo.stages import Stages
from jppo.ppo.state import State

if TYPE_CHECKING:
    from jppo.extending.algorithm import Algorithm


@dataclass(frozen=True)
class Source:
    """Where rollouts come from. It keeps its own state in `collector.source` and `learner.source`.

    Attributes:
        init: `(trainer, state, keys) -> state` starts this device's environments, one for each key.
        collect: `(trainer, state) -> (state, rollout)`, which changes only the collector.
        learn: `(trainer, state, rollout) -> (state, metrics)`: PPO's, or something around that.
    """

    init: Callable[["Trainer", State, jax.Array], State]
    collect: Callable[["Trainer", State], tuple[State, Rollout]]
    learn: Callable[["Trainer", State, Rollout], tuple[State, dict[str, jax.Array]]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Trainer:
    """Made by `make_trainer`. It is compared by identity, so that it can be static under `jit`.

    Attributes:
        config: With every field resolved.
        fast_model: The same `model` with the kernel, which is the one that is trained.
        algorithm: What the `stages` were made from.
        axis_name: That of the devices over which the environments are split, or None.
        chose_to_split: Whether jppo, and not the user, chose to split them.
        info_keys: The entries of the environment's info that a rollout keeps.
        schedules: The config's, with the annealing of the learning rate.
        unused: The config's fields that have no effect here, and what each would need.
        progress_per_step: One over the run's length. It may be traced.
    """

    config: Config
    model: Model
    fast_model: Model
    algorithm: "Algorithm"
    stages: Stages
    source: Source
    optimizer: Optimizer
    axis_name: AxisName
    chose_to_split: bool
    info_keys: tuple[str, ...]
    schedules: Mapping[str, Schedule]
    unused: Mapping[str, str]
    progress_per_step: Scalar

    def agent(self, state: State) -> Agent:
        """What the stages are given, and what acts in training."""
        learner = state.learner
        hyperparams, progress = self._in_force(learner)
        return Agent(
            config=self.config,
            hyperparams=hyperparams,
            progress=progress,
            opt_state=learner.opt_state,
            _extras=learner.extras,
            _local=state.collector.local,
            _returns=learner.statistics.returns,
            _weights=Policy.of(
                self.fast_model, learner.replace(eval_params=None), hyperparams.obs_clip
            ),
            _optimizer=self.optimizer,
            _stages=self.stages,
            _axis_name=self.axis_name,
        )

    def policy(self, learner: Learner) -> Policy:
        """What is evaluated and exported."""
        hp = self._in_force(learner)[0] if "obs_clip" in self.schedules else learner.hyperparams
        return Policy.of(self.model, learner, hp.obs_clip)

    def _in_force(self, learner: Learner) -> tuple[Hyperparams, jax.Array]:
        """The hyperparameters of the learner's next update, and the run's progress."""
        hp, progress = learner.hyperparams, learner.progress(self.progress_per_step)
        hp = dataclasses.replace(hp, learning_rate=hp.learning_rate * learner.lr_scale)
        return scheduled(hp, self.schedules, progress), progress

    @property
    def length(self) -> np.ndarray:
        """The run's length as a compiled program takes it, and hands it to `with_length`."""
        return np.asarray(self.progress_per_step, float_dtype())

    def with_length(self, length: jax.Array) -> "Trainer":
        return dataclasses.replace(self, progress_per_step=length)

    def jit(self, function: Callable[..., Any], **options: Any) -> Jit:
        """`function(trainer, *args)` as `(length, *args)`, so that one program serves all runs."""

        def bound(length: jax.Array, *args: Any) -> Any:
            with self.model.precision():
                return function(self.with_length(length), *args)

        return Jit(bound, **options)
