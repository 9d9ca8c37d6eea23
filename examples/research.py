"""Research code that embeds jppo: its own network, its own loss term, and its own outer loop.

The idea under test: an auxiliary head that predicts the next observation. The network, the data
for that head and its loss are ours. The rollouts, the advantages and the epochs are jppo's.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jppo


class Network(nn.Module):
    def setup(self) -> None:
        self.trunk = nn.Sequential([nn.Dense(64), nn.LayerNorm(), nn.tanh, nn.Dense(64), nn.tanh])
        self.policy = nn.Dense(2, kernel_init=nn.initializers.zeros)
        self.value = nn.Dense(1)
        self.dynamics = nn.Dense(2 * 4)

    def __call__(self, obs: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.is_initializing():
            self.predict(obs)
        features = self.trunk(obs)
        return self.policy(features), self.value(features)

    def predict(self, obs: jax.Array) -> jax.Array:
        """How each of the two actions would change the observation, as `[N, 2, 4]`."""
        return self.dynamics(self.trunk(obs)).reshape(-1, 2, 4)


def dynamics_loss(params: Any, minibatch: Any, predictions: Any) -> jax.Array:
    both = Network().apply({"params": params}, minibatch.obs, method=Network.predict)
    predicted = both[jnp.arange(len(both)), minibatch.actions]
    error = jnp.square(predicted - minibatch.extras["change"]).sum(axis=-1)
    return jnp.where(minibatch.extras["is_known"], error, 0)


def main() -> None:
    jppo.setup()
    config = jppo.Config(env="CartPole-v1", total_timesteps=150_000, learning_rate=2e-3)
    ppo = jppo.make_ppo(config, network=Network(), extra_loss=dynamics_loss)

    def update(state: jppo.State, _: None) -> tuple[jppo.State, Any]:
        state, rollout = ppo.collect(state)
        following = jnp.concatenate([rollout.obs[1:], state.collector.obs[None]])
        extras = {"change": following - rollout.obs, "is_known": ~rollout.ended}
        return ppo.learn(state, rollout.replace(extras=extras))

    state, metrics = jax.lax.scan(update, ppo.init(jax.random.key(0)), length=config.num_updates)
    first, last = metrics["extra_loss"][0], metrics["extra_loss"][-1]
    print(f"dynamics loss: from {first:.4f} to {last:.4f}")
    print(f"mean return: {jppo.evaluate(ppo.policy(state)).mean_return:.1f}")


if __name__ == "__main__":
    main()
