"""`Job`: all that the runner knows about what it runs."""

import abc
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jppo.core.types import PyTree
from jppo.jobs import hosts
from jppo.jobs.arenas import MAX_STEPS, Arena, open_arena
from jppo.ppo.context import Context
from jppo.ppo.episodes import Evaluation
from jppo.ppo.policy import Policy

# Each metric as `[updates]`, or in a sweep as `[updates, runs]`.
Metrics = dict[str, np.ndarray]
# Evaluation draws from a stream of its own, and always the same, so that scores can be compared.
EVALUATION_SEED = 2**31 - 1


class Job(abc.ABC):
    """A run that proceeds in updates. Every state has a `learner`.

    Attributes:
        config: With every field resolved.
        like: The shapes of what `export` gives.
        most_at_once: The most updates that `advance` can do. If that is more than 1, `advance` is
            pure, so that a shorter stretch can be done again from the same state.
        labels: In a sweep, each run's setting and seed.
        env: What `open_arena` needs to evaluate in, besides the config.
    """

    kind = "ppo"
    config: Any
    ctx: Context
    like: PyTree
    most_at_once: int
    num_devices = 1
    labels: list[dict[str, Any]] | None = None
    fingerprint: dict[str, int] | None = None
    env: Any = None
    _arena: Arena | None = None

    @property
    def steps_per_update(self) -> int:
        return self.config.batch_size

    @abc.abstractmethod
    def start(self) -> PyTree:
        """The state before the first update."""

    @abc.abstractmethod
    def advance(self, state: PyTree, updates: int) -> tuple[PyTree, Metrics]:
        """The state after `updates`, and their metrics."""

    @abc.abstractmethod
    def adopt(self, exported: PyTree, updates: int) -> PyTree:
        """A state to go on from, out of one that was exported after `updates`."""

    def compile(self) -> None:  # noqa: B027
        """Do now what would otherwise hold up the first update."""

    def export(self, state: PyTree) -> PyTree:
        """`state` on this host, in a form that does not depend on the devices."""
        return hosts.fetch(state)

    def result(self, state: PyTree) -> PyTree:
        """`state` as the user gets it."""
        return state

    def policy(self, state: PyTree) -> Policy:
        return jax.device_put(hosts.fetch(Policy.of(self.ctx, state.learner)))

    def open_evaluation(self, env: Any, episodes: int) -> None:
        """Prepare to evaluate in `env`, or for None in the environment of the run."""
        self._arena = open_arena(self.ctx, env, episodes, trained_in=self.env)

    def evaluate(self, state: PyTree) -> Evaluation:
        assert self._arena is not None
        return self._arena.score(self.policy(state), EVALUATION_SEED, True, MAX_STEPS)

    def learned_nothing(self, metrics: Mapping[str, np.ndarray]) -> np.ndarray:
        """For each update, whether all its gradient steps were skipped as not finite."""
        return np.isnan(metrics["policy_loss"]) & (metrics["skipped_updates"] > 0)

    def describe(self) -> list[str]:
        config = self.config
        return [
            f"rollout    {config.num_envs:,} envs x {config.num_steps:,} steps = "
            f"{config.batch_size:,} samples",
            f"update     {config.num_epochs} epochs x {config.num_minibatches:,} minibatches of "
            f"{config.minibatch_size:,} samples",
            f"run        {config.num_updates:,} updates = {config.actual_timesteps:,} steps "
            f"({config.total_timesteps:,} asked for)",
        ]

    def close(self) -> None:
        if self._arena is not None:
            self._arena.close()
