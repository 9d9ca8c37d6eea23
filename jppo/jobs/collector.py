"""Gathering a `Rollout` from host environments."""

import functools
from typing import Any

import jax
import numpy as np

from jppo.core.trees import take
from jppo.core.types import PyTree, float_dtype
from jppo.envs.host.vector import HostEnvs, HostStep
from jppo.envs.spaces import Box
from jppo.networks.actions import draw_noise
from jppo.ppo import acting
from jppo.ppo.collect import conclude, split_keys
from jppo.ppo.context import Context
from jppo.ppo.policy import Policy
from jppo.ppo.rollout import History, Rollout
from jppo.ppo.state import State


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
        has_memory, zeros = self._ctx.has_memory, np.zeros(self._envs.num_envs, float_dtype())
        rows: list[PyTree] = []
        infos = []
        for noise in zip(*jax.tree.leaves(noises), strict=True):
            memory = history if has_memory else None
            outputs, memory = _act(self._ctx, layout, weights, obs, memory, noise)
            action, env_action, estimates = jax.tree.map(np.asarray, outputs)
            step, final_value = self._envs.step(action if env_action is None else env_action), zeros
            if has_memory:
                history = _observe(memory, step)
            if step.truncated.any() or not rows:  # at least once, so that it compiles at the start
                # From the carry before the reset.
                unbroken = history.replace(episode_start=np.zeros_like(step.valid))
                final_value = np.asarray(self._value(learner, step.final_obs, unbroken))
            flags = (step.terminated, step.truncated, step.valid)
            rows.append((obs, action, *estimates, step.reward, final_value, *flags))
            infos.append(step.info)
            obs = step.obs
        history = _observe(history, step)

        names = ("obs", "actions", "log_probs", "values", "rewards", "next_values")
        stacked = jax.tree.map(lambda *column: np.array(column), *rows)
        fields = dict(zip((*names, "terminated", "truncated", "valid"), stacked, strict=True))
        info: Any = {
            name: _filled([row[name] for row in infos], fields["valid"]) for name in infos[0]
        }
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


# This call's overhead bounds the speed of cheap environments, so it takes and gives little.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _act(
    ctx: Context, layout: Any, weights: PyTree, obs: PyTree, history: History | None, noise: PyTree
) -> PyTree:
    """The sample, the env's action if that differs, and the log-probability with the value."""
    known = history or acting.first_history(ctx, ctx.config.num_envs)
    noise = jax.tree.unflatten(jax.tree.structure(ctx.env.action_space), noise)
    now = acting.act(ctx, jax.tree.unflatten(layout, weights), obs, known, noise)
    has_box = any(isinstance(leaf, Box) for leaf in jax.tree.leaves(ctx.env.action_space))
    estimates = jax.numpy.stack([now.log_prob, now.value])
    return (now.action, now.env_action if has_box else None, estimates), history and now.history


def _observe(history: Any, step: HostStep) -> History:
    """`History.observe`, without a trip to the device."""
    reward = None if history.last_reward is None else step.reward.astype(float_dtype())
    starts = step.terminated | step.truncated | ~step.valid
    return history.replace(episode_start=starts, last_reward=reward)


def _filled(steps: list[np.ndarray], valid: np.ndarray) -> np.ndarray:
    """An info entry whose mean over all steps is its mean over those that had it."""
    values = np.array(steps, float_dtype())
    present = ~np.isnan(values) & valid
    return np.where(
        present, values, values[present].mean() if present.any() else values.dtype.type("nan")
    )
