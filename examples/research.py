"""Research code that embeds jppo: its own network, its own loss term, and its own outer loop.

The idea under test is an auxiliary head that predicts how the observation will change. The network
and that head's loss are ours. The rollouts, the advantages and the epochs are jppo's.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jppo


class Network(nn.Module):
    """Its third output predicts the change under each of the two actions, as `[N, 2, 4]`."""

    @nn.compact
    def __call__(self, obs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        x = nn.Sequential([nn.Dense(64), nn.LayerNorm(), nn.tanh, nn.Dense(64), nn.tanh])(obs)
        logits = nn.Dense(2, kernel_init=nn.initializers.zeros)(x)
        return logits, nn.Dense(1)(x), nn.Dense(2 * 4)(x).reshape(-1, 2, 4)


def dynamics_loss(params: Any, minibatch: jppo.Minibatch, predictions: jppo.Predictions) -> Any:
    predicted = predictions.aux[jnp.arange(len(minibatch.actions)), minibatch.actions]
    return jnp.square(predicted - (minibatch.next_obs - minibatch.obs)).sum(axis=-1)


def main() -> None:
    jppo.setup()
    config = jppo.Config(env="CartPole-v1", total_timesteps=150_000, learning_rate=2e-3)
    algorithm = jppo.Algorithm(needs=("next_obs",))
    ppo = jppo.make_ppo(config, algorithm=algorithm, network=Network(), extra_loss=dynamics_loss)

    def update(state: jppo.State, _: None) -> tuple[jppo.State, Any]:
        state, rollout = ppo.collect(state)
        return ppo.learn(state, rollout)

    state, metrics = jax.lax.scan(update, ppo.init(jax.random.key(0)), length=config.num_updates)
    first, last = metrics["extra_loss"][0], metrics["extra_loss"][-1]
    print(f"dynamics loss: from {first:.4f} to {last:.4f}")
    print(f"mean return: {jppo.evaluate(ppo.policy(state)).mean_return:.1f}")


if __name__ == "__main__":
    main()
