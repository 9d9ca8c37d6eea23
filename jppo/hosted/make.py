"""From a name or an object to `HostEnvs`."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium

from jppo.base.errors import InputError
from jppo.base.signatures import takes
from jppo.config.limits import MOST_HOST_ENVS
from jppo.config.parsers import parse_argument, whole
from jppo.envs import catalog
from jppo.envs.arguments import as_meant
from jppo.envs.base import Env
from jppo.envs.make import adapt_env
from jppo.envs.sequences import MaxItems
from jppo.hosted.base import HostEnvs
from jppo.hosted.randomness import Streams

# Gymnasium's own word for whether each environment has a process. No environment is given it.
_LIMIT = "max_episode_steps"
VECTORIZATION = "vectorization_mode"


@dataclass(frozen=True)
class Recipe:
    """How to make environments one by one, in any process.

    Attributes:
        name: Their full name, if they have one.
        make: Makes one Gymnasium or PettingZoo environment.
        read_masks: As in `open_envs`.
        seed: If there is one, it decides what a constructor draws from the global generators.
        max_items: As in `Config`.
    """

    name: str | None
    make: Callable[[], Any]
    info_keys: Sequence[str] = ()
    read_masks: bool = True
    seed: int | None = None
    max_items: MaxItems = None

    def make_one(self, index: int) -> Any:
        streams = None if self.seed is None else Streams(self.seed, index)
        with streams.in_use() if streams else contextlib.nullcontext():
            env = self.make()
        if not (isinstance(env, gymnasium.Env) or catalog.suite_of(env) is catalog.PETTINGZOO):
            raise InputError(
                "A function given as env must return a gymnasium.Env or an environment of "
                f"PettingZoo; got {env!r}."
            )
        return env

    def open(self, indices: range, made: Sequence[Any] = ()) -> HostEnvs:
        """The environments of these `indices`. The first ones may have been `made` already."""
        envs = [*made, *map(self.make_one, indices[len(made) :])]
        suite = catalog.GYMNASIUM if isinstance(envs[0], gymnasium.Env) else catalog.PETTINGZOO
        maker = getattr(self.make, "func", self.make)
        name = self.name or getattr(maker, "__name__", type(maker).__name__)
        if self.name is None and suite is catalog.PETTINGZOO:
            name = suite.adapter.name_of(envs[0])
        opened = suite.adapter.of_envs(name, envs, self.info_keys, is_ours=True)
        return _inspected(opened, self.read_masks, self.max_items)


def maker_of(name: str | None, kwargs: Mapping[str, Any], env: Any) -> Callable[[], Any] | None:
    """What makes one environment, or None if they come ready-made or all at once."""
    if kwargs.get(VECTORIZATION, "sync") not in ("sync", "async"):
        raise InputError(
            f"env_kwargs[{VECTORIZATION!r}] must be 'sync' or 'async'; got "
            f"{kwargs[VECTORIZATION]!r}."
        )
    kwargs = {key: x for key, x in kwargs.items() if key != VECTORIZATION}
    if env is not None:
        return _own_maker(env, kwargs) if can_open_more(env) else None
    assert name is not None
    suite, own_name = catalog.split_name(name)
    return None if suite is catalog.ENVPOOL else suite.adapter.maker(own_name, kwargs)


def _own_maker(make: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
    """Like `gymnasium.make`, it adds a time limit that the environment doesn't take itself."""
    if _LIMIT not in kwargs or takes(make, _LIMIT):
        return functools.partial(make, **as_meant(kwargs, make))
    limit = parse_argument(_LIMIT, whole(), kwargs.pop(_LIMIT))
    inner = _own_maker(make, kwargs)

    def limited() -> Any:
        if not isinstance(env := inner(), gymnasium.Env):
            raise InputError(f"Only a gymnasium.Env can be given {_LIMIT} by jppo; got {env!r}.")
        return gymnasium.wrappers.TimeLimit(env, limit)

    limited.__name__ = getattr(make, "__name__", type(make).__name__)
    return limited


def open_envs(
    name: str | None,
    kwargs: Mapping[str, Any],
    env: Any,
    count: int,
    info_keys: Sequence[str] = (),
    *,
    read_masks: bool = True,
    max_items: MaxItems = None,
) -> HostEnvs:
    """`count` environments called `name`, or made by the function `env`, or else those of `env`.

    Without `read_masks`, a mask counts only if it is in the observation or in the info of a reset.
    That is for a policy or a dataset that was made without the others.
    """
    check_count(count)
    if make := maker_of(name, kwargs, env):
        own_name = name if env is None else None
        return Recipe(own_name, make, info_keys, read_masks, None, max_items).open(range(count))
    if env is None:
        assert name is not None
        envs = catalog.ENVPOOL.adapter.by_name(
            catalog.split_name(name)[1], kwargs, count, info_keys
        )
    else:
        suite = catalog.suite_of(env)
        assert suite is not None
        envs = suite.adapter.adapt(env, kwargs, info_keys)
    return _inspected(envs, read_masks, max_items)


def check_count(count: int) -> None:
    parse_argument("With a host environment, num_envs", whole(1, MOST_HOST_ENVS), count)


def _inspected(envs: HostEnvs, read_masks: bool, max_items: MaxItems) -> HostEnvs:
    envs.max_items = max_items
    try:
        envs.inspect(read_masks)
        envs.inspect_raw_info()
    except BaseException:
        envs.close()
        raise
    return envs


def env_of(
    env: Any, kwargs: Mapping[str, Any], *, read_masks: bool = True, max_items: MaxItems = None
) -> Env:
    """The `Env` of any name or object. That of a host environment is detached."""
    name, env = (env, None) if isinstance(env, str) else (None, env)
    if not catalog.is_host(name, env):
        return adapt_env(name, kwargs, env)
    envs = open_envs(name, kwargs, env, 1, read_masks=read_masks, max_items=max_items)
    envs.close()
    return envs.spec


def reward_terms(name: str | None, kwargs: Mapping[str, Any], env: Any) -> tuple[str, ...]:
    """The entries of the info that are known to be terms of the reward."""
    if env is not None or name is None:
        return ()
    suite, own_name = catalog.split_name(name)
    return suite.adapter.reward_terms(own_name, kwargs) if suite is catalog.GYMNASIUM else ()


def can_open_more(env: Any) -> bool:
    """Whether `open_envs` makes new environments from `env`, and does not share existing ones."""
    return env is None or isinstance(env, type) or not hasattr(env, "reset")
