"""The fields of PPO: each one's default, range and meaning. `model.py` has the network's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jppo.base.names import CLIP_MODES
from jppo.config import limits, parsers
from jppo.config.base import MODEL_REQUIREMENTS, BaseConfig
from jppo.config.model import EnvFields, ModelConfig, option
from jppo.config.parsers import boolean, choice, optional, real, sequence, text, whole
from jppo.config.schedules import parse_schedules

_positive, _fraction = real(0, above=True), real(0, 1)
_names = sequence(text, "names")


def _info_keys(value: Any) -> tuple[str, ...]:
    if any(key.endswith(":raw") for key in _names(value)):
        raise ValueError(
            "must be NAME, NAME:sum or NAME:last, since a raw entry has no metric. An algorithm "
            "asks for one with needs=('info/NAME:raw',)"
        )
    return _names(value)


def _policies(value: Any) -> str | Mapping[str, tuple[str, ...]]:
    try:
        if isinstance(value, Mapping) or str(value).lstrip().startswith("{"):
            return parsers.FrozenMapping({k: _names(x) for k, x in parsers.mapping(value).items()})
        return choice(("shared", "sides", "agents"))(value)
    except ValueError:
        raise ValueError(
            "must be shared, sides or agents, or a mapping from names to lists of agents"
        ) from None


@dataclass(frozen=True, kw_only=True)
class TrainingFields(EnvFields):
    """The fields that only the training depends on."""

    # fmt: off
    finite_horizon: bool | None = option(None, optional(boolean),
        "True ends the return at a time limit, and False bootstraps it from the final "
        "observation. None means False, except for Overcooked and the gymnax tasks that have a "
        "finite horizon.")
    info_keys: tuple[str, ...] = option((), _info_keys,
        "Entries of the environment's info to average into the metrics. Write a/b if nested, and "
        "NAME:sum or NAME:last for each episode's sum or last value.")
    log_reward_terms: bool | None = option(None, optional(boolean),
        "Log each reward term's sum over an episode, in Brax, Playground and Gymnasium's MuJoCo "
        "tasks. None means True, unless a run that did not is resumed.")
    read_masks: bool | None = option(None, optional(boolean),
        "False keeps jppo from asking a Python environment for its legal actions, by "
        "action_masks() or from EnvPool. None means True, or what the run had that is resumed or "
        "started from.")

    algorithm: tuple[str, ...] = option((), _names,
        "The names of shipped algorithms, such as gsde or spo, which are combined. The argument "
        "algorithm= adds to them.")
    algorithm_kwargs: Mapping[str, Any] = option(parsers.FrozenMapping(), parsers.mapping,
        "Arguments of the algorithms that the field algorithm names, such as spo_eps. Each goes to "
        "the one that takes it.")
    total_timesteps: int = option(500_000, whole(),
        "Environment steps over all envs, rounded down to whole updates. A step of several agents "
        "counts once.")
    num_envs: int = option(16, whole(),
        "Environments stepped in parallel, counted over all devices.")
    num_steps: int = option(128, whole(),
        "Steps of each environment in one rollout.")
    reset_each_rollout: bool = option(False, boolean,
        "Start every environment anew before each rollout. An episode that this cuts short is "
        "bootstrapped, and is in no metric of episodes.")
    num_epochs: int = option(4, whole(1, limits.MOST_EPOCHS),
        "Passes over each rollout.")
    num_minibatches: int = option(8, whole(),
        "Minibatches, and so gradient steps, in each epoch.")
    chunk_length: int | None = option(None, optional(whole()),
        "With a memory, the consecutive steps that gradients flow through. None takes the length "
        "nearest to 16 that divides num_steps and gives whole minibatches.")
    num_devices: int | None = option(None, optional(whole()),
        "The number of devices that the envs are split over, or in a sweep the runs. None takes "
        "the most devices that each get 256 samples of a minibatch on a CPU, or 16,384 on an "
        "accelerator, and in a sweep all of them.")

    optimizer: str = option("adam", choice(("adam", "muon")),
        "muon orthogonalizes the momentum of each matrix and convolution, and leaves the other "
        "weights to Adam. Its steps have about the size of Adam's. The argument optimizer= takes "
        "any other.")
    learning_rate: float = option(3e-3, real(0),
        "The optimizer's learning rate at the start. With many more epochs or minibatches than "
        "the default, a lower one is better.")
    anneal_lr: bool = option(True, boolean,
        "Lower the learning rate linearly to 0 over the run, unless schedules gives it another "
        "schedule.")
    schedules: Mapping[str, Any] = option(parsers.FrozenMapping(), parse_schedules,
        "For any hyperparameter, a factor that changes over the run: linear, cosine, "
        "warmup_cosine, or points [[progress, factor], ...]. init_std can have none, and obs_clip "
        "no function.")
    adaptive_kl: float | None = option(None, optional(_positive),
        "After each update, divide the learning rate by 1.5 if approx_kl was above twice this, and "
        "multiply it by 1.5 if it was below half of this. The factor stays between 0.01 and 10.")
    target_kl: float | None = option(None, optional(_positive),
        "End an update's epochs when a minibatch's approx_kl passes 1.5 times this. That minibatch "
        "takes no step.")
    max_grad_norm: float | None = option(5.0, optional(_positive),
        "Scale the gradient down to this global norm.")
    adam_eps: float = option(1e-5, _positive,
        "Epsilon of Adam, and of Muon.")

    gamma: float = option(0.995, _fraction,
        "The discount factor.")
    gae_lambda: float = option(0.9, _fraction,
        "GAE's trade of bias (0) against variance (1).")
    gae_length: int | None = option(None, optional(whole()),
        "Estimate advantages within pieces of this many steps, each bootstrapped at its end. None "
        "takes the whole rollout.")
    recompute_advantages: bool = option(False, boolean,
        "Estimate the advantages and targets again before each epoch, from the critic as it is "
        "then.")
    advantage_norm: str = option("rollout", choice(("rollout", "minibatch", "running", "none")),
        "Normalize advantages over each rollout, each minibatch, with running statistics, or "
        "not at all.")
    advantage_clip: float | None = option(None, optional(_positive),
        "Clip advantages to plus or minus this, after normalizing them.")
    advantage_momentum: float = option(0.1, _fraction,
        "After k rollouts, the running mean and unbiased variance move toward a new rollout's by "
        "the larger of this and 1 / (k + 1).")
    advantage_ddof: int = option(0, whole(0, 1),
        "0 normalizes by the biased variance, and 1 by the unbiased one.")
    advantage_eps: float = option(1e-8, _positive,
        "Keeps the normalization from dividing by zero.")
    advantage_eps_mode: str = option("var", choice(("var", "std")),
        "Divide by sqrt(var + eps), or by std + eps as torch code usually does.")

    clip_eps: float = option(0.2, _positive,
        "The probability ratio is clipped to 1 plus or minus this.")
    dual_clip: float | None = option(None, optional(real(1, above=True)),
        "Where the advantage is negative, a ratio above this gives no gradient.")
    dual_clip_positive: bool = option(False, boolean,
        "Apply the dual clip to positive advantages too, which erases their gradient. For "
        "reproducing code that does so.")
    value_clip: float | None = option(None, optional(_positive),
        "Clip the value's change within an update to plus or minus this.")
    value_clip_mode: str = option("max", choice(CLIP_MODES),
        "Take the max of the clipped and unclipped value loss, the clipped one alone as "
        "Stable-Baselines3 does, or the min to reproduce code that does so.")
    value_coef: float = option(0.5, real(0),
        "The weight of the value loss, which is half the squared error.")
    entropy_coef: float = option(0.01, real(0),
        "The weight of the entropy bonus.")
    init_std: float | None = option(None, optional(_positive),
        "The standard deviation of Box actions at the start. None means 1, or with scale_actions "
        "half of their range. It is read only at the start.")

    normalize_reward: bool = option(True, boolean,
        "Divide rewards by the running standard deviation of the discounted return.")
    reward_scale: float | None = option(None, optional(_positive),
        "Multiply rewards by this, after normalize_reward if that is on. Further reward streams "
        "are left as they are.")
    reward_clip: float | None = option(None, optional(_positive),
        "Clip rewards to plus or minus this, after normalizing and scaling them. Further reward "
        "streams are left as they are.")

    policies: str | Mapping[str, tuple[str, ...]] | None = option(None, optional(_policies),
        "Which of the agents that act at once share a policy: shared for all, sides, agents for "
        'one each, or a mapping such as {"cooks": ["agent_0", "agent_1"]}. None means sides if the '
        "environment has those, or what the run had that is resumed or started from.")
    opponent_pool: int | None = option(None, optional(whole(1, limits.MOST_SNAPSHOTS)),
        "In a game of turns, keep this many earlier snapshots of the policy to play against.")
    opponent_rate: float = option(0.5, _fraction,
        "The part of the games that is played against a snapshot. The others are self-play.")
    snapshot_every: int = option(100_000, whole(),
        "Steps between snapshots, rounded up to whole updates. Each replaces the oldest.")
    # fmt: on


@dataclass(frozen=True, kw_only=True, repr=False)
class Fields(BaseConfig, ModelConfig, TrainingFields):
    """All the fields, and what each depends on. `Config` adds the checks of the sizes."""

    _NOUN = "config"
    _REQUIREMENTS = (
        (("algorithm_kwargs",), "a name in the field algorithm", lambda c: bool(c.algorithm)),
        (
            ("advantage_momentum",),
            "advantage_norm='running'",
            lambda c: c.advantage_norm == "running",
        ),
        (
            ("advantage_ddof",),
            "advantage_norm='rollout' or 'minibatch'",
            lambda c: c.advantage_norm in ("rollout", "minibatch"),
        ),
        (
            ("advantage_eps", "advantage_eps_mode"),
            "an advantage_norm other than 'none'",
            lambda c: c.advantage_norm != "none",
        ),
        (("dual_clip_positive",), "dual_clip", lambda c: c.dual_clip is not None),
        (("value_clip_mode",), "value_clip", lambda c: c.value_clip is not None),
        (("chunk_length",), "a memory other than 'none'", lambda c: c.memory != "none"),
        (
            ("clip_actions",),
            "a Gaussian without squashing",
            lambda c: c.action_distribution == "gaussian" and not c.squash_actions,
        ),
        (("central_critic", "critic_obs"), "shared_torso=False", lambda c: not c.shared_torso),
        (
            ("opponent_rate", "snapshot_every"),
            "an opponent_pool",
            lambda c: c.opponent_pool is not None,
        ),
        *MODEL_REQUIREMENTS,
    )

    def refuse_changed(self, unused: Mapping[str, str]) -> None:
        """Where `init_std` has no effect, nothing is scaled, so 1 is what its default means."""
        harmless = {"init_std"} if self.init_std == 1 else set()
        super().refuse_changed({k: x for k, x in unused.items() if k not in harmless})


FIELDS = Fields.__dataclass_fields__
