"""The job for host environments: Python gathers the `Rollout`, and the same `learn` takes it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jppo.core import footprint
from jppo.core.trees import take
from jppo.core.types import PyTree
from jppo.envs.host.make import open_envs
from jppo.jobs.base import Job, Metrics
from jppo.jobs.collector import HostCollector
from jppo.ppo import algorithm
from jppo.ppo.arguments import check_hyperparams, check_key
from jppo.ppo.assemble import assemble
from jppo.ppo.config import Config
from jppo.ppo.context import Context
from jppo.ppo.intake import check_rollout
from jppo.ppo.rollout import Rollout
from jppo.ppo.state import State


class HostJob(Job):
    """A checkpoint can't hold the environments, so a resumed run begins with new episodes."""

    most_at_once = 1

    def __init__(self, config: Config, seed: int, parts: Mapping[str, Any]) -> None:
        if (config.num_devices or 1) > 1 or jax.process_count() > 1:
            raise ValueError(
                "A host environment trains on one device of one host. Leave num_devices out."
            )
        self.env, self._seed = parts.get("env"), seed
        envs = open_envs(config.env, config.env_kwargs, self.env, config.num_envs, config.info_keys)
        self._envs = envs
        try:
            if envs.num_envs != config.num_envs:
                raise ValueError(
                    f"env holds {envs.num_envs} environment(s), but num_envs={config.num_envs}. "
                    f"Set num_envs={envs.num_envs}, or pass a function that makes one environment."
                )
            self.ctx = assemble(config.replace(num_devices=1), **{**parts, "env": envs.spec})
            self.config, self._collector = self.ctx.config, HostCollector(self.ctx, envs)
            if (
                self.env is not None
            ):  # so that its policy is not evaluated by a name that it ignored
                self.ctx = dataclasses.replace(self.ctx, config=self.config.replace(env=None))
            self._init = jax.jit(functools.partial(_init, self.ctx))
            self._learn = jax.jit(functools.partial(_learn, self.ctx))
            self.like = self._init.eval_shape(np.uint32(seed))
            obs = footprint.total_bytes(jax.tree.leaves(self.like.collector.obs))
            # The steps, the rollout that is made of them, and its copy on the device.
            needed = 3 * config.num_steps * obs + footprint.total_bytes(jax.tree.leaves(self.like))
            footprint.check_fits(needed, 1, "Lower num_envs or num_steps.")
        except BaseException:
            envs.close()
            raise

    def start(self) -> State:
        return self._reset(self._init(np.uint32(self._seed)), 0)

    def advance(self, state: State, updates: int) -> tuple[State, Metrics]:
        state, metrics = self._learn(*self._collector.collect(state))
        return state, take(jax.device_get(metrics), None)

    def adopt(self, exported: State, updates: int) -> State:
        fresh = self._init(np.uint32(self._seed)).collector.replace(key=exported.collector.key)
        return self._reset(jax.device_put(exported.replace(collector=fresh)), updates)

    def close(self) -> None:
        self._envs.close()
        super().close()

    def _reset(self, state: State, updates: int) -> State:
        # Envs take consecutive seeds, so runs with consecutive seeds must start far apart.
        seed = int(np.random.SeedSequence([self._seed, updates]).generate_state(1)[0] >> 2)
        return state.replace(collector=state.collector.replace(obs=self._envs.reset(seed)))


def _init(ctx: Context, seed: jax.Array) -> State:
    return algorithm.init(ctx, check_key(jax.random.key(seed)), check_hyperparams(ctx, None), None)


def _learn(ctx: Context, state: State, rollout: Rollout) -> tuple[State, PyTree]:
    return algorithm.learn(ctx, state, check_rollout(ctx, rollout, 1, False))
