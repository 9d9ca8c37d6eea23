"""Rejax's networks behind the convolution that jppo gives MinAtar, since Rejax has no CNN."""

from typing import Any

import flax.linen as nn
import jax
from rejax.networks import MLP, DiscretePolicy


class Torso(nn.Module):
    sizes: tuple[int, ...]
    activation: Any

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        return MLP(self.sizes, self.activation)(nn.relu(nn.Conv(16, (3, 3), padding="VALID")(obs)))


class Actor(DiscretePolicy):
    def setup(self) -> None:
        self.features = Torso(self.hidden_layer_sizes, self.activation)
        self.action_logits = nn.Dense(self.action_dim)


class Critic(Torso):
    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        return nn.Dense(1)(Torso(self.sizes, self.activation)(obs))[:, 0]


def with_convolutions(algorithm: Any) -> Any:
    sizes, activation = algorithm.actor.hidden_layer_sizes, algorithm.actor.activation
    actor = Actor(algorithm.actor.action_dim, sizes, activation)
    return algorithm.replace(actor=actor, critic=Critic(sizes, activation))
