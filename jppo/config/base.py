"""`BaseConfig`: the parsing and the checks that `Config` and `OfflineConfig` share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from jppo import migrations
from jppo.base.errors import InputError
from jppo.base.subclasses import inherit_fields
from jppo.config import parsers, spellings
from jppo.config.foreign import unknown_field
from jppo.config.limits import MOST_LAYERS
from jppo.config.model import MODEL_FIELDS, ModelConfig

# Some fields, what they need in order to have an effect, and whether a config has that.
Requirement = tuple[tuple[str, ...], str, Callable[[Any], bool]]

MODEL_REQUIREMENTS: tuple[Requirement, ...] = (
    (("obs_clip",), "normalize_obs=True", lambda c: c.normalize_obs is not False),
    (("critic_keys",), "an empty actor_obs, which hides all else", lambda c: not c.actor_obs),
    (
        ("critic_keys", "actor_obs", "critic_hidden_sizes"),
        "shared_torso=False",
        lambda c: not c.shared_torso,
    ),
    (
        ("squash_actions", "state_dependent_std"),
        "action_distribution='gaussian'",
        lambda c: c.action_distribution == "gaussian",
    ),
    (("memory_heads",), "memory='transformer'", lambda c: c.memory == "transformer"),
    (
        ("memory_window",),
        "memory='stack' or 'transformer'",
        lambda c: c.memory in ("stack", "transformer"),
    ),
    (
        ("memory_size",),
        "a memory with weights; a stack has them from memory_layers=2",
        lambda c: c.memory != "none" and (c.memory != "stack" or c.memory_layers > 1),
    ),
    (
        ("memory_layers", "memory_feedback"),
        "a memory other than 'none'",
        lambda c: c.memory != "none",
    ),
)


def unused_error(name: str, need: str) -> InputError:
    return InputError(f"{name} has no effect here: it needs {need}. Set that, or leave it out.")


def _check_subclass(config: "BaseConfig") -> None:
    """A user's subclass can neither add a field nor give one another default."""
    kind = type(config)
    base = next(cls for cls in kind.__mro__ if cls.__module__.startswith("jppo."))
    inherit_fields(config, base)
    if own := [name for name, x in kind.__dataclass_fields__.items() if "parser" not in x.metadata]:
        raise InputError(
            f"{kind.__name__} declares the field {own[0]}, but a jppo.{base.__name__} has only its "
            "own fields. Give their values as arguments, and an algorithm's as its hyperparams."
        )


class BaseConfig:
    """The base of a frozen dataclass whose fields are made by `option`."""

    # For each field whose value jppo has chosen, what the user gave. A slot stays out of `vars`.
    __slots__ = ("_asked",)
    _asked: dict[str, Any]

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _NOUN: ClassVar[str]
    _KIND: ClassVar[str] = "ppo"
    _REQUIREMENTS: ClassVar[tuple[Requirement, ...]]

    def __new__(cls, *args: Any, **fields: Any) -> Self:
        if strangers := [name for name in fields if name not in cls.__dataclass_fields__]:
            raise unknown_field(f"{cls._NOUN} field", strangers[0], cls.__dataclass_fields__)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        _check_subclass(self)
        object.__setattr__(self, "_asked", {})
        for name in self.__dataclass_fields__:
            object.__setattr__(self, name, self.parse_field(name, getattr(self, name)))
        for name in self.__dataclass_fields__:
            if getattr(self, name) is None and (value := self._resolve(name)) is not None:
                self._asked[name] = None
                object.__setattr__(self, name, value)
        self.refuse_changed(self.unused_fields())
        model = self.model
        if model.memory == "transformer" and model.memory_size % model.memory_heads:
            raise InputError(
                f"memory_size={model.memory_size} must be a multiple of "
                f"memory_heads={model.memory_heads}."
            )
        if model.memory == "stack":
            parsers.parse_argument(
                "A stack's memory_window", parsers.whole(2, MOST_LAYERS), model.memory_window
            )

    def __setstate__(self, state: Any) -> None:
        fields, slots = state
        fields, known = migrations.config(fields), self.__dataclass_fields__
        for name, field in known.items():
            object.__setattr__(self, name, fields.get(name, field.default))
        object.__setattr__(self, "_asked", {k: x for k, x in slots["_asked"].items() if k in known})

    def __repr__(self) -> str:
        """Only the fields that differ from their defaults."""
        changed = (name for name in self.__dataclass_fields__ if not self._is_default(name))
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in changed)})"

    @classmethod
    def of(cls, config: Self | Mapping[str, Any]) -> Self:
        """`config` itself, or the config whose fields a mapping gives, in any known spelling."""
        if isinstance(config, cls):
            return config
        if not isinstance(config, Mapping):
            raise InputError(f"config must be a jppo.{cls.__name__} or a mapping; got {config!r}.")
        return cls(**migrations.config(spellings.as_fields(config), cls._KIND))

    @classmethod
    def parse_field(cls, name: str, value: Any) -> Any:
        """The canonical value of a field, from a value or from its text."""
        from jax.core import Tracer  # the command line's help reads the fields without JAX

        if isinstance(value, Tracer):
            raise InputError(
                f"{name} is traced, but a Config holds plain values. To vary it under jit or vmap, "
                "pass config.hyperparams.replace(...) to train."
            )
        field = cls.__dataclass_fields__[name]
        if callable(value) and field.type in (float, float | None):
            raise InputError(
                f"{name} must be a number, but is a function, such as an optax schedule. Set it to "
                f"the peak value, and add schedules={{'{name}': 'warmup_cosine'}}, 'linear' or "
                "'cosine'. To keep your function, give it as a factor of the progress from 0 to 1: "
                f"schedules={{'{name}': lambda progress: schedule(progress * its_steps) / peak}}."
            )
        return parsers.parse_argument(name, field.metadata["parser"], value)

    def replace(self, **changes: Any) -> Self:
        """A copy with `changes`, checked like any other config. What jppo chose is chosen anew."""
        return dataclasses.replace(self, **self._asked | changes)

    def _with_choices(self, **choices: Any) -> Self:
        """A copy with jppo's `choices`, which a later `replace` takes back."""
        copy = dataclasses.replace(self, **choices)
        changed = {n: getattr(self, n) for n, x in choices.items() if x != getattr(self, n)}
        copy._asked.update(changed | self._asked)
        return copy

    @property
    def model(self) -> ModelConfig:
        """The fields that describe the network and its environment."""
        return ModelConfig(**{name: x for name, x in vars(self).items() if name in MODEL_FIELDS})

    def unused_fields(self) -> dict[str, str]:
        """The fields that the other fields leave without effect, and what each would need."""
        unmet = ((names, need) for names, need, is_met in self._REQUIREMENTS if not is_met(self))
        return {name: need for names, need in unmet for name in names}

    def refuse_changed(self, unused: Mapping[str, str]) -> None:
        """Raise if one of the `unused` fields was given a value other than its default."""
        for name, need in unused.items():
            if name in self.__dataclass_fields__ and not self._is_default(name):
                raise unused_error(name, need)

    def _is_default(self, name: str) -> bool:
        default = self.__dataclass_fields__[name].default
        return getattr(self, name) == (self._resolve(name) if default is None else default)

    def _resolve(self, name: str) -> Any:
        """What a value of None stands for in the field `name`."""
        return None
