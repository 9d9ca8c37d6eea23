"""`Spec`: a setting, as the config and the objects that `run` would be given."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from jppo import algorithms, migrations
from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.checks.hyperparams import default_hyperparams, parse_value
from jppo.config import spellings
from jppo.config.config import Config
from jppo.config.fields import FIELDS
from jppo.config.hyperparams import as_dict
from jppo.config.plain import to_plain
from jppo.envs import catalog
from jppo.extending.algorithm import Algorithm, as_algorithm
from jppo.extending.combining import combine
from jppo.extending.parts import with_fields_of
from jppo.policy.parts import PARTS, Parts
from jppo.sweeps.plans import Setting
from jppo.train.trainers import algorithm_of

ENV = "env."
# The key of a setting that only gives it a name.
METHOD = "method"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """All that a run is given but its seed and its options.

    Attributes:
        label: The setting in plain values, with a name for each object.
        origin: Tells the user's objects apart, for as long as those live.
    """

    config: Config
    parts: Parts
    env_params: Any = None
    label: dict[str, Any] = dataclasses.field(default_factory=dict)
    origin: tuple[Hashable, ...] = ()

    @functools.cached_property
    def algorithm(self) -> Algorithm:
        return algorithm_of(self.config, self.parts.algorithm)

    @functools.cached_property
    def values(self) -> dict[str, float]:
        """The numbers that may differ between the runs of one program."""
        config = with_fields_of(self.algorithm, self.config)
        found = as_dict(default_hyperparams(config, self.algorithm))
        if self.has_scalar_params:
            found |= {ENV + name: to_plain(x) for name, x in (self.env_params or {}).items()}
        return {name: x for name, x in found.items() if x is not None}

    @functools.cached_property
    def program(self) -> Hashable:
        """Equal for specs that differ only in their `values`."""
        fixed = {name: getattr(self.config, name) for name in FIELDS if name not in self.values}
        kwargs = fixed.pop("algorithm_kwargs")
        fixed["algorithm_kwargs"] = type(kwargs)(
            {k: kwargs[k] for k in kwargs.keys() - self.values}
        )
        params = None if self.has_scalar_params else id(self.env_params)
        return *fixed.items(), frozenset(self.values), self.origin, params

    @property
    def key(self) -> Hashable:
        """Equal for a setting that is repeated."""
        return self.program, frozenset(self.values.items()), self.label.get(METHOD)

    @property
    def has_scalar_params(self) -> bool:
        given = {} if self.env_params is None else self.env_params
        return isinstance(given, Mapping) and all(
            isinstance(x, int | float | np.number) for x in given.values()
        )

    @property
    def is_host(self) -> bool:
        return catalog.is_host(self.config.env, self.parts.env)

    def with_values(self, values: Mapping[str, Any]) -> "Spec":
        """A spec of the same program."""
        values = {name: x for name, x in values.items() if x != self.values[name]}
        fields = {name: x for name, x in values.items() if name in FIELDS}
        params = {name.removeprefix(ENV): x for name, x in values.items() if name.startswith(ENV)}
        own = {n: parse_value(self.algorithm, n, values[n]) for n in self._own(values)}
        given = self.parts.algorithm
        if given is not None and (of_given := own.keys() & given.hyperparams):
            changed = {name: own.pop(name) for name in of_given}
            given = given.replace(hyperparams={**given.hyperparams, **changed})
        fields |= {"algorithm_kwargs": {**self.config.algorithm_kwargs, **own}} if own else {}
        return dataclasses.replace(
            self,
            config=self.config.replace(**fields),
            parts=dataclasses.replace(self.parts, algorithm=given),
            env_params={**self.env_params, **params} if params else self.env_params,
        )

    def _own(self, values: Mapping[str, Any]) -> list[str]:
        return [name for name in values if name in self.algorithm.hyperparams]


def resolve(config: Any, setting: Setting, arguments: Mapping[str, Any]) -> Spec:
    """The `config` under a `setting`. `arguments` has the parts and the `env_params` of all."""
    if not isinstance(setting, Mapping):
        raise InputError(f"Each setting must be a dict, such as jppo.grid gives; got {setting!r}.")
    label = {str(name): shown(x) for name, x in setting.items()}
    with naming(label):
        spec = _resolve(config, dict(setting), arguments)
        spec.values  # noqa: B018, which raises for a field that the algorithm can't have
    return dataclasses.replace(spec, label=label)


@contextlib.contextmanager
def naming(label: Mapping[str, Any]) -> Iterator[None]:
    """An error within this says which setting it is about."""
    try:
        yield
    except InputError as error:
        error.args = (f"In the setting {as_text(label)}: {error}",) if label else error.args
        raise
    except Exception as error:
        error.add_note(f"This is in the setting {as_text(label)}.")
        raise


def as_text(label: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={x}" for name, x in label.items())


def _resolve(config: Any, rest: dict[str, Any], arguments: Mapping[str, Any]) -> Spec:
    if "seed" in rest:
        raise InputError("A setting has no seed. Every setting gets all the seeds.")
    if not isinstance(rest.pop(METHOD, ""), str):
        raise InputError(f"{METHOD} is a name for the setting, so it must be text.")
    objects, fields = {name: arguments.get(name) for name in PARTS}, dict[str, Any]()
    common, params = objects["algorithm"], rest.pop("env_params", arguments.get("env_params"))
    objects["algorithm"] = None
    for name in [name for name in rest if name in FIELDS or name in PARTS]:
        value = rest.pop(name)
        is_field = name not in PARTS or (name in FIELDS and _is_text(value))
        if name in PARTS:
            objects[name] = None if is_field else value
        if name in FIELDS:
            fields[name] = value if is_field and value is not None else FIELDS[name].default
        if is_field and name not in PARTS:
            fields[name] = value
    fields |= {} if objects["env"] is None else {"env": None}
    origin = id(common), *map(id, objects.values())
    if given := [as_algorithm(x) for x in (objects["algorithm"], common) if x is not None]:
        objects["algorithm"] = combine(*given)

    make, base = _maker(config)
    names = Config.parse_field("algorithm", (base | fields).get("algorithm", ()))
    names = tuple(name for name in names if name != "ppo")
    kwargs = dict(Config.parse_field("algorithm_kwargs", (base | fields).get("algorithm_kwargs")))
    taken = _arguments_of(names)
    if "algorithm" in fields and "algorithm_kwargs" not in fields:
        kwargs = {name: x for name, x in kwargs.items() if name in taken}
    kwargs |= {name: rest.pop(name) for name in taken if name in rest}
    fields |= {"algorithm": names, "algorithm_kwargs": kwargs}

    of_env = {name.removeprefix(ENV): rest.pop(name) for name in [*rest] if str(name)[:4] == ENV}
    if (env := (base | fields).get("env")) is None and objects["env"] is None:
        raise InputError("There is no environment. Give env in the config or in the settings.")
    if of_env and catalog.is_host(env, objects["env"]):
        before = Config.parse_field("env_kwargs", (base | fields).get("env_kwargs"))
        fields["env_kwargs"] = {**before, **of_env}
    elif of_env and not isinstance(params, Mapping | None):
        raise InputError("With env.NAME, env_params must be a dict of those that differ.")
    elif of_env:
        params = {**(params or {}), **of_env}

    spec = Spec(config=make(**fields), parts=Parts(**objects), env_params=params, origin=origin)
    if strangers := [name for name in rest if name not in spec.algorithm.hyperparams]:
        known = [*FIELDS, *PARTS, *taken, *spec.algorithm.hyperparams, METHOD]
        raise unknown("name", strangers[0], known)
    return spec.with_values(rest)


def _maker(config: Any) -> tuple[Callable[..., Config], dict[str, Any]]:
    """A mapping's fields need to make a config only together with those of a setting."""
    if not isinstance(config, Mapping):
        return Config.of(config).replace, vars(config)
    fields = migrations.config(spellings.as_fields(config))
    return functools.partial(Config, **fields), fields


def _arguments_of(names: tuple[str, ...]) -> list[str]:
    shipped = (algorithms.SHIPPED[name] for name in names if name in algorithms.SHIPPED)
    return [key for make in shipped for key in inspect.signature(make).parameters]


def _is_text(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(x, str | None) for x in items)


def shown(value: Any) -> Any:
    plain = to_plain(value)
    if not (isinstance(plain, dict) and "$object" in plain):
        return plain
    named = getattr(value, "func", value)
    return name if isinstance(name := getattr(named, "name", None), str) else name_of(named)


def name_of(part: Any) -> str:
    return getattr(part, "__name__", type(part).__name__)
