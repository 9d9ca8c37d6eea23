"""`Config`: every setting of a run, checked when it is made."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jppo.base.errors import InputError
from jppo.config import presets
from jppo.config.conversions import brax, sb3
from jppo.config.conversions.settings import overridden
from jppo.config.fields import Fields
from jppo.config.sizes import Sizes

if TYPE_CHECKING:  # the command line's help reads the fields without JAX
    from jppo.config.hyperparams import Hyperparams


@dataclass(frozen=True, kw_only=True, repr=False)
class Config(Fields):
    """The settings of a run: flat, frozen and hashable.

    A mistake raises a ValueError that names the field and says how to correct it.

    >>> config = Config(total_timesteps=10_000, num_envs=8, num_steps=128, num_minibatches=4)
    >>> config.batch_size, config.minibatch_size, config.num_updates, config.actual_timesteps
    (1024, 256, 9, 9216)
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        Sizes(
            num_envs=self.num_envs,
            num_steps=self.num_steps,
            num_minibatches=self.num_minibatches,
            chunk_length=self.chunk_length or 1,
        ).check()
        if self.batch_size >= 2**31:
            raise InputError(f"num_envs x num_steps = {self.batch_size} must be below 2**31.")
        if self.total_timesteps < self.batch_size:
            raise InputError(
                f"total_timesteps={self.total_timesteps} is less than one update of num_envs x "
                f"num_steps = {self.batch_size}. Raise it to that, or make the rollout smaller."
            )
        check_normalizable(self, self.batch_size)

    @classmethod
    def preset(cls, name: str, **fields: Any) -> "Config":
        """A named config, with `fields` in place of its own.

        >>> Config.preset("torch_dual_clip", env="CartPole-v1").dual_clip
        5.0
        """
        return cls(**presets.fields_of(name, fields))

    @classmethod
    def from_brax(cls, settings: Any = None, **fields: Any) -> "Config":
        """A config of Brax's PPO, with `fields` on top. What jppo has no equal of is refused.

        `settings` holds the arguments of its `ppo.train`, as a mapping or a file. Without it, the
        field `env` names a Playground task, whose published config is used.

        `unroll_length` becomes `num_steps`, or `gae_length` if each environment has several unrolls
        in an update. With another `num_envs`, `num_steps` changes so that an update has as many
        sequences. `num_timesteps` is rounded up as Brax does, and counts actions and not their
        repeats.

        >>> Config.from_brax({"num_timesteps": 5120, "num_envs": 512}, env="brax/ant").num_steps
        10
        """
        return cls(**overridden(brax.fields_of(settings, fields.get("env"), fields), fields))

    @classmethod
    def from_sb3(cls, settings: Any, *, entry: str | None = None, **fields: Any) -> "Config":
        """A config of Stable-Baselines3, with `fields` on top. What has no equal is refused.

        `settings` is one entry, or a file such as the zoo's `ppo.yml`. Of several it takes that of
        the field `env`, or else the one called `entry`.

        Python in the file is read, and never run. With another `num_envs` or `num_steps`, a
        minibatch keeps its size. Your `env_kwargs`, `schedules`, `algorithm` and `algorithm_kwargs`
        add to the converted ones, and `schedules={}` or `algorithm=()` removes those. `use_sde`
        becomes the algorithm `gsde`. A function of the progress becomes a schedule of up to 1,001
        points, an LSTM policy or `frame_stack` a memory, and `AtariWrapper` the arguments of an
        `envpool/` game. Settings that only choose how to evaluate or print are left out.

        >>> Config.from_sb3({"n_timesteps": 1e5, "batch_size": 256}).num_minibatches
        8
        """
        return cls(**overridden(sb3.fields_of(settings, fields.get("env"), entry, fields), fields))

    @property
    def batch_size(self) -> int:
        """Samples in one rollout."""
        return self.num_envs * self.num_steps

    @property
    def minibatch_size(self) -> int:
        """Samples in one gradient step, over all devices."""
        return self.batch_size // self.num_minibatches

    @property
    def num_updates(self) -> int:
        """Rollouts in the run, each followed by its epochs."""
        return self.total_timesteps // self.batch_size

    @property
    def actual_timesteps(self) -> int:
        """The environment steps that will really be taken."""
        return self.num_updates * self.batch_size

    @property
    def hyperparams(self) -> "Hyperparams":
        """The numbers that can change without compiling again. Those without effect are None."""
        unused = self.unused_fields()
        from jppo.config.hyperparams import HYPERPARAMS, Hyperparams

        values: dict[str, Any] = {n: None if n in unused else getattr(self, n) for n in HYPERPARAMS}
        return Hyperparams(**values)


def check_normalizable(config: Config, batch_size: int) -> None:
    """Raise if advantages would be normalized one at a time, which makes each of them 0."""
    groups = config.num_minibatches if config.advantage_norm == "minibatch" else 1
    if config.advantage_norm != "none" and batch_size // groups < 2:
        raise InputError(
            f"advantage_norm={config.advantage_norm!r} over a single sample would erase the "
            "policy gradient. Raise num_envs or num_steps, or set advantage_norm='none'."
        )
