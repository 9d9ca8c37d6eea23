"""The jobs that JAX runs alone: one agent, a sweep, and learning from a dataset."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jppo.core.trees import take
from jppo.core.types import PyTree
from jppo.jobs.arenas import MAX_STEPS
from jppo.jobs.base import EVALUATION_SEED, Job, Metrics
from jppo.jobs.chunks import CAPACITY, Program, repeat
from jppo.offline.dataset import Dataset
from jppo.offline.train import Trainer
from jppo.ppo import devices, episodes
from jppo.ppo.assemble import assemble
from jppo.ppo.config import Config
from jppo.ppo.entry import PPO, scan_updates
from jppo.ppo.policy import Policy
from jppo.sweeps.layout import lay_out
from jppo.sweeps.plans import Plan
from jppo.sweeps.sweep import split_arguments

_SMALLER = "Lower num_envs, num_steps or the network's size, or raise num_minibatches."


class _Compiled(Job):
    most_at_once = CAPACITY
    _program: Program

    def compile(self) -> None:
        self._program.compile()

    def advance(self, state: PyTree, updates: int) -> tuple[PyTree, Metrics]:
        return self._program.advance(state, updates)

    def adopt(self, exported: PyTree, updates: int) -> PyTree:
        return self._program.place(exported)


class AgentJob(_Compiled):
    def __init__(self, config: Config, seed: int, parts: Mapping[str, Any]) -> None:
        self.ctx, self._seed = assemble(config, **parts), np.uint32(seed)
        self.config, self.num_devices = self.ctx.config, self.ctx.config.num_devices or 1
        ppo = PPO(self.ctx)
        self._program = Program(
            lambda seed: ppo.init(jax.random.key(seed)),
            (self._seed,),
            repeat(ppo.train_step),
            num_devices=self.num_devices,
            specs=(devices.STATE, devices.SAME),
            mend=_SMALLER,
        )
        self.like = self._program.like

    def start(self) -> PyTree:
        return self._program.init(self._seed)


class SweepJob(_Compiled):
    """Its states are padded to fill the devices. What it exports has just the real runs."""

    def __init__(
        self, config: Config, plan: Plan, runs_per_batch: int | None, parts: Mapping[str, Any]
    ) -> None:
        devices.check_exist(config.num_devices)
        self.ctx, self.labels = assemble(config.replace(num_devices=1), **parts), plan.labels
        ppo = PPO(self.ctx)
        runs, own, arguments_of = split_arguments(
            self.ctx, plan.keys, plan.hyperparams, plan.env_params
        )
        trace_one = jax.make_jaxpr(lambda row: scan_updates(ppo)(*arguments_of(row)))
        self._layout = layout = lay_out(
            lambda: trace_one(take(own, 0)), runs, config.num_devices, runs_per_batch
        )
        self.num_devices, self._own = layout.num_devices, layout.pad(own)
        self.config = self.ctx.config.replace(num_devices=layout.num_devices)
        self._program = Program(
            layout.spread(lambda row: ppo.init(*arguments_of(row))),
            (self._own,),
            layout.spread(repeat(ppo.train_step)),
            num_devices=layout.num_devices,
            specs=(devices.SPLIT, devices.SPLIT),
            mend=f"Run fewer seeds and settings at a time. {_SMALLER}",
        )
        self.like = jax.eval_shape(layout.cut, self._program.like)

    def start(self) -> PyTree:
        return self._program.init(self._own)

    def advance(self, state: PyTree, updates: int) -> tuple[PyTree, Metrics]:
        state, metrics = super().advance(state, updates)
        return state, take(metrics, (slice(None), slice(self._layout.runs)))

    def adopt(self, exported: PyTree, updates: int) -> PyTree:
        return super().adopt(self._layout.pad(exported), updates)

    def export(self, state: PyTree) -> PyTree:
        return self._layout.cut(super().export(state))

    def result(self, state: PyTree) -> PyTree:
        return jax.jit(self._layout.cut)(state)

    def policy(self, state: PyTree) -> Policy:
        return jax.device_put(self.export(Policy.of(self.ctx, state.learner)))

    def open_evaluation(self, env: Any, count: int) -> None:
        if env is not None:
            raise ValueError(
                "Each run of a sweep is evaluated in its own environment. Leave eval_env out."
            )

        def score(learner: PyTree) -> episodes.Evaluation:
            key = jax.random.key(EVALUATION_SEED)
            return episodes.score(Policy.of(self.ctx, learner), key, count, True, MAX_STEPS)

        self._score = jax.jit(self._layout.spread(score))

    def evaluate(self, state: PyTree) -> episodes.Evaluation:
        return self.export(self._score(state.learner))

    def learned_nothing(self, metrics: Mapping[str, np.ndarray]) -> np.ndarray:
        return super().learned_nothing(metrics).all(axis=1)  # type: ignore[return-value]

    def describe(self) -> list[str]:
        assert self.labels is not None
        runs, seeds = len(self.labels), len({label["seed"] for label in self.labels})
        return [
            f"sweep      {runs // seeds} settings x {seeds} seeds = {runs} runs",
            *super().describe(),
        ]


class OfflineJob(_Compiled):
    """Its steps are gradient steps."""

    kind = "offline"

    def __init__(self, trainer: Trainer, dataset: Dataset, seed: int, env: Any) -> None:
        self.config, self.ctx, self.env = trainer.config, trainer.ctx, env
        self._seed, self._dataset, checksum = np.uint32(seed), dataset, 0
        for column in jax.tree.leaves(dataset):
            checksum = zlib.crc32(np.ascontiguousarray(column).data, checksum)
        self.fingerprint = {"rows": len(dataset), "crc32": checksum}
        self._prepare, self._data = jax.jit(trainer.prepare), None
        like = self._prepare.eval_shape(dataset)
        self._program = Program(
            lambda seed, data: trainer.init(jax.random.key(seed), data),
            (self._seed, like),
            repeat(jax.jit(trainer.update)),
            shared=(like,),
            mend="Lower batch_size or the network's size, or use a part of the data.",
        )
        self.like = self._program.like

    @property
    def steps_per_update(self) -> int:
        return self.config.steps_per_update

    def start(self) -> PyTree:
        return self._program.init(self._seed, self._prepared())

    def advance(self, state: PyTree, updates: int) -> tuple[PyTree, Metrics]:
        return self._program.advance(state, updates, self._prepared())

    def learned_nothing(self, metrics: Mapping[str, np.ndarray]) -> np.ndarray:
        return metrics["skipped_updates"] >= self.steps_per_update

    def describe(self) -> list[str]:
        config, data = self.config, self._dataset
        episodes = int(np.sum(data.ended))
        return [
            f"data       {len(data):,} rows in {episodes:,} episodes, with a mean return of "
            f"{np.sum(data.rewards, dtype=float) / episodes:.4g}",
            f"run        {config.num_updates * config.steps_per_update:,} steps of "
            f"{config.algorithm} on minibatches of {config.batch_size:,} rows",
        ]

    def _prepared(self) -> PyTree:
        if self._data is None:
            self._data = self._prepare(self._dataset)
        return self._data
