"""`OfflineConfig`: every setting of learning from a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jppo.base.errors import InputError
from jppo.config.base import MODEL_REQUIREMENTS, BaseConfig
from jppo.config.config import Config
from jppo.config.fields import FIELDS
from jppo.config.limits import MOST_WINDOW
from jppo.config.model import EnvFields, ModelConfig, NetworkFields, option
from jppo.config.parsers import boolean, choice, optional, real, whole
from jppo.config.schedules import parse_schedules

if TYPE_CHECKING:  # the command line's help reads the fields without JAX
    from jppo.config.hyperparams import Hyperparams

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


def _like_ppo(name: str, **changes: Any) -> Any:
    field = FIELDS[name]
    parser, help = field.metadata["parser"], field.metadata["help"]
    if name in DEFAULTS["bc"]:
        return option(None, optional(parser), f"{help} None leaves it to the algorithm.")
    return option(changes.get("default", field.default), parser, help)


@dataclass(frozen=True, kw_only=True)
class LearnerFields(EnvFields):
    """The fields that only the learning depends on."""

    # fmt: off
    algorithm: str = option("bc", choice(tuple(DEFAULTS)),
        "bc clones behaviour, awr weights it by advantages, and td3bc is TD3+BC. The "
        "command line also takes module:name, for an OfflineAlgorithm of your own.")

    gradient_steps: int = option(None, optional(whole(1, 2**31 - 1)),
        "Minibatches to learn from, rounded down to whole updates. None leaves it to the "
        "algorithm.")
    steps_per_update: int = option(100, whole(1, 2**31 - 1),
        "Gradient steps that make one update, and so one line of the log.")
    batch_size: int = option(256, whole(2, 2**31 - 1),
        "Rows in a minibatch, drawn with replacement.")
    learning_rate: float = option(1e-3, real(0),
        "The optimizer's learning rate at the start.")
    anneal_lr: bool = _like_ppo("anneal_lr")
    schedules: Mapping[str, Any] = option(FIELDS["schedules"].default, parse_schedules,
        "As in PPO, for learning_rate and max_grad_norm.")
    max_grad_norm: float | None = _like_ppo("max_grad_norm", default=None)
    gamma: float = _like_ppo("gamma", default=0.99)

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
    policy_delay: int = option(2, whole(1, 2**31 - 1),
        "Steps of the critics for each step of the actor.")
    policy_noise: float = option(0.2, real(0),
        "The noise on a target's action, where actions span -1 to 1.")
    noise_clip: float = option(0.5, real(0),
        "Clip that noise to plus or minus this.")

    history_length: int = option(16, whole(1, MOST_WINDOW),
        "Steps up to a row that a recurrent memory reads, from an empty carry.")
    # fmt: on


@dataclass(frozen=True, kw_only=True, repr=False)
class OfflineConfig(BaseConfig, NetworkFields, LearnerFields):
    """The settings of learning from a dataset: flat, frozen and hashable, like `Config`.

    >>> OfflineConfig(algorithm="td3bc").activation
    'relu'
    """

    # These inherited fields have another default or meaning than in PPO.
    # fmt: off
    env: str | None = option(None, FIELDS["env"].metadata["parser"],
        "The environment that the data is from, for its spaces and for evaluation.")
    normalize_obs: bool = option(True, boolean,
        "Standardize Box observations by the dataset's mean and variance.")
    hidden_sizes: tuple[int, ...] = _like_ppo("hidden_sizes")
    activation: str = _like_ppo("activation")
    squash_actions: bool = _like_ppo("squash_actions")
    # fmt: on

    _KIND = "offline"
    _NOUN = "offline config"
    _REQUIREMENTS = (
        (("gamma",), "algorithm='awr' or 'td3bc'", lambda c: c.algorithm != "bc"),
        (("temperature", "max_weight"), "algorithm='awr'", lambda c: c.algorithm == "awr"),
        (
            ("alpha", "n_step", "tau", "policy_delay", "policy_noise", "noise_clip"),
            "algorithm='td3bc'",
            lambda c: c.algorithm == "td3bc",
        ),
        (
            ("shared_torso", "action_distribution", "state_dependent_std"),
            "algorithm='bc' or 'awr'",
            lambda c: c.algorithm != "td3bc",
        ),
        (
            ("history_length",),
            "a recurrent memory",
            lambda c: c.memory not in ("none", "stack", "transformer"),
        ),
        *MODEL_REQUIREMENTS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.schedules:
            if name not in ("learning_rate", "max_grad_norm") or getattr(self, name) is None:
                raise InputError(
                    f"schedules names {name!r}, but offline training can only schedule "
                    "learning_rate, and max_grad_norm if that is set."
                )
        if self.algorithm == "td3bc" and not self.squash_actions:
            raise InputError("td3bc's actor ends in a tanh, so it needs squash_actions=True.")
        if self.gradient_steps < self.steps_per_update:
            raise InputError(
                f"gradient_steps={self.gradient_steps} is less than one update of "
                f"steps_per_update={self.steps_per_update}. Raise gradient_steps, or lower "
                "steps_per_update."
            )

    def _resolve(self, name: str) -> Any:
        return DEFAULTS[self.algorithm].get(name)

    @property
    def model(self) -> ModelConfig:
        """The fields that describe the network and its environment. Actions are not scaled."""
        return super().model.replace(scale_actions=False)

    @property
    def num_updates(self) -> int:
        return self.gradient_steps // self.steps_per_update

    @property
    def window(self) -> int:
        """The steps up to a row that the network reads: for a windowed memory, all that it sees."""
        if self.memory in ("stack", "transformer"):
            return self.memory_layers * (self.memory_window - 1) + 1
        return 1 if self.memory == "none" else self.history_length

    @property
    def hyperparams(self) -> "Hyperparams":
        """Those that the optimizer and the network read. PPO's others are None."""
        from jppo.config.hyperparams import HYPERPARAMS, Hyperparams

        values: dict[str, Any] = {name: vars(self).get(name) for name in HYPERPARAMS}
        values |= {"adam_eps": FIELDS["adam_eps"].default, "init_std": 1.0}
        values["obs_clip"] = self.obs_clip if self.normalize_obs else None
        return Hyperparams(**values)

    def for_network(self) -> Config:
        """A PPO config with the same network, which can go on from these weights."""
        shared = {name: getattr(self, name) for name in ("learning_rate", "max_grad_norm", "gamma")}
        scales_rewards = self.algorithm == "awr"
        return Config(**vars(self.model), **shared, normalize_reward=scales_rewards, num_devices=1)


OFFLINE_FIELDS = OfflineConfig.__dataclass_fields__
