"""The adapter for Gymnasium: a name, a function that makes one environment, or a vector env."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from jppo.envs.host import infos
from jppo.envs.host.vector import HostEnvs
from jppo.envs.suites.parts import refuse_kwargs

_MODE = "vectorization_mode"


def names() -> list[str]:
    return sorted(gymnasium.registry)


def by_name(name: str, kwargs: Mapping[str, Any], count: int, info_keys: Sequence[str]) -> HostEnvs:
    arguments = {k: v for k, v in kwargs.items() if k != _MODE}
    try:
        # A spec, unlike a name, also reaches worker processes if the user registered it here.
        make = functools.partial(gymnasium.make, gymnasium.registry.get(name, name), **arguments)
        return _vectorize(f"gymnasium/{name}", make, kwargs.get(_MODE, "sync"), count, info_keys)
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(f"Environment gymnasium/{name} could not be made: {error}") from error
    except (TypeError, AssertionError) as error:
        raise ValueError(f"Environment gymnasium/{name} refused {arguments}: {error}") from error


def adapt(env: Any, kwargs: Mapping[str, Any], count: int, info_keys: Sequence[str]) -> HostEnvs:
    if isinstance(env, VectorEnv):
        refuse_kwargs(kwargs)
        return HostEnvs(type(env.unwrapped).__name__, env, info_keys, is_ours=False)
    if isinstance(env, gymnasium.Env):
        refuse_kwargs(kwargs)
        envs = SyncVectorEnv(
            [lambda: _Tidy(env, info_keys)], autoreset_mode=AutoresetMode.SAME_STEP
        )
        return HostEnvs(type(env.unwrapped).__name__, envs, info_keys, is_ours=False)
    make = functools.partial(env, **{k: v for k, v in kwargs.items() if k != _MODE})
    name = getattr(env, "__name__", type(env).__name__)
    return _vectorize(name, make, kwargs.get(_MODE, "sync"), count, info_keys)


def _vectorize(
    name: str, make: Callable[[], Any], mode: str, count: int, info_keys: Sequence[str]
) -> HostEnvs:
    if mode not in ("sync", "async"):
        raise ValueError(f"env_kwargs[{_MODE!r}] must be 'sync' or 'async'; got {mode!r}.")
    makers = [lambda: _Tidy(make(), info_keys)] * count
    options: dict[str, Any] = {"autoreset_mode": AutoresetMode.SAME_STEP, "copy": False}
    envs: VectorEnv
    if mode == "sync":
        envs = SyncVectorEnv(makers, **options)
    else:  # a fork of a process that runs JAX can deadlock
        envs = AsyncVectorEnv(makers, context="spawn", **options)
    return HostEnvs(name, envs, info_keys, is_ours=True)


class _Tidy(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps a vector env safe from infos that don't batch, and from reused observations."""

    def __init__(self, env: Any, info_keys: Sequence[str]) -> None:
        if not isinstance(env, gymnasium.Env):
            raise ValueError(f"A function given as env must return a gymnasium.Env; got {env!r}.")
        super().__init__(env)
        self._info_keys = info_keys

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        return obs, infos.keep(info, ())

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:  # the reset comes before anything reads it
            obs = copy.deepcopy(obs)
        return obs, reward, terminated, truncated, infos.keep(info, self._info_keys)
