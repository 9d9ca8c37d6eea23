"""The adapter for Gymnasium: a name, a function that makes one environment, or a vector env."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from jppo.config.model import NEWEST_CONVENTIONS
from jppo.core.errors import InputError
from jppo.core.optional import require
from jppo.envs import catalog
from jppo.envs.boundary import warn_of_statistics
from jppo.envs.host import infos, workers
from jppo.envs.host.vector import EnvironmentFailure, HostEnvs, Info
from jppo.envs.host.wrappers import NEW_GAME, SCORE, IsPettingZoo, Tidy, is_atari
from jppo.envs.spaces import ACTION_MASK
from jppo.envs.suites.parts import refuse_kwargs

_MODE = "vectorization_mode"


def names() -> list[str]:
    _register_atari()
    return sorted(gymnasium.registry)


def obstacle(name: str) -> str | None:
    if "ale_py" in str(gymnasium.registry[name].entry_point):  # all alike, and slow to load
        return None
    try:
        with contextlib.closing(by_name(name, {}, 1, ())) as envs:
            envs.inspect(NEWEST_CONVENTIONS)
    except (InputError, EnvironmentFailure) as error:
        return str(error.__cause__ or error)
    return None


def by_name(name: str, kwargs: Mapping[str, Any], count: int, info_keys: Sequence[str]) -> HostEnvs:
    if name.startswith("ALE/"):
        require("ale_py", f"gymnasium/{name}", "gymnasium")
    elif name not in gymnasium.registry:
        _register_atari()
    arguments = {k: v for k, v in kwargs.items() if k != _MODE}
    with _explaining(name, arguments):
        # A spec, unlike a name, also reaches worker processes if the user registered it here.
        make = functools.partial(gymnasium.make, gymnasium.registry.get(name, name), **arguments)
        return _vectorize(f"gymnasium/{name}", make, kwargs.get(_MODE, "sync"), count, info_keys)


@contextlib.contextmanager
def _explaining(name: str, arguments: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"Environment gymnasium/{name} could not be made: {error}") from error
    except (TypeError, AssertionError, KeyError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"Environment gymnasium/{name} refused {arguments}: {error}") from error


def reward_terms(name: str, kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    """Those in the info of one of Gymnasium's own MuJoCo tasks, which a first step shows."""
    entry_point = getattr(gymnasium.registry.get(name), "entry_point", None)
    if not str(entry_point).startswith("gymnasium.envs.mujoco"):
        return ()
    arguments = {k: v for k, v in kwargs.items() if k != _MODE}
    with _explaining(name, arguments), warnings.catch_warnings(action="ignore"):
        env = gymnasium.make(name, **arguments)
    with contextlib.closing(env):
        env.reset(seed=0)
        return tuple(key for key in env.step(env.action_space.sample())[-1] if "reward" in key)


def adapt(env: Any, kwargs: Mapping[str, Any], count: int, info_keys: Sequence[str]) -> HostEnvs:
    if isinstance(env, VectorEnv):
        refuse_kwargs(kwargs)
        return _Envs(type(env.unwrapped).__name__, env, info_keys, is_ours=False)
    if isinstance(env, gymnasium.Env):
        refuse_kwargs(kwargs)
        envs = SyncVectorEnv([lambda: Tidy(env, info_keys)], autoreset_mode=AutoresetMode.SAME_STEP)
        return _Envs(type(env.unwrapped).__name__, envs, info_keys, is_ours=False)
    make = functools.partial(env, **{k: v for k, v in kwargs.items() if k != _MODE})
    name = getattr(env, "__name__", type(env).__name__)
    try:
        return _vectorize(name, make, kwargs.get(_MODE, "sync"), count, info_keys)
    except IsPettingZoo:
        pass
    return catalog.PETTINGZOO.adapter.adapt(env, kwargs, count, info_keys)


def _register_atari() -> None:
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("ale_py")


def _vectorize(
    name: str, make: Callable[[], Any], mode: str, count: int, info_keys: Sequence[str]
) -> HostEnvs:
    if mode not in ("sync", "async"):
        raise InputError(f"env_kwargs[{_MODE!r}] must be 'sync' or 'async'; got {mode!r}.")
    options: dict[str, Any] = {"autoreset_mode": AutoresetMode.SAME_STEP, "copy": False}
    vectorize = SyncVectorEnv if mode == "sync" else workers.Workers
    envs = vectorize([lambda: Tidy(make(), info_keys)] * count, **options)
    return _Envs(name, envs, info_keys, is_ours=True)


class _Envs(HostEnvs):
    def inspect(self, conventions: int) -> None:
        with self._reporting():
            has_masks = self._have("action_masks")
            self._asks_for_masks = has_masks and conventions > 1
            warn_of_statistics(self.name, self._have("obs_rms"), self._have("return_rms"))
        super().inspect(conventions)
        if getattr(self._envs, "render_mode", None) == "rgb_array":
            rate, is_mujoco = self._envs.metadata.get("render_fps"), self._have("mujoco_renderer")
            self.spec = self.spec.replace(steps_per_second=rate, uses_opengl=is_mujoco)
        space = self.spec.observation_space
        if has_masks and not (isinstance(space, dict) and ACTION_MASK in space):
            warnings.warn(
                f"The action_masks() of {self.name} is ignored, since the policy or the data was "
                "made without a mask. Its actions may be illegal.",
                stacklevel=2,
            )
        if not self.has_games and self._may_hide_games():
            warnings.warn(
                f"jppo can't see the games' own scores in the vector env {self.name}. If it clips "
                "rewards, or ends an episode at a lost life, the reported returns do too. Give a "
                "function that makes one environment, or an envpool/ name.",
                stacklevel=2,
            )

    def close(self) -> None:
        if self._has_failed and isinstance(self._envs, workers.Workers):
            self._envs.kill()
        super().close()

    def _reset(self, seed: int) -> tuple[Any, Info]:
        raw, info = super()._reset(seed)
        self.has_games = NEW_GAME in info
        return raw, info

    def _reset_some(self, which: np.ndarray) -> tuple[Any, Info, np.ndarray]:
        # A vector wrapper may keep state for all its environments, and reset all of that.
        if not isinstance(self._envs, SyncVectorEnv | AsyncVectorEnv):
            return super()._reset_some(which)
        return *self._envs.reset(options={"reset_mask": which.copy()}), which

    def _with_masks(self, info: Info) -> Info:
        if not self._asks_for_masks or ACTION_MASK in info:
            return info
        owner = self._outermost_with("action_masks")
        is_each_envs = isinstance(owner, SyncVectorEnv | AsyncVectorEnv)
        masks = list(owner.call("action_masks")) if is_each_envs else owner.action_masks()
        if isinstance(space := self._envs.single_action_space, gymnasium.spaces.MultiBinary):
            masks = [_may_be_one(np.ravel(mask), int(np.prod(space.shape))) for mask in masks]
        return {**info, ACTION_MASK: masks}

    def _game(self, info: Info, valid: np.ndarray, ended: np.ndarray) -> tuple[Any, Any]:
        return infos.read(info, SCORE, self.num_envs), ended & info.get(NEW_GAME, False)

    def _have(self, attribute: str) -> bool:
        """Whether the environments, their wrappers or the vector env's wrappers have it."""
        if isinstance(layer := self._outermost_with(attribute), SyncVectorEnv | AsyncVectorEnv):
            return all(layer.call("has_wrapper_attr", attribute))
        return hasattr(layer, attribute)

    def _outermost_with(self, attribute: str) -> Any:
        """The first vector wrapper that has `attribute`, or else the vector env itself."""
        layer = self._envs
        while isinstance(layer, VectorWrapper) and not hasattr(layer, attribute):
            layer = layer.env
        return layer

    def _may_hide_games(self) -> bool:
        inner = self._envs.unwrapped
        is_tidied = isinstance(inner, workers.Workers) or isinstance(
            getattr(inner, "envs", [None])[0], Tidy
        )
        return not is_tidied and (is_atari(inner) or self._have("ale"))


def _may_be_one(mask: np.ndarray, size: int) -> np.ndarray:
    """MaskablePPO has two entries for each flag: whether it may be 0, and whether it may be 1."""
    if len(mask) != 2 * size:
        return mask
    if not mask[::2].all():
        raise InputError("its action_masks() forces a flag to 1. Declare MultiDiscrete([2, ...]).")
    return mask[1::2]
