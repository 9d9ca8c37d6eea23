"""The fields that a trained policy depends on. `Config` and `OfflineConfig` inherit them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from jppo.config import limits, parsers
from jppo.config.parsers import boolean, choice, optional, real, sequence, text, whole

ENCODERS = ("auto", "mlp", "cnn")
ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "swish")  # functions of `jax.nn`
MEMORIES = ("none", "stack", "gru", "lstm", "mingru", "transformer", "custom")
DISTRIBUTIONS = ("gaussian", "beta")
PRECISIONS = ("default", "high", "highest")
ANCHORED = "anchored"

_names = sequence(text, "names")
_sensors = sequence(parsers.name_or_index, "names, indices or ranges such as '0:5'")
_widths = sequence(
    whole(1, limits.MOST_WIDTH),
    f"positive whole numbers up to {limits.MOST_WIDTH:,}",
    most=limits.MOST_LAYERS,
)


def _max_items(value: Any) -> int | Mapping[str, int]:
    most = whole(1, limits.MOST_ITEMS)
    try:
        if not (isinstance(value, Mapping) or str(value).lstrip().startswith("{")):
            return most(value)
        return parsers.FrozenMapping({k: most(x) for k, x in parsers.mapping(value).items()})
    except ValueError:
        raise ValueError(
            f"must be a whole number from 1 to {limits.MOST_ITEMS:,}, or a mapping to such "
            'numbers, such as {"jobs": 20}'
        ) from None


def _normalizes(value: Any) -> bool | str:
    if str(value).strip().lower() == ANCHORED:
        return ANCHORED
    try:
        return boolean(value)
    except ValueError:
        raise ValueError(f"must be true or false, or {ANCHORED}") from None


def option(default: Any, parser: parsers.Parser, help: str) -> Any:
    """A dataclass field that knows how to read its value, and how to explain itself."""
    return dataclasses.field(default=default, metadata={"parser": parser, "help": help})


@dataclass(frozen=True, kw_only=True)
class EnvFields:
    """The fields that name the environment. Every config starts with them."""

    # fmt: off
    env: str | None = option(None, optional(text),
        "The name of an environment, as `jppo envs` lists it.")
    env_kwargs: Mapping[str, Any] = option(parsers.FrozenMapping(), parsers.mapping,
        "Arguments of the environment's constructor, and values for its parameters.")
    # fmt: on


@dataclass(frozen=True, kw_only=True)
class NetworkFields(EnvFields):
    """The network's fields that PPO and offline learning both have."""

    # fmt: off
    normalize_obs: bool | str | None = option(None, optional(_normalizes),
        "True standardizes each number of a Box observation by its running mean and variance. "
        "anchored keeps the mean of the run's start, works in any units, and leaves images of "
        "bytes or within 0 and 1 as they are. None means anchored, or False with a network or an "
        "encoder of your own, or what the run had that is resumed or started from.")
    obs_clip: float | None = option(10.0, optional(real(0, above=True)),
        "Clip normalized observations to plus or minus this.")

    encoder: str = option("auto", choice(ENCODERS),
        "mlp flattens every observation, even a Sequence. cnn puts observations with two to "
        "four axes through convolutions, and auto only those that look like images.")
    prefer_channels_last: bool | None = option(None, optional(boolean),
        "True reads an image as [height, width, channels], unless at most 4 channels come before "
        "sides of 16 or more, and flattens an observation with four axes. None means False, or "
        "what the run had that is resumed or started from.")
    image_features: int | None = option(None, optional(whole(1, limits.MOST_WIDTH)),
        "The width of a dense ReLU layer after each image's convolutions, before the image is "
        "joined with the rest of the observation. None leaves that layer out.")
    ordered_items: bool = option(True, boolean,
        "Actions may refer to the items of a Sequence by their places, as in 'run job 3'. False "
        "makes the policy ignore their order, as the encoder for sets does.")
    hidden_sizes: tuple[int, ...] = option((64, 64), _widths,
        "The widths of the MLP's layers.")
    critic_hidden_sizes: tuple[int, ...] | None = option(None, optional(_widths),
        "The widths of the critic's layers, if they differ from hidden_sizes.")
    layer_norm: bool = option(False, boolean,
        "Apply layer normalization after the activation of each of the MLP's layers.")
    activation: str = option("tanh", choice(ACTIVATIONS),
        f"The MLP's activation: {', '.join(ACTIVATIONS)}.")
    shared_torso: bool = option(False, boolean,
        "The actor and the critic share one encoder, memory and MLP.")
    critic_keys: tuple[str, ...] = option((), _names,
        "Entries of a dict observation that only the critic sees.")
    actor_obs: tuple[str, ...] = option((), _sensors,
        "All that the actor sees: entries of a dict observation, even privileged ones, or elements "
        "of a vector, as in 0:5 or state/0:5. By default, everything but critic_keys.")
    action_distribution: str = option("gaussian", choice(DISTRIBUTIONS),
        "The distribution of Box actions: gaussian, or beta, which is stretched to their bounds.")
    state_dependent_std: bool = option(False, boolean,
        "The actor computes the Gaussian's standard deviation from the observation.")
    squash_actions: bool = option(False, boolean,
        "Bring Box actions into their bounds by tanh, rather than by clipping.")

    memory: str = option("none", choice(MEMORIES),
        f"How the episode so far is summarized: {', '.join(MEMORIES)}.")
    memory_size: int = option(64, whole(1, limits.MOST_WIDTH),
        "The width of each memory layer.")
    memory_layers: int = option(1, whole(1, limits.MOST_MEMORY_LAYERS),
        "The number of memory layers. Those of a stack after the first are dense layers whose "
        "outputs are stacked.")
    memory_window: int = option(8, whole(2, limits.MOST_WINDOW),
        "Steps that each layer of a stack or a transformer sees, the present one included.")
    memory_heads: int = option(4, whole(),
        "A transformer's attention heads.")
    memory_feedback: bool = option(False, boolean,
        "Give the memory the previous action and reward too. The reward enters as sign(r) log(1 + "
        "|r|).")
    # fmt: on


@dataclass(frozen=True, kw_only=True)
class ModelConfig(NetworkFields):
    """All the fields that a `Model` reads, which by itself this record does not check.

    In a model's config, `env` is None if an object was given in place of a name.
    """

    # fmt: off
    max_items: int | Mapping[str, int] | None = option(None, optional(_max_items),
        "The most items that a Sequence in a Python environment's observation can hold: one "
        'number, or one for each entry, as in {"jobs": 20, "machines": 4}. None means what the run '
        "had that is resumed or started from.")
    critic_obs: tuple[str, ...] = option((), _sensors,
        "All that the critic sees, written like actor_obs. By default, the whole observation.")
    hide_privileged: bool | None = option(None, optional(boolean),
        "Add the entries that Brax, Playground and EnvPool call privileged to critic_keys. None "
        "means True, or what the run had that is resumed or started from.")
    clip_actions: bool = option(True, boolean,
        "Clip Box actions to their bounds. False gives the environment the Gaussian's samples as "
        "they are.")
    scale_actions: bool | None = option(None, optional(boolean),
        "The built-in policy starts in the middle of a Box's range, and its outputs span that "
        "range. None does so unless the range is about -1 to 1. A policy_head of (mean, log_std) "
        "is scaled in the same way if it has the attribute scalable = True.")

    agent_id: bool | None = option(None, optional(boolean),
        "Agents that act at once also see which of them they are. None means True if their spaces "
        "differ, if they are on opposing sides, or if two of them start with the same observation.")
    central_critic: bool = option(False, boolean,
        "MAPPO in place of IPPO: the critic also sees the state of the world, or if the "
        "environment has none, the observations of all agents.")

    compute_dtype: str = option("float32", choice(("float32", "bfloat16")),
        "bfloat16 runs the MLP and the convolutions in that type, which changes the numerics. "
        "Parameters, memories, heads and losses stay as they are.")
    matmul_precision: str | None = option(None, optional(choice(PRECISIONS)),
        "The precision of float32 products in the networks and in a JAX environment: default, high "
        "or highest. Only highest keeps a GPU from TF32 and a TPU from bfloat16. None follows JAX "
        "in the networks, and is highest in the environment.")
    # fmt: on

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


MODEL_FIELDS = ModelConfig.__dataclass_fields__
_WITHOUT_EFFECT_ON_WEIGHTS = (
    "env",
    "env_kwargs",
    "max_items",  # weights that depend on it have other shapes
    "hide_privileged",  # a model's critic_keys say what came of it
    "compute_dtype",
    "matmul_precision",
)
# The fields that decide what a set of weights means.
NETWORK_FIELDS = tuple(name for name in MODEL_FIELDS if name not in _WITHOUT_EFFECT_ON_WEIGHTS)
