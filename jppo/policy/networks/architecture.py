"""What a network is asked to be, with all that follows from it before anything is traced."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree
from jppo.config.model import ModelConfig
from jppo.envs import spaces
from jppo.envs.masks import has_mask
from jppo.envs.spaces import ACTION_MASK, Box, Leaf, is_padded
from jppo.policy.networks.base import Inputs
from jppo.policy.networks.layers import Operations
from jppo.policy.networks.modules import OwnModule
from jppo.policy.networks.sensors import Sensors, make_sensors

_SMALLEST_AUTO_IMAGE = 5

# The axes of an image's height and width, or None for what is no image.
ImageAxes = tuple[int, int] | None


@dataclass(frozen=True)
class Encoded:
    """The part of an observation that a torso encodes, which is never the action mask.

    Attributes:
        sensors: They pick it out, or are None if it is the whole observation.
        image_axes: For each leaf of its `space`, where a padded list counts as one.
    """

    sensors: Sensors | None
    space: PyTree
    image_axes: tuple[ImageAxes, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    """A config, the spaces and the user's parts.

    Attributes:
        streams: The names of the further rewards that the critic has a value for.
        own: The user's modules, by the name of the argument that each was given as.
        sensors: What the actor sees. `critic_sensors` say the same of the critic.
        encoded: For the "actor" and for the "critic".
        dtype: That of the MLP's and the convolutions' products, if not that of their inputs.
    """

    config: ModelConfig
    observation_space: PyTree
    action_space: PyTree
    streams: tuple[str, ...]
    own: dict[str, OwnModule]
    memory_cell: Callable[[int], Any] | None
    operations: Operations = field(default_factory=Operations)

    sensors: Sensors = field(init=False)
    critic_sensors: Sensors = field(init=False)
    encoded: dict[str, Encoded] = field(init=False)
    dtype: str | None = field(init=False)

    def __post_init__(self) -> None:
        config, space = self.config, self.observation_space
        actor = make_sensors(space, config.actor_obs, config.critic_keys)
        critic = make_sensors(space, config.critic_obs, (), "critic_obs")
        vars(self).update(
            sensors=actor,
            critic_sensors=critic,
            encoded={"actor": self._encoded(actor), "critic": self._encoded(critic)},
            dtype=None if config.compute_dtype == "float32" else config.compute_dtype,
        )

    @property
    def has_own_layers(self) -> bool:
        """Whether a layer of the user's takes the output of a built-in one."""
        return self.memory_cell is not None or bool(self.own.keys() & {"policy_head", "value_head"})

    def seen_by(self, role: str, tree: PyTree) -> PyTree:
        """The part of an observation, or of its space, that the actor or the critic encodes."""
        sensors = self.encoded[role].sensors
        return tree if sensors is None else sensors.narrow(tree)

    def with_fields(self, **fields: Any) -> "Architecture":
        return dataclasses.replace(self, config=self.config.replace(**fields))

    def without_mlp(self) -> "Architecture":
        return self.with_fields(hidden_sizes=(), critic_hidden_sizes=None)

    def example_inputs(self, batch: int, steps: int = 1) -> Inputs:
        """Zeros for `steps` steps of `batch` environments."""
        inputs = Inputs(
            obs=spaces.example(self.observation_space, (steps, batch)),
            episode_start=jnp.ones((steps, batch), bool),
        )
        if not self.config.memory_feedback:
            return inputs
        last_action = spaces.example(self.action_space, (steps, batch))
        return inputs.replace(last_action=last_action, last_reward=jnp.zeros((steps, batch)))

    def _encoded(self, sensors: Sensors) -> Encoded:
        if has_mask(self.observation_space):
            sensors = dataclasses.replace(sensors, hidden=(*sensors.hidden, ACTION_MASK))
        space = sensors.narrow(self.observation_space)
        axes = tuple(image_axes(x, self.config) for x in jax.tree.leaves(space, is_leaf=is_padded))
        return Encoded(sensors or None, space, axes)


def image_axes(space: Leaf, config: ModelConfig) -> ImageAxes:
    """If this part of an observation goes through convolutions, its axes of height and width.

    Its other axes, such as stacked frames and colours, become the channels.
    """
    if not isinstance(space, Box) or config.encoder == "mlp":
        return None
    is_forced = config.encoder == "cnn"
    prefers_last = bool(config.prefer_channels_last)
    match space.shape:
        case (_, _) if is_forced:
            return 0, 1
        case (*frames, a, b, c) if len(frames) <= (0 if prefers_last else 1):
            first = len(frames)
            if _has_channels_first(a, b, c, prefers_last):
                return first + 1, first + 2
            if is_forced or min(a, b) >= _SMALLEST_AUTO_IMAGE:
                return first, first + 1
    return None


def _has_channels_first(a: int, b: int, c: int, prefers_last: bool) -> bool:
    if prefers_last:
        return a <= 4 and min(b, c) >= 16
    is_square = a != b == c >= _SMALLEST_AUTO_IMAGE
    return is_square or min(b, c) >= max(16, 4 * a)
