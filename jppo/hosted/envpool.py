"""The adapter for EnvPool. A pool is a Gymnasium vector env, but is seeded only when it is made."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.envs import spaces
from jppo.envs.arguments import as_meant
from jppo.envs.boundary import check_action_space
from jppo.envs.spaces import privileged_keys
from jppo.envs.suites.parts import SEVERAL_PLAYERS, multi_player, refuse_kwargs
from jppo.hosted import infos
from jppo.hosted.base import HostEnvs
from jppo.hosted.vector import Info, VectorEnvs
from jppo.math.trees import take

_MASK = "legal_action_mask"  # in the info of its board games
_LIMIT = "max_episode_steps"
# Of its ports of Jumanji's tasks, these call their time limit a termination, and this one has no
# limit but calls a late end a truncation.
_END_AT_LIMIT, _NEVER_CUT = ("Maze", "PacMan", "SlidingTilePuzzle", "Snake"), "Game2048"


def names() -> list[str]:
    import envpool

    return sorted(envpool.list_all_envs())


def obstacle(name: str) -> str | None:
    import envpool

    try:
        spec = envpool.make_spec(name)
        if spec.config.max_num_players > 1:
            return SEVERAL_PLAYERS
        spaces.from_gym(spec.gymnasium_observation_space)
        check_action_space(spaces.from_gym(spec.gymnasium_action_space))
    except (ImportError, RuntimeError, InputError) as error:
        return str(error)
    return None


def by_name(name: str, kwargs: Mapping[str, Any], count: int, info_keys: Sequence[str]) -> HostEnvs:
    import envpool

    if name not in names():
        raise unknown("environment", f"envpool/{name}", [f"envpool/{known}" for known in names()])

    kwargs = as_meant(kwargs, defaults=_defaults(name) if kwargs else {})

    def make(seed: int) -> Any:
        return envpool.make(name, env_type="gymnasium", num_envs=count, seed=seed, **kwargs)

    try:
        return _Pool(f"envpool/{name}", make(0), info_keys, make, has_limit=_LIMIT in kwargs)
    except ImportError as error:
        raise InputError(f"Environment envpool/{name} could not be made: {error}") from error
    except (TypeError, AssertionError, RuntimeError) as error:
        raise InputError(f"Environment envpool/{name} refused {kwargs}: {error}") from error


def _defaults(name: str) -> dict[str, Any]:
    import envpool

    with contextlib.suppress(ImportError, RuntimeError):  # making the pool will say why
        return dict(envpool.make_spec(name).config._asdict())
    return {}


def adapt(env: Any, kwargs: Mapping[str, Any], info_keys: Sequence[str]) -> HostEnvs:
    refuse_kwargs(kwargs)
    if not hasattr(env, "single_action_space"):
        raise InputError("Make the pool with env_type='gymnasium'.")
    return _Pool(type(env).__name__, env, info_keys, None)


class _Pool(VectorEnvs):
    def __init__(
        self,
        name: str,
        pool: Any,
        info_keys: Sequence[str],
        remake: Callable[[int], Any] | None,
        *,
        has_limit: bool = False,
    ) -> None:
        if pool.config["max_num_players"] > 1:
            raise multi_player(name, pool.config["max_num_players"])
        if pool.config["batch_size"] != pool.config["num_envs"]:
            raise InputError(f"{name} must step all its envs together. Leave batch_size out.")
        self._remake, self._has_limit, self._limit = remake, has_limit, pool.config[_LIMIT]
        self._task = type(pool).__name__.removesuffix("GymnasiumEnvPool")
        super().__init__(name, pool, info_keys, is_ours=remake is not None)

    def inspect(self, read_masks: bool) -> None:
        self._reads_masks = read_masks
        super().inspect(read_masks)
        self.spec = self.spec.replace(privileged=privileged_keys(self.spec.observation_space))

    def _reset(self, seed: int) -> tuple[Any, Info]:
        if self._remake is not None:
            self._envs.close()
            self._envs = self._remake(seed)
        raw, info = self._envs.reset()
        self._lives = info.get("lives")
        self.has_games = "episodic_life" in self._envs.config and self._lives is not None
        return raw, info

    def _step(self, action: Any) -> tuple[Any, Any, Any, Any, Info]:
        raw, reward, terminated, truncated, info = self._envs.step(action)
        steps, ended = info["elapsed_step"], terminated | truncated
        if self._has_limit and (~ended & (steps > self._limit)).any():
            raise InputError(f"it ignores {_LIMIT}={self._limit}. Leave that out.")
        if self._task in _END_AT_LIMIT:
            truncated = ended & (steps == self._limit)
        elif self._task == _NEVER_CUT:
            truncated = self._none
        return raw, reward, ended & ~truncated, truncated, info

    def _reset_some(self, which: np.ndarray) -> tuple[Any, Info, np.ndarray]:
        rows = np.maximum(np.cumsum(which) - 1, 0)  # it returns only those that it resets
        raw, info = self._envs.reset(env_id=np.flatnonzero(which).astype(np.int32))
        masks = {name: x for name, x in info.items() if name == _MASK}
        return take(raw, rows), take(masks, rows), which

    def _masks(self, info: Info) -> list[Any]:
        return infos.masks(info if self._reads_masks else {}, self.num_envs, _MASK)

    def _game(self, info: Info, valid: np.ndarray, ended: np.ndarray) -> tuple[Any, Any]:
        lost_life, self._lives = info["lives"] < self._lives, info["lives"]
        goes_on = lost_life & (info["terminated"] == 0) & self._envs.config["episodic_life"]
        return info["reward"].astype(float), ended & ~goes_on
