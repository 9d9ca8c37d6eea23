"""The parallelized Q-network (Gallici et al., 2024): Q-learning without replay."""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jppo

# The logits are Q times this. So whatever samples the policy, such as an opponent, is greedy in Q.
SHARPNESS = 2.0**16


class QHead(nn.Module):
    size: int

    @nn.compact
    def __call__(self, z: jax.Array) -> jax.Array:
        init = nn.initializers.orthogonal(0.01)
        return SHARPNESS * nn.Dense(self.size, kernel_init=init, param_dtype=z.dtype, name="q")(z)


def pqn(
    epsilon_start: float = 1.0, epsilon_end: float = 0.05, epsilon_decay: float = 0.2
) -> jppo.Algorithm:
    """Learn Q-values of one Discrete action from Q(lambda) targets, where lambda is `gae_lambda`.

    The network is one torso with layer normalization, and may have an `encoder=`. The trained
    policy is greedy even if sampled, while `episode_return` includes random actions. PPO's clips,
    `advantage_norm` and `entropy_coef` have no effect, and `approx_kl` has no meaning.

    Args:
        epsilon_start: The first chance of a random legal action, which is the metric `epsilon`.
        epsilon_end: The last one.
        epsilon_decay: The part of the run over which it goes from the first to the last.
    """
    own = {"epsilon_start": epsilon_start, "epsilon_end": epsilon_end}
    own["epsilon_decay"] = epsilon_decay
    return jppo.Algorithm(
        name="pqn",
        hyperparams=own,
        ranges=dict.fromkeys(own, (0, 1)),
        fields={"layer_norm": True, "shared_torso": True},
        parts=parts,
        act=act,
        values=values,  # with the largest Q as the value, GAE's targets are those of Q(lambda)
        policy_loss=policy_loss,
        value_loss=value_loss,
        entropy_bonus=lambda *_: 0.0,
    )


def parts(observations: Any, actions: Any) -> dict[str, nn.Module]:
    if not hasattr(actions, "n"):
        raise jppo.InputError(f"pqn needs actions that are one Discrete choice; got {actions}.")
    return {"policy_head": QHead(actions.n)}


def q_of(predictions: jppo.Predictions, actions: jax.Array) -> jax.Array:
    return jnp.take_along_axis(predictions.policy, actions[..., None], -1)[..., 0] / SHARPNESS


def epsilon_of(agent: jppo.Agent) -> jax.Array:
    hp = agent.hyperparams
    left = jnp.maximum(hp.epsilon_decay - agent.progress, 0) / jnp.maximum(hp.epsilon_decay, 1e-9)
    return hp.epsilon_end + left * (hp.epsilon_start - hp.epsilon_end)


def act(agent: jppo.Agent, predictions: jppo.Predictions, key: jax.Array) -> Any:
    shape, epsilon = predictions.policy.shape, epsilon_of(agent)
    mask = agent.obs.get("action_mask") if isinstance(agent.obs, dict) else None
    legal = jnp.ones(shape, bool) if mask is None else mask.reshape(shape).astype(bool)
    greedy = jax.nn.one_hot(predictions.distribution.mode(), shape[1])
    uniform = jax.nn.softmax(jnp.where(legal, 0, -1e30))
    log_probs = jnp.log(epsilon * uniform + (1 - epsilon) * greedy)
    actions = jax.random.categorical(key, log_probs)
    return actions, log_probs[jnp.arange(len(actions)), actions], agent.local


def values(agent: jppo.Agent, predictions: jppo.Predictions) -> jax.Array:
    if agent.stream is not None:
        raise jppo.InputError(f"pqn has no Q-values for the stream {agent.stream}. Use PPO.")
    return q_of(predictions, predictions.distribution.mode())


def policy_loss(agent: jppo.Agent, minibatch: jppo.Minibatch, predictions: jppo.Predictions) -> Any:
    hp = agent.hyperparams
    if hp.target_kl is not None or hp.adaptive_kl is not None:
        raise jppo.InputError("pqn's greedy policy has no KL. Leave target_kl and adaptive_kl out.")
    if hasattr(hp, "mirror_coef"):
        raise jppo.InputError("symmetry can't learn from pqn's greedy policy. Use one of the two.")
    return jnp.zeros_like(minibatch.targets), {"epsilon": epsilon_of(agent)}


def value_loss(agent: jppo.Agent, minibatch: jppo.Minibatch, predictions: jppo.Predictions) -> Any:
    return jnp.square(q_of(predictions, minibatch.actions) - minibatch.targets) / 2
