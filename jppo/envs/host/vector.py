"""`HostEnvs`: a Gymnasium vector environment, in either auto-reset mode, as plain arrays."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jppo.core.types import PyTree
from jppo.envs import spaces
from jppo.envs.base import detached
from jppo.envs.boundary import check_action_space
from jppo.envs.host import infos
from jppo.envs.spaces import ACTION_MASK


class EnvironmentFailure(RuntimeError):
    """A host environment raised, or lost its worker process."""


@dataclass(kw_only=True, slots=True)
class HostStep:
    """What one action in each of B environments led to.

    Attributes:
        obs: What to act on next.
        final_obs: What the action really led to, also at the end of an episode.
        valid: False where the environment only reset itself, and ignored the action.
        info: The entries asked for, as `[B]` numbers, and NaN where one was absent.
    """

    obs: PyTree
    final_obs: PyTree
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    info: dict[str, np.ndarray]


class HostEnvs:
    """`spec` holds the spaces. A mask in the info becomes part of the observation."""

    def __init__(self, name: str, envs: Any, info_keys: Sequence[str], *, is_ours: bool) -> None:
        self.name, self.num_envs = name, int(envs.num_envs)
        self._envs, self._info_keys, self._is_ours = envs, info_keys, is_ours
        self._has_failed = False
        self.resets_late = _resets_late(envs)
        self._raw_space = spaces.from_gym(envs.single_observation_space)
        action_space = spaces.from_gym(envs.single_action_space)
        check_action_space(action_space)
        with self._reporting():
            _, info = self._reset(0)
        has_own_mask = isinstance(self._raw_space, dict) and ACTION_MASK in self._raw_space
        self._mask_size = None if has_own_mask else infos.mask_size(info)
        space = self._raw_space
        if self._mask_size is not None:
            space = _with_mask(space, spaces.MultiBinary((self._mask_size,)))
        self.spec = detached(name, space, action_space)

    def reset(self, seed: int) -> PyTree:
        with self._reporting():
            obs, info = self._reset(seed)
            self._is_due = np.zeros(self.num_envs, bool)
            return self._observe(obs, info)

    def step(self, action: PyTree) -> HostStep:
        with self._reporting():
            own = jax.tree.map(np.array, action)  # some write into it
            raw, reward, terminated, truncated, info = self._envs.step(own)
            valid = ~self._is_due
            terminated = np.logical_and(terminated, valid)
            truncated = np.logical_and(truncated, valid)
            ended, obs = terminated | truncated, self._observe(raw, info)
            final_obs = obs
            if self.resets_late:
                self._is_due = ended
            elif ended.any():
                final_obs = self._observe(
                    self._finals(raw, info, ended), info.get("final_info", {})
                )
            return HostStep(
                obs=obs,
                final_obs=final_obs,
                reward=np.where(valid, reward, 0).astype(float, copy=False),
                terminated=terminated,
                truncated=truncated,
                valid=valid,
                info={name: infos.read(info, name, self.num_envs) for name in self._info_keys},
            )

    def draw(self) -> np.ndarray | None:
        """An RGB image of the first environment, if it was made to give one."""
        if getattr(self._envs, "render_mode", None) != "rgb_array":
            return None
        with self._reporting():
            return np.array(self._envs.render()[0])

    def close(self) -> None:
        """Close the environments, unless they are the user's."""
        if not self._is_ours:
            return
        if self._has_failed and hasattr(self._envs, "processes"):
            # Its own `close` would wait for replies that have been read already, or never come.
            for process in self._envs.processes:
                process.terminate()
            self._envs.closed = True
        self._envs.close()

    def _reset(self, seed: int) -> tuple[Any, Mapping[str, Any]]:
        return self._envs.reset(seed=seed)

    def _observe(self, raw: Any, info: Mapping[str, Any]) -> PyTree:
        obs = _copy(self._raw_space, raw, (self.num_envs,))
        if self._mask_size is None:
            return obs
        return _with_mask(obs, infos.masks(info, self.num_envs, self._mask_size))

    def _finals(self, raw: Any, info: Mapping[str, Any], ended: np.ndarray) -> PyTree:
        if "final_obs" not in info:
            raise ValueError("it resets in the same step, but its info has no 'final_obs'")
        finals = _copy(self._raw_space, raw, (self.num_envs,))
        for i in np.flatnonzero(ended):
            final = _copy(self._raw_space, info["final_obs"][i], ())
            for column, value in zip(jax.tree.leaves(finals), jax.tree.leaves(final), strict=True):
                column[i] = value
        return finals

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        failed_before, self._has_failed = self._has_failed, True
        try:
            yield
            self._has_failed = failed_before
        except (EOFError, ConnectionError) as error:
            raise EnvironmentFailure(
                f"Environment {self.name} lost a connection ({error!r}). One of its worker "
                "processes has probably died."
            ) from error
        except Exception as error:
            raise EnvironmentFailure(
                f"Environment {self.name} failed with {type(error).__name__}: {error}"
            ) from error


def _resets_late(envs: Any) -> bool:
    """Whether an episode's end is followed by a step that only resets."""
    # Vector envs of one class share their metadata, so the last one made would speak for all.
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    mode = getattr(mode, "value", mode) or "NextStep"
    if mode not in ("NextStep", "SameStep"):
        raise ValueError(f"A vector env must reset itself, but its autoreset_mode is {mode!r}.")
    return mode == "NextStep"


def _copy(space: PyTree, value: Any, leading: tuple[int, ...]) -> PyTree:
    """Environments may write into the arrays that they returned before."""
    if isinstance(space, dict):
        return {name: _copy(part, value[name], leading) for name, part in space.items()}
    if isinstance(space, tuple):
        return tuple(_copy(part, value[i], leading) for i, part in enumerate(space))
    return np.array(value, spaces.dtype(space)).reshape(leading + space.shape)


def _with_mask(obs: PyTree, mask: Any) -> dict[str, Any]:
    return {**(obs if isinstance(obs, dict) else {"observation": obs}), ACTION_MASK: mask}
