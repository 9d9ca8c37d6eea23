"""What an offline learner is, and what its step is given to work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jppo.core.trees import select, take
from jppo.core.types import PyTree
from jppo.networks.actions import ActionDistribution, from_env_action
from jppo.networks.base import Inputs
from jppo.offline.config import OfflineConfig
from jppo.offline.dataset import Dataset
from jppo.ppo.acting import as_samples, first_history, forward
from jppo.ppo.context import Context
from jppo.ppo.optimizer import clip_by_global_norm
from jppo.ppo.state import Learner

Metrics = dict[str, jax.Array]
Loss = Callable[[PyTree], tuple[jax.Array, Metrics]]


class OfflineState(struct.PyTreeNode, kw_only=True):
    """`learner` is like PPO's, with gradient steps as its `steps`. `extras` are the algorithm's."""

    learner: Learner
    extras: PyTree = None


class Batch(struct.PyTreeNode, kw_only=True):
    """N sampled `rows`: those of the dataset as `data`, and those of `preprocess` as `columns`."""

    rows: jax.Array
    data: Dataset
    columns: PyTree


@dataclass(frozen=True, kw_only=True)
class Agent:
    """The network and the optimizer, over one dataset.

    Attributes:
        learner: As it is before the step, for its statistics and its schedule.
        first_rows: With memory, the first row of each row's episode.
    """

    config: OfflineConfig
    dataset: Dataset
    ctx: Context
    learner: Learner
    first_rows: jax.Array | None

    def predict(
        self, params: PyTree, rows: jax.Array, *, after: bool = False
    ) -> tuple[ActionDistribution, jax.Array]:
        """The policy and the values at `rows`, or `after` their steps."""
        carry = first_history(self.ctx, len(rows)).carry
        learner = self.learner.replace(params=params)
        policy, outputs = forward(self.ctx, learner, carry, self.inputs(rows, after=after))
        last = {"outputs": take(policy.outputs, -1), "masks": take(policy.masks, -1)}
        return ActionDistribution(policy.space, squash=policy.squash, **last), outputs.value[-1]

    def as_samples(self, actions: PyTree) -> PyTree:
        """Logged actions as the samples that lead to them, which is what `log_prob` takes."""
        space, squash = self.ctx.env.action_space, self.config.squash_actions
        return from_env_action(space, as_samples(self.ctx, actions), squash)

    def descend(self, state: OfflineState, loss: Loss) -> tuple[OfflineState, Metrics]:
        """One step of the network down `loss(params) -> (loss, metrics)`."""
        learner = state.learner
        params, opt_state, metrics = self.minimize(loss, learner.params, learner.opt_state)
        return state.replace(learner=learner.replace(params=params, opt_state=opt_state)), metrics

    def optimizer_state(self, params: PyTree) -> PyTree:
        """What `minimize` needs for further parameters."""
        return self.ctx.optimizer.init(params, self.learner.hyperparams)

    def minimize(
        self, loss: Loss, params: PyTree, opt_state: PyTree
    ) -> tuple[PyTree, PyTree, Metrics]:
        """One step of any `params`, unless the loss or its gradient is not finite."""
        hp, optimizer = self.learner.hyperparams, self.ctx.optimizer
        packed, unpack = optimizer.pack(params)
        (value, metrics), grads = jax.value_and_grad(lambda p: loss(unpack(p)), has_aux=True)(
            packed
        )
        grads, norm = clip_by_global_norm(grads, hp.max_grad_norm)
        extra = {"value": value, "value_fn": lambda p: loss(unpack(p))[0]}
        stepped = optimizer.step(packed, opt_state, grads, self.learning_rate, hp, **extra)
        finite = jnp.isfinite(value) & jnp.isfinite(norm)
        packed, opt_state = select(finite, stepped, (packed, opt_state))
        report = {"grad_norm": norm, "skipped_updates": (~finite).astype(jnp.int32)}
        return unpack(packed), opt_state, metrics | report

    @property
    def learning_rate(self) -> jax.Array:
        config, rate = self.config, jnp.asarray(self.learner.hyperparams.learning_rate)
        total = config.num_updates * config.steps_per_update
        return rate * (1 - self.learner.steps.as_float() / total) if config.anneal_lr else rate

    def inputs(self, rows: jax.Array, *, after: bool = False) -> Inputs:
        """The `[window, N]` raw steps that end at `rows`, or with what those led to.

        Where the episode began within the window, its first step fills the places before.
        """
        data = self.dataset
        if self.first_rows is None:
            obs = take(data.next_obs if after else data.obs, rows[None])
            return Inputs(obs=obs, episode_start=jnp.ones((1, len(rows)), bool))
        first, back = self.first_rows[rows][None], jnp.arange(self.config.window)[::-1, None]
        steps = jnp.maximum(rows[None] + after - back, first)
        obs = take(data.obs, jnp.minimum(steps, rows[None]))
        if after:
            obs = jax.tree.map(lambda x, y: x.at[-1].set(y[rows]), obs, data.next_obs)
        inputs = Inputs(obs=obs, episode_start=steps == first)
        if not self.config.memory_feedback:
            return inputs
        before = jnp.maximum(steps - 1, 0)
        last_action = self.as_samples(take(data.actions, before))
        return inputs.replace(last_action=last_action, last_reward=data.rewards[before])


@dataclass(frozen=True, kw_only=True)
class OfflineAlgorithm:
    """An offline learner, as pure functions.

    Attributes:
        preprocess: `dataset -> columns`, a pytree with a row for each of the dataset's. It runs
            once, so it can use neither a network nor a random key.
        step: `(agent, state, batch, key) -> (state, metrics)`. A metric is one number, or NaN.
        init: `(agent, key) -> state.extras`, if the step needs more than the network.
    """

    preprocess: Callable[[Dataset], PyTree]
    step: Callable[[Agent, OfflineState, Batch, jax.Array], tuple[OfflineState, Metrics]]
    init: Callable[[Agent, jax.Array], Any] = lambda agent, key: None
