"""The parts that a training step is made of. None of them changes during a run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jppo.core.types import AxisName
from jppo.envs.base import Env
from jppo.networks.architecture import Architecture
from jppo.networks.base import Network
from jppo.ppo.config import Config
from jppo.ppo.optimizer import Optimizer


@dataclass(frozen=True, kw_only=True, eq=False)
class Context:
    """Made by `assemble`. It is compared by identity, so that it can be static under `jit`.

    Attributes:
        config: With every field resolved.
        axis_name: The devices that the envs are split over, or None for one.
        chose_devices: Whether jppo, and not the user, chose to split them.
        unused: The config's fields that have no effect here, and what each would need.
    """

    config: Config
    env: Env
    architecture: Architecture
    network: Network
    optimizer: Optimizer
    extra_loss: Callable[[Any, Any, Any], jax.Array] | None
    axis_name: AxisName
    chose_devices: bool
    unused: Mapping[str, str]

    @property
    def has_memory(self) -> bool:
        return self.config.memory != "none"

    @property
    def chunk_length(self) -> int:
        return self.config.chunk_length or 1
