"""The jobs that JAX runs alone: one agent, and learning from a dataset."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jppo.agent.parts import Parts
from jppo.config.config import Config
from jppo.core.types import PyTree
from jppo.offline.dataset import Dataset
from jppo.offline.train import OfflineTrainer
from jppo.runs.jobs.base import Job, Metrics, Past
from jppo.runs.jobs.program import CAPACITY, Program, repeat
from jppo.train import sharding
from jppo.train.entry import PPO
from jppo.train.trainer import make_trainer

SMALLER = "Lower num_envs, num_steps or the network's size, or raise num_minibatches."


class CompiledJob(Job):
    most_at_once = CAPACITY
    _program: Program

    def compile(self) -> None:
        self._program.compile()

    def advance(self, state: PyTree, updates: int, past: Past) -> tuple[PyTree, Metrics]:
        return self._program.advance(state, updates)

    def adopt(self, exported: PyTree, updates: int) -> PyTree:
        return self._program.place(exported)


class AgentJob(CompiledJob):
    def __init__(self, config: Config, seed: int, parts: Parts) -> None:
        self.use(make_trainer(config, parts))
        self._seed, self.num_devices = np.uint32(seed), self.config.num_devices
        ppo = PPO(self.trainer)
        self._program = Program(
            lambda seed: ppo.init(jax.random.key(seed)),
            (self._seed,),
            repeat(ppo.train_step),
            num_devices=self.num_devices,
            specs=(sharding.STATE, sharding.SAME),
            advice=SMALLER,
        )
        self.like = self._program.like

    def start(self) -> PyTree:
        return self._program.init(self._seed)


class OfflineJob(CompiledJob):
    """Its steps are gradient steps."""

    kind = "offline"

    def __init__(self, trainer: OfflineTrainer, dataset: Dataset, seed: int, env: Any) -> None:
        self.use(trainer)
        self.env = env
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
            advice="Lower batch_size or the network's size, or use a part of the data.",
        )
        self.like = self._program.like

    @property
    def steps_per_update(self) -> int:
        return self.config.steps_per_update

    def start(self) -> PyTree:
        return self._program.init(self._seed, self._prepared())

    def advance(self, state: PyTree, updates: int, past: Past) -> tuple[PyTree, Metrics]:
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
