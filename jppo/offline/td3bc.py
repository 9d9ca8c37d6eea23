"""TD3+BC (Fujimoto and Gu, 2021), with n-step targets. Here actions span -1 to 1."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jppo.base.types import PyTree
from jppo.config.offline import OfflineConfig
from jppo.math.derivatives import one_seed_at_a_time
from jppo.offline.agent import Batch, OfflineAgent, OfflineAlgorithm, OfflineState
from jppo.offline.dataset import Dataset
from jppo.offline.horizons import Horizon, look_ahead
from jppo.policy.networks.actions import to_unit_range
from jppo.policy.networks.architecture import Architecture
from jppo.policy.networks.base import Inputs
from jppo.policy.networks.initializers import init_params
from jppo.policy.networks.torsos import Torso, mlp_of
from jppo.policy.normalization import normalize_obs
from jppo.policy.view import Metrics


class Critic(nn.Module):
    """Q(s, a): the usual encoder and memory, and then the MLP over their output and the action."""

    spec: Architecture

    @nn.compact
    def __call__(self, inputs: Inputs, action: jax.Array) -> jax.Array:
        torso = Torso(self.spec.without_mlp(), name="critic")
        x = jnp.concatenate([torso(None, inputs)[1].array[-len(action) :], action], axis=-1)
        features = mlp_of(self.spec, "critic")(x)
        return features.through([features.head(1, 1.0, "value")])[0][:, 0]


def td3bc(config: OfflineConfig) -> OfflineAlgorithm:
    def preprocess(dataset: Dataset) -> Horizon:
        return look_ahead(
            dataset.rewards, dataset.terminated, dataset.ended, config.gamma, config.n_step
        )

    return OfflineAlgorithm(preprocess=preprocess, step=_step, init=_init)


def _init(agent: OfflineAgent, key: jax.Array) -> PyTree:
    rows = jnp.zeros(1, jnp.int32)
    inputs, action = agent.inputs(rows), _act(agent, agent.params, rows)
    critics = [
        one_seed_at_a_time(functools.partial(init_params, _critic(agent)), key, inputs, action)
        for key in jax.random.split(key)
    ]
    return {
        "critics": critics,
        "opt_state": agent.optimizer_state(critics),
        "targets": {"actor": agent.params, "critics": critics},
    }


def _step(
    agent: OfflineAgent, state: OfflineState, batch: Batch, key: jax.Array
) -> tuple[OfflineState, Metrics]:
    config, extras, rows = agent.config, state.extras, batch.rows
    logged = _join(to_unit_range(agent._weights.model.env.action_space, batch.data.actions))
    targets = _targets(agent, extras["targets"], batch, key)

    def critic_loss(critics: PyTree) -> tuple[jax.Array, Metrics]:
        values = [_value(agent, critic, rows, logged) for critic in critics]
        loss = jnp.square(values[0] - targets).mean() + jnp.square(values[1] - targets).mean()
        return loss, {"value_loss": loss, "value_mean": values[0].mean()}

    critics, opt_state, metrics = agent.minimize(
        critic_loss, extras["critics"], extras["opt_state"]
    )
    state = state.replace(extras=extras | {"critics": critics, "opt_state": opt_state})

    def actor_loss(params: PyTree) -> tuple[jax.Array, Metrics]:
        action = _act(agent, params, rows)
        values = _value(agent, critics[0], rows, action)
        weight = config.alpha / jnp.maximum(jax.lax.stop_gradient(jnp.abs(values).mean()), 1e-8)
        loss = jnp.square(action - logged).mean() - weight * values.mean()
        return loss, {"policy_loss": loss}

    def move_actor() -> PyTree:
        moved, report = agent.descend(state, actor_loss)
        now = {"actor": moved.learner.params, "critics": critics}
        trailing = optax.incremental_update(now, extras["targets"], config.tau)
        moved = moved.replace(extras=moved.extras | {"targets": trailing})
        return moved, report["policy_loss"], report["skipped_updates"]

    def wait() -> PyTree:
        return state, jnp.full_like(metrics["value_loss"], jnp.nan), jnp.int32(0)

    is_due = (state.learner.steps.low + 1) % config.policy_delay == 0
    state, policy_loss, skipped = jax.lax.cond(is_due, move_actor, wait)
    skipped = jnp.maximum(skipped, metrics["skipped_updates"])
    return state, metrics | {"policy_loss": policy_loss, "skipped_updates": skipped}


def _targets(agent: OfflineAgent, trailing: PyTree, batch: Batch, key: jax.Array) -> jax.Array:
    """They follow the target networks and fresh noise, so only their rewards are done once."""
    config, ahead = agent.config, batch.columns
    last = batch.rows + ahead.steps - 1
    action = _act(agent, trailing["actor"], last, after=True)
    noise = config.policy_noise * jax.random.normal(key, action.shape, action.dtype)
    action = jnp.clip(action + jnp.clip(noise, -config.noise_clip, config.noise_clip), -1, 1)
    values = [_value(agent, critic, last, action, after=True) for critic in trailing["critics"]]
    return ahead.rewards + ahead.discount * jnp.minimum(*values)


def _act(agent: OfflineAgent, params: PyTree, rows: jax.Array, after: bool = False) -> jax.Array:
    return jnp.tanh(_join(agent.predict(params, rows, after=after).distribution.mode()))


def _value(
    agent: OfflineAgent, critic: PyTree, rows: jax.Array, action: jax.Array, after: bool = False
) -> jax.Array:
    inputs, policy = agent.inputs(rows, after=after), agent._weights
    inputs = inputs.replace(obs=normalize_obs(inputs.obs, policy))
    return jnp.asarray(_critic(agent).apply({"params": critic}, inputs, action))


def _critic(agent: OfflineAgent) -> Critic:
    sizes = {"hidden_sizes": agent.config.hidden_sizes, "activation": agent.config.activation}
    return Critic(agent._weights.model.fast.architecture.with_fields(**sizes))


def _join(action: PyTree) -> jax.Array:
    return jnp.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(action)], axis=-1)
