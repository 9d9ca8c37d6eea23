"""`OfflineConfig`: every setting of learning from a dataset."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jppo.core.names import unknown
from jppo.ppo import spellings
from jppo.ppo.config import Config
from jppo.ppo.options import FIELDS, NETWORK_FIELDS, option, parse_field, unused_error
from jppo.ppo.parsers import boolean, choice, optional, real, whole

_positive, _fraction = real(0, above=True), real(0, 1)
_OF_PPO = {name: FIELDS[name].default for name in ("hidden_sizes", "activation", "squash_actions")}
# What the fields that default to None become.
DEFAULTS: dict[str, dict[str, Any]] = {
    "bc": _OF_PPO | {"gradient_steps": 10_000, "anneal_lr": True},
    "awr": _OF_PPO | {"gradient_steps": 20_000, "anneal_lr": True},
    "td3bc": {
        "hidden_sizes": (128, 128),
        "activation": "relu",
        "squash_actions": True,
        "gradient_steps": 20_000,
        "anneal_lr": False,
    },
}
_BELONGS_TO = {
    "gamma": ("awr", "td3bc"),
    **dict.fromkeys(("temperature", "max_weight"), ("awr",)),
    **dict.fromkeys(
        ("alpha", "n_step", "tau", "policy_delay", "policy_noise", "noise_clip"), ("td3bc",)
    ),
}


def _like_ppo(name: str, **changes: Any) -> Any:
    field = FIELDS[name]
    parser, help = field.metadata["parser"], field.metadata["help"]
    if name in DEFAULTS["bc"]:
        return option(None, optional(parser), f"{help} None leaves it to the algorithm.")
    return option(changes.get("default", field.default), parser, help)


@dataclass(frozen=True, kw_only=True)
class OfflineConfig:
    """The settings of learning from a dataset: flat, frozen and hashable, like `Config`.

    >>> OfflineConfig(algorithm="td3bc").activation
    'relu'
    """

    # fmt: off
    algorithm: str = option("bc", choice(tuple(DEFAULTS)),
        "bc clones behaviour, awr weights it by advantages, and td3bc is TD3+BC.")
    env: str | None = option(None, FIELDS["env"].metadata["parser"],
        "The environment that the data is from, for its spaces and for evaluation.")
    env_kwargs: Mapping[str, Any] = _like_ppo("env_kwargs")

    gradient_steps: int = option(None, optional(whole(1, 2**31 - 1)),
        "Minibatches to learn from, rounded down to whole updates. None leaves it to the "
        "algorithm.")
    steps_per_update: int = option(100, whole(1, 2**31 - 1),
        "Gradient steps that make one update, and so one line of the log.")
    batch_size: int = option(256, whole(2, 2**31 - 1),
        "Rows in a minibatch, drawn with replacement.")
    learning_rate: float = _like_ppo("learning_rate")
    anneal_lr: bool = _like_ppo("anneal_lr")
    max_grad_norm: float | None = _like_ppo("max_grad_norm", default=None)
    gamma: float = _like_ppo("gamma")

    temperature: float = option(0.5, _positive,
        "awr weights a row by exp(advantage / temperature), with standardized advantages.")
    max_weight: float = option(20.0, _positive,
        "awr's cap on that weight.")

    alpha: float = option(2.5, real(0),
        "td3bc's weight on the critic's value, against 1 on staying near the data.")
    n_step: int = option(3, whole(1, 1000),
        "Rewards in a td3bc target before it bootstraps.")
    tau: float = option(0.005, real(0, 1, above=True),
        "How far the target networks move at each step of the actor.")
    policy_delay: int = option(2, whole(),
        "Steps of the critics for each step of the actor.")
    policy_noise: float = option(0.2, real(0),
        "The noise on a target's action, where actions span -1 to 1.")
    noise_clip: float = option(0.5, real(0),
        "Clip that noise to plus or minus this.")

    normalize_obs: bool = option(True, boolean,
        "Standardize Box observations by the dataset's mean and variance.")
    obs_clip: float | None = _like_ppo("obs_clip")
    encoder: str = _like_ppo("encoder")
    hidden_sizes: tuple[int, ...] = _like_ppo("hidden_sizes")
    activation: str = _like_ppo("activation")
    shared_torso: bool = _like_ppo("shared_torso")
    critic_keys: tuple[str, ...] = _like_ppo("critic_keys")
    squash_actions: bool = _like_ppo("squash_actions")
    memory: str = _like_ppo("memory")
    memory_size: int = _like_ppo("memory_size")
    memory_layers: int = _like_ppo("memory_layers")
    memory_window: int = _like_ppo("memory_window")
    memory_heads: int = _like_ppo("memory_heads")
    memory_feedback: bool = _like_ppo("memory_feedback")
    history_length: int = option(16, whole(),
        "Steps up to a row that a recurrent memory reads, from an empty carry.")
    # fmt: on

    def __new__(cls, *args: Any, **fields: Any) -> "OfflineConfig":
        for name in fields.keys() - OFFLINE_FIELDS.keys():
            raise unknown("offline config field", name, OFFLINE_FIELDS)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in OFFLINE_FIELDS:
            value = parse_field(name, getattr(self, name), OFFLINE_FIELDS)
            value = DEFAULTS[self.algorithm].get(name) if value is None else value
            object.__setattr__(self, name, value)
        for name, need in self._unused().items():
            if getattr(self, name) != OFFLINE_FIELDS[name].default:
                raise unused_error(name, need)
        if self.algorithm == "td3bc" and not self.squash_actions:
            raise ValueError("td3bc's actor ends in a tanh, so it needs squash_actions=True.")
        if self.gradient_steps < self.steps_per_update:
            raise ValueError(
                f"gradient_steps={self.gradient_steps} is less than one update of "
                f"steps_per_update={self.steps_per_update}. Raise the first, or lower the second."
            )
        self.for_network()

    def _unused(self) -> dict[str, str]:
        unused = {
            name: f"algorithm={' or '.join(map(repr, owners))}"
            for name, owners in _BELONGS_TO.items()
            if self.algorithm not in owners
        }
        if self.algorithm == "td3bc":
            unused["shared_torso"] = "algorithm='bc' or 'awr'"
        if self.memory in ("none", "stack", "transformer"):
            unused["history_length"] = "a recurrent memory"
        return unused

    def replace(self, **changes: Any) -> "OfflineConfig":
        """A copy with `changes`, checked like any other config."""
        return dataclasses.replace(self, **changes)

    @property
    def num_updates(self) -> int:
        return self.gradient_steps // self.steps_per_update

    @property
    def window(self) -> int:
        """The steps up to a row that the network reads: for a windowed memory, all that it sees."""
        if self.memory in ("stack", "transformer"):
            return self.memory_layers * (self.memory_window - 1) + 1
        return 1 if self.memory == "none" else self.history_length

    def for_network(self) -> Config:
        """The PPO config whose network is the one that this config trains."""
        shared = (*NETWORK_FIELDS, "env", "env_kwargs", "learning_rate", "max_grad_norm", "gamma")
        fields = {name: getattr(self, name) for name in shared}
        return Config(**fields, normalize_reward=self.algorithm == "awr", num_devices=1)


OFFLINE_FIELDS = {field.name: field for field in dataclasses.fields(OfflineConfig)}


def as_offline_config(config: OfflineConfig | Mapping[str, Any]) -> OfflineConfig:
    if isinstance(config, OfflineConfig):
        return config
    if not isinstance(config, Mapping):
        raise ValueError(f"config must be a jppo.OfflineConfig or a mapping; got {config!r}.")
    return OfflineConfig(**spellings.as_fields(config))
