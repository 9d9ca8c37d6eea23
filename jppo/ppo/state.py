"""What one update hands to the next."""

from typing import Any

import jax
from flax import struct

from jppo.core.counter import Counter
from jppo.core.moments import Moments
from jppo.core.types import PyTree
from jppo.ppo.hyperparams import Hyperparams
from jppo.ppo.rollout import History, Totals


class Statistics(struct.PyTreeNode, kw_only=True):
    """The running moments of the normalizers. Each is None where its normalizer is off.

    `obs` mirrors the observation. `returns` are those of the discounted return.
    """

    obs: PyTree
    returns: Moments | None
    advantages: Moments | None


class Learner(struct.PyTreeNode, kw_only=True):
    """The half of the state that is the same on every device.

    Attributes:
        params: The network's parameters.
        steps: The valid environment steps learned from. `int(steps)` reads it.
        lr_scale: The factor that `adaptive_kl` has put on the learning rate.
        env_params: The caller's environment parameters, or None for the environment's own.
    """

    params: PyTree
    opt_state: PyTree
    statistics: Statistics
    steps: Counter
    lr_scale: jax.Array
    hyperparams: Hyperparams
    env_params: PyTree
    key: jax.Array


class Collector(struct.PyTreeNode, kw_only=True):
    """The half of the state that is split over devices: every leaf is `[num_envs, ...]`.

    Each environment has its own key, so its stream does not depend on the device it is on.
    """

    env_state: PyTree
    obs: PyTree
    history: History
    totals: Totals
    key: jax.Array


class State(struct.PyTreeNode, kw_only=True):
    """Everything that training needs to go on. The parameters are `state.learner.params`."""

    learner: Learner
    collector: Collector


class Result(struct.PyTreeNode, kw_only=True):
    """The final `state`, and `metrics` that map names to `[num_updates]`."""

    state: Any
    metrics: dict[str, jax.Array]


# States hold keys as plain words, so that any tool that reads arrays can read a state.
def as_words(key: jax.Array) -> jax.Array:
    return jax.random.key_data(key)


def as_key(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")
