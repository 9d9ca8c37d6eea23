"""The adapter for Gymnasium: a name, a function that makes one environment, or a vector env."""

import contextlib
import functools
import importlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from jppo.base.errors import InputError
from jppo.base.optional import require
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.arguments import as_meant
from jppo.envs.boundary import statistics_error
from jppo.envs.masks import has_mask
from jppo.envs.spaces import ACTION_MASK
from jppo.envs.suites.parts import refuse_kwargs
from jppo.hosted import infos
from jppo.hosted.base import EnvironmentFailure, HostEnvs, as_declared, empty_batch
from jppo.hosted.copies import Copies
from jppo.hosted.make import VECTORIZATION, open_envs
from jppo.hosted.scores import NEW_GAME, SCORE, hides_score, is_atari
from jppo.hosted.tape import Tape
from jppo.hosted.vector import Info, VectorEnvs, looks_finite
from jppo.math.trees import take

_LEAVES_SCORES = re.compile(
    "(Observation|Action)$|^Record|^(AtariPreprocessing|OrderEnforcing|PassiveEnvChecker|TimeLimit)$"
)


def names() -> list[str]:
    _register_atari()
    return sorted(gymnasium.registry)


def obstacle(name: str) -> str | None:
    if "ale_py" in str(gymnasium.registry[name].entry_point):  # all alike, and slow to load
        return None
    try:
        open_envs(f"gymnasium/{name}", {}, None, 1).close()
    except (InputError, EnvironmentFailure) as error:
        return str(error.__cause__ or error)
    return None


def maker(name: str, kwargs: Mapping[str, Any]) -> Callable[[], Any]:
    if name.startswith("ALE/"):
        require("ale_py", f"gymnasium/{name}", "gymnasium")
    elif name not in gymnasium.registry:
        _register_atari()
    return functools.partial(_make, name, _arguments(name, kwargs))


def _make(name: str, arguments: Mapping[str, Any]) -> Any:
    with _explaining(name, arguments):
        return gymnasium.make(gymnasium.registry.get(name, name), **arguments)


def _arguments(name: str, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """What `gymnasium.make` gets."""
    arguments = {k: v for k, v in kwargs.items() if k != VECTORIZATION}
    if (spec := gymnasium.registry.get(name)) is None or spec.entry_point is None:
        return as_meant(arguments, gymnasium.make)
    with _explaining(name, arguments):
        entry = spec.entry_point
        maker = load_env_creator(entry) if isinstance(entry, str) else entry
    return as_meant(arguments, gymnasium.make, maker)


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
    arguments = _arguments(name, kwargs)
    with _explaining(name, arguments), warnings.catch_warnings(action="ignore"):
        env = gymnasium.make(name, **arguments)
    with contextlib.closing(env):
        env.reset(seed=0)
        return tuple(key for key in env.step(env.action_space.sample())[-1] if "reward" in key)


def of_envs(name: str, envs: list[Any], info_keys: Sequence[str], *, is_ours: bool) -> HostEnvs:
    return _OwnEnvs(name, Copies(envs, info_keys), info_keys, is_ours=is_ours)


def adapt(env: Any, kwargs: Mapping[str, Any], info_keys: Sequence[str]) -> HostEnvs:
    """One ready-made environment, or a vector env."""
    refuse_kwargs(kwargs)
    name = type(env.unwrapped).__name__
    if isinstance(env, gymnasium.Env):
        return of_envs(name, [env], info_keys, is_ours=False)
    if type(env) is SyncVectorEnv and all(map(hides_score, env.envs)):  # to see their scores
        return of_envs(name, env.envs, info_keys, is_ours=False)
    return _Envs(name, env, info_keys, is_ours=False)


def _register_atari() -> None:
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("ale_py")


class _Envs(VectorEnvs):
    def inspect(self, read_masks: bool) -> None:
        with self._reporting():
            has_method = self._have("action_masks")
            self._asks_for_masks = has_method and read_masks
            if self._updates("obs_rms"):
                raise statistics_error("observations")
        super().inspect(read_masks)
        with self._reporting():
            self._check_scores()
        if getattr(self._envs, "render_mode", None) == "rgb_array":
            rate, is_mujoco = self._envs.metadata.get("render_fps"), self._have("mujoco_renderer")
            self.spec = self.spec.replace(steps_per_second=rate, uses_opengl=is_mujoco)
        if has_method and not read_masks and not has_mask(self.spec.observation_space):
            warnings.warn(
                f"The action_masks() of {self.name} is ignored, since the policy or the data was "
                "made without a mask. Its actions may be illegal.",
                stacklevel=2,
            )

    def _reset(self, seed: int) -> tuple[Any, Info]:
        raw, info = super()._reset(seed)
        self.has_games = NEW_GAME in info
        return raw, info

    def _reset_some(self, which: np.ndarray) -> tuple[Any, Info, np.ndarray]:
        # A vector wrapper may keep state for all its environments, and reset all of that.
        if not isinstance(self._envs, SyncVectorEnv | AsyncVectorEnv):
            return super()._reset_some(which)
        return *self._envs.reset(options={"reset_mask": which.copy()}), which

    def _masks(self, info: Info) -> list[Any]:
        given = super()._masks(info)
        if not self._asks_for_masks or all(mask is not None for mask in given):
            return given
        owner = self._outermost_with("action_masks")
        is_each_envs = isinstance(owner, SyncVectorEnv | AsyncVectorEnv)
        asked = owner.call("action_masks") if is_each_envs else owner.action_masks()
        if asked is None:
            return given
        return [asked[i] if mask is None else mask for i, mask in enumerate(given)]

    def _first_mask(self, info: Info, actions: PyTree, read_masks: bool) -> Any:
        """Where every first action is legal, only a step may show that there are masks."""
        try:
            mask = super()._first_mask(info, actions, read_masks)
        except NotImplementedError:  # the method is a stub
            self._asks_for_masks = False
            mask = super()._first_mask(info, actions, read_masks)
        if mask is not None or not read_masks:
            return mask
        example = spaces.clip(actions, empty_batch(actions, self.num_envs))
        info = self._envs.step(as_declared(self._declared_actions, example, clip=True))[-1]
        return super()._first_mask(info, actions, read_masks)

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

    def _updates(self, statistics: str) -> bool:
        """Whether a wrapper has these running statistics, and has not been told to freeze them."""
        if not self._have(statistics):
            return False
        layer = self._outermost_with(statistics)
        if not isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
            return bool(getattr(layer, "update_running_mean", True))
        frozen = self._have("update_running_mean") and not any(layer.call("update_running_mean"))
        return not frozen

    def _check_scores(self) -> None:
        """`Copies` see the task's own score. Without it, the rewards have to be that score."""
        if self.has_games:
            return
        if self._updates("return_rms"):
            raise statistics_error("rewards")
        inner = self._envs.unwrapped
        if (is_atari(inner) or self._have("ale")) and (cause := _changes_score(self._envs)):
            raise InputError(
                f"jppo can't see the games' own scores in this vector env, since {cause} may clip "
                "rewards or end an episode at a lost life. Give a function that makes one "
                "environment, a plain SyncVectorEnv, or an envpool/ name."
            )


class _OwnEnvs(_Envs):
    """Those of `Copies`."""

    def reset(self, seed: int) -> PyTree:
        obs = super().reset(seed)
        self._is_plain = type(obs) is np.ndarray and not (self.has_games or self.entries.names)
        self._is_plain &= not self._asks_for_masks
        self._looks_sound = looks_finite(obs)
        return obs

    def record(self, tape: Tape, t: int, action: PyTree, allows_inf: bool) -> None:
        """If all is usual, a plain environment's step needs a tenth of the general one's calls."""
        if not self._is_plain:
            return super().record(tape, t, action, allows_inf)
        try:
            rows, flags = tape.obs[t + 1], (tape.terminated[t], tape.truncated[t])
            own = as_declared(self._declared_actions, action, clip=True)
            rewards, info = self._envs.step_into(rows, *flags, own)
            tape.reward[t] = tape.score[t] = rewards = np.array(rewards, float)
            finals, was_sound = info.get("final_obs"), self._looks_sound
            self._looks_sound = looks_finite(rewards, rows)
            if was_sound and self._looks_sound and ACTION_MASK not in info:
                if finals is None:
                    return None
                if looks_finite(finals):
                    tape.final_obs[t], tape.game_over[t] = finals, flags[0] | flags[1]
                    return None
            self._obs = tape.obs[t]
            step = self._outcome(rows.copy(), rewards, *flags, info, allows_inf)
            self._looks_sound = looks_finite(step.obs)
        except Exception as error:
            raise self._named(error) from error
        return tape.write(t, step, None)

    def _observe_as(self, space: PyTree) -> None:
        super()._observe_as(space)
        self._envs.observe_as(space)

    def _checked(self, raw: Any) -> PyTree:
        return raw

    def _final_rows(self, given: Any, ended: np.ndarray) -> PyTree:
        return take(given, ended)


def _changes_score(envs: Any) -> str | None:
    """The first layer of a vector env of Atari games that is not known to leave scores alone."""
    names, inner = list[str](), envs.unwrapped
    while isinstance(envs, VectorWrapper):
        names, envs = [*names, type(envs).__name__], envs.env
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        names += re.findall(r"<(\w+)", inner.call("__str__")[0].partition("<AtariEnv")[0])
    else:  # ALE's own shows its settings only if it was made by name
        kwargs = getattr(inner.spec, "kwargs", {})
        if kwargs.get("reward_clipping", True) or kwargs.get("episodic_life", False):
            names.append(type(inner).__name__)
    return next((name for name in names if not _LEAVES_SCORES.search(name)), None)
