"""The job for host environments: Python gathers the `Rollout`, and the same `learn` takes it."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jppo.core import footprint
from jppo.core.trees import take
from jppo.core.types import PyTree, float_dtype
from jppo.envs.host.make import open_envs
from jppo.envs.host.vector import HostEnvs
from jppo.jobs.base import Job, Metrics
from jppo.networks.actions import draw_noise
from jppo.ppo import acting, algorithm
from jppo.ppo.arguments import check_hyperparams, check_key
from jppo.ppo.assemble import assemble
from jppo.ppo.collect import conclude, split_keys
from jppo.ppo.config import Config
from jppo.ppo.context import Context
from jppo.ppo.intake import check_rollout
from jppo.ppo.policy import Policy
from jppo.ppo.rollout import History, Rollout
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
                    f"env holds {envs.num_envs} environment(s), but num_envs={config.num_envs}. Set "
                    f"num_envs={envs.num_envs}, or pass a function that makes one environment."
                )
            self.ctx = assemble(config.replace(num_devices=1), **{**parts, "env": envs.spec})
            self.config, self._collector = self.ctx.config, HostCollector(self.ctx, envs)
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


class HostCollector:
    """`collect`, with the same keys and so the same actions, as a Python loop."""

    def __init__(self, ctx: Context, envs: HostEnvs) -> None:
        self._ctx, self._envs = ctx, envs
        self._draw = jax.jit(functools.partial(_draw, ctx))
        self._value = jax.jit(functools.partial(acting.value_of, ctx))
        self._conclude = jax.jit(functools.partial(conclude, ctx))

    def collect(self, state: State) -> tuple[State, Rollout]:
        learner, start = Policy.of(self._ctx, state.learner).learner, state.collector
        weights, layout = jax.tree.flatten(learner)
        key, noises = jax.device_get(self._draw(start.key))
        obs, history = jax.device_get((start.obs, start.history))
        zeros, rows, infos = np.zeros(self._envs.num_envs, float_dtype()), [], []
        for t in range(self._ctx.config.num_steps):
            memory = history if self._ctx.has_memory else None
            outputs, memory = _act(self._ctx, layout, weights, obs, memory, take(noises, t))
            env_action, action, log_prob, value = jax.tree.map(np.asarray, outputs)
            step = self._envs.step(env_action)
            reward, final_value = step.reward.astype(zeros.dtype), zeros
            history = _observe(
                memory or history, reward, step.terminated | step.truncated | ~step.valid
            )
            if step.truncated.any():  # from the carry before the reset
                unbroken = history.replace(episode_start=np.zeros_like(step.valid))
                final_value = np.asarray(self._value(learner, step.final_obs, unbroken))
            flags = (step.terminated, step.truncated, step.valid)
            rows.append((obs, action, log_prob, reward, value, final_value, *flags))
            infos.append(step.info)
            obs = step.obs

        names = ("obs", "actions", "log_probs", "rewards", "values", "next_values")
        stacked = jax.tree.map(lambda *column: np.array(column), *rows)
        fields = dict(zip((*names, "terminated", "truncated", "valid"), stacked, strict=True))
        info = {name: _filled([row[name] for row in infos], fields["valid"]) for name in infos[0]}
        if not self._envs.resets_late:
            fields["valid"] = None
        first = take(jax.device_get(start.history), None) if self._ctx.has_memory else None
        end = start.replace(obs=obs, history=history, key=key)
        return self._conclude(
            state.replace(collector=end), Rollout(**fields, history=first, info=info)
        )


def _draw(ctx: Context, words: jax.Array) -> tuple[jax.Array, PyTree]:
    key, (action_keys, _, _) = split_keys(words, ctx.config.num_steps)
    return key, jax.vmap(jax.vmap(functools.partial(draw_noise, ctx.env.action_space)))(action_keys)


# This call's overhead bounds the speed of cheap environments, so it takes and gives plain tuples.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _act(
    ctx: Context, layout: Any, weights: PyTree, obs: PyTree, history: History | None, noise: PyTree
) -> tuple[PyTree, History | None]:
    known = history or acting.first_history(ctx, ctx.config.num_envs)
    now = acting.act(ctx, jax.tree.unflatten(layout, weights), obs, known, noise)
    return (now.env_action, now.action, now.log_prob, now.value), history and now.history


def _observe(history: History, reward: np.ndarray, ended: np.ndarray) -> History:
    """`History.observe`, without a trip to the device."""
    last_reward = None if history.last_reward is None else reward
    return history.replace(episode_start=ended, last_reward=last_reward)


def _filled(steps: list[np.ndarray], valid: np.ndarray) -> np.ndarray:
    """An info entry whose mean over all steps is its mean over those that had it."""
    values = np.array(steps, float_dtype())
    present = ~np.isnan(values) & valid
    return np.where(
        present, values, values[present].mean() if present.any() else values.dtype.type("nan")
    )
