"""A Gymnasium vector environment, in either auto-reset mode, as `HostEnvs`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.envs import masks, spaces
from jppo.envs.arrange import as_number
from jppo.envs.base import detached
from jppo.envs.boundary import check_action_space
from jppo.envs.sequences import padded_space
from jppo.envs.spaces import ACTION_MASK
from jppo.hosted import infos
from jppo.hosted.base import (
    HostEnvs,
    HostStep,
    as_declared,
    checked_obs,
    faulty_steps,
    put_rows,
    stacked,
)
from jppo.math.trees import take

Info = Mapping[str, Any]


class VectorEnvs(HostEnvs):
    """Gymnasium's and EnvPool's adapters fill in the hooks, from `_reset` to `_game`."""

    def __init__(self, name: str, envs: Any, info_keys: Sequence[str], *, is_ours: bool) -> None:
        super().__init__(name, int(envs.num_envs), info_keys)
        self._envs, self._is_ours, self._none = envs, is_ours, np.zeros(self.num_envs, bool)

    def inspect(self, read_masks: bool) -> None:
        with self._reporting():
            self.resets_late = _resets_late(self._envs)
            space = padded_space(self._envs.single_observation_space, self.max_items)
            self._observe_as(space)
            self._declared_actions = self._envs.single_action_space
            check_action_space(action_space := spaces.from_gym(self._declared_actions))
            raw, info = self._reset(0)
            self._checked(raw)
            self._mask_form, self._refuses_masks = None, False
            if masks.can_mask(action_space) and not masks.has_mask(space):
                if (first := self._first_mask(info, action_space, read_masks)) is not None:
                    self._mask_form = masks.MaskForm.of(action_space, first)
                    space = masks.with_mask(space, self._mask_form.space)
                self._refuses_masks = first is None and read_masks
        self.spec = detached(self.name, space, action_space, adds_mask=bool(self._mask_form))

    def reset(self, seed: int) -> PyTree:
        with self._reporting():
            raw, info = self._reset(seed)
            self._is_due = np.zeros(self.num_envs, bool)
            self._obs = self._observe(self._checked(raw), info)
            return self._obs

    def step(self, action: PyTree, allows_inf: bool) -> HostStep:
        with self._reporting():
            own = as_declared(self._declared_actions, action, clip=True)
            return self._outcome(*self._step(own), allows_inf)

    def close(self) -> None:
        if self._is_ours:
            self._envs.close()

    def _picture(self) -> Any:
        is_rgb = getattr(self._envs, "render_mode", None) == "rgb_array"
        return self._envs.render()[0] if is_rgb else None

    def _observe_as(self, space: PyTree) -> None:
        self._raw_space = space

    def _reset(self, seed: int) -> tuple[Any, Info]:
        return self._envs.reset(seed=seed)

    def _step(self, action: PyTree) -> tuple[Any, Any, Any, Any, Info]:
        return self._envs.step(action)

    def _reset_some(self, which: np.ndarray) -> tuple[Any, Info, np.ndarray]:
        """Reset at least `which`. Returns a row for every environment, and those that did reset."""
        raw, info = self._envs.reset()
        return raw, info, np.ones_like(which)

    def _checked(self, raw: Any) -> PyTree:
        return checked_obs(raw, self._raw_space, (self.num_envs,))

    def _final_rows(self, given: Any, ended: np.ndarray) -> PyTree:
        """The final observations of those that have `ended`, from the info's entry for them."""
        return stacked([checked_obs(given[i], self._raw_space) for i in np.flatnonzero(ended)])

    def _masks(self, info: Info) -> list[Any]:
        """Each environment's mask for its next action, or None where it gives none."""
        return infos.masks(info, self.num_envs)

    def _first_mask(self, info: Info, actions: PyTree, read_masks: bool) -> Any:
        """A mask of the environments that have just been reset, if they give any."""
        return next((mask for mask in self._masks(info) if mask is not None), None)

    def _game(self, info: Info, valid: np.ndarray, ended: np.ndarray) -> tuple[Any, Any]:
        """If `has_games`, a step's `score` and `game_over`."""
        raise NotImplementedError

    def _outcome(
        self, raw: Any, reward: Any, terminated: Any, truncated: Any, info: Info, allows_inf: bool
    ) -> HostStep:
        reward = self._column("reward", reward, float)
        terminated = self._column("terminated", terminated, bool)
        truncated, valid = self._column("truncated", truncated, bool), ~self._is_due
        if self.resets_late:
            reward = np.where(valid, reward, 0)
            terminated, truncated = terminated & valid, truncated & valid
        ended = terminated | truncated
        obs = final_obs = self._observe(checked := self._checked(raw), info)
        if self.resets_late:
            self._is_due = ended
        elif np.count_nonzero(ended):
            final_obs = self._finals(checked, info, ended)
        score, game_over = self._game(info, valid, ended) if self.has_games else (reward, ended)
        faulty = self._none
        if not looks_finite(reward, self._obs, final_obs):
            faulty = valid & faulty_steps(self._obs, reward, terminated, final_obs, allows_inf)
            if self.resets_late:  # the policy acts on a final observation, and may remember it
                obs = jax.tree.map(np.array, obs)
                put_rows(obs, ended, jax.tree.map(np.zeros_like, take(obs, ended)))
            if (going_on := faulty & ~ended).any():
                obs, cut = self._restart(obs, going_on)
                faulty, truncated = faulty | (cut & valid), truncated | (cut & valid)
            game_over = game_over | faulty
        self._obs = obs
        return HostStep(
            obs=obs,
            final_obs=final_obs,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            valid=valid,
            faulty=faulty,
            info=self.entries.of_batch(info, valid),
            score=score,
            game_over=game_over,
        )

    def _restart(self, obs: PyTree, which: np.ndarray) -> tuple[PyTree, np.ndarray]:
        raw, info, which = self._reset_some(which)
        self._is_due = self._is_due & ~which
        obs, fresh = jax.tree.map(np.array, obs), self._observe(self._checked(raw), info)
        put_rows(obs, which, take(fresh, which))
        return obs, which

    def _column(self, name: str, values: Any, dtype: type) -> np.ndarray:
        if getattr(values, "shape", None) != (self.num_envs,):
            values = [as_number(name, value, np) for value in values]
        return np.array(values, dtype)

    def _observe(self, obs: PyTree, info: Info, *, is_final: bool = False) -> PyTree:
        """Checked observations, with their masks."""
        if (form := self._mask_form) is not None:
            given = infos.masks(info, self.num_envs) if is_final else self._masks(info)
            return masks.with_mask(obs, stacked([*map(form.read, given)]))
        is_late = self._refuses_masks and not is_final
        if is_late and any(mask is not None for mask in self._masks(info)):
            raise InputError(
                f"it has an {ACTION_MASK} now, but had none at the start, so the policy was made "
                "without one. Give a mask at a reset too."
            )
        return obs

    def _finals(self, obs: PyTree, info: Info, ended: np.ndarray) -> PyTree:
        if "final_obs" not in info:
            raise InputError("it resets in the same step, but its info has no 'final_obs'.")
        finals = jax.tree.map(np.array, obs)
        put_rows(finals, ended, self._final_rows(info["final_obs"], ended))
        return self._observe(finals, info.get("final_info", {}), is_final=True)


def looks_finite(*values: PyTree) -> bool:
    """A quick test that all is well, by sums of squares. It may be wrong only if it says no."""
    for x in values:
        if type(x) is not np.ndarray:
            if not looks_finite(*jax.tree.leaves(x)):
                return False
        elif x.dtype.kind not in "biu" and not float(np.vdot(x, x)) < 1e38:
            return False
    return True


def _resets_late(envs: Any) -> bool:
    """Whether an episode's end is followed by a step that only resets."""
    # Vector envs of one class share their metadata, so the last one made would speak for all.
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    mode = getattr(mode, "value", mode) or "NextStep"
    if mode not in ("NextStep", "SameStep"):
        raise InputError(f"A vector env must reset itself, but its autoreset_mode is {mode!r}.")
    return mode == "NextStep"
