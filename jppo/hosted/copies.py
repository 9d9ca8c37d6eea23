"""Gymnasium environments that jppo steps itself, one after another."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, iterate

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.envs import masks
from jppo.envs.arrange import as_number, unpack
from jppo.envs.spaces import ACTION_MASK
from jppo.hosted import infos, scores
from jppo.hosted.base import checked_obs, empty_batch, put_rows
from jppo.hosted.randomness import give_streams
from jppo.hosted.scores import NEW_GAME, SCORE

_OF_A_STEP = ("obs", "reward", "terminated", "truncated", "info")
_NUMBERS = {float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_}
Info = dict[str, Any]


class Copies(SyncVectorEnv):
    """A vector env that resets within the step, in far less time than Gymnasium's own.

    It is also the boundary that JAX environments pass too. Its observations are checked, and are in
    the dtypes of jppo's `space`. Its info has only masks and the `info_keys`, each as it was given.
    """

    def __init__(self, envs: Sequence[Any], info_keys: Sequence[str]) -> None:
        first, self.envs, self.num_envs = envs[0], list(envs), len(envs)
        for side in ("observation_space", "action_space"):
            if others := [x for env in envs if (x := getattr(env, side)) != getattr(first, side)]:
                raise InputError(
                    f"Every environment must have the same {side}, but one has "
                    f"{getattr(first, side)} and another {others[0]}."
                )
        self.single_observation_space = first.observation_space
        self.single_action_space = first.action_space
        self.action_space = batch_space(first.action_space, len(envs))
        self.metadata, self.render_mode = first.metadata, first.render_mode
        self.autoreset_mode, self._info_keys = AutoresetMode.SAME_STEP, info_keys
        self._games = [scores.tap(env) for env in envs] if scores.hides_score(first) else []

    def observe_as(self, space: PyTree) -> None:
        """Set `space`, before the first reset."""
        self.space, is_flat = space, not isinstance(space, dict | tuple)
        self._exact = (space.shape, self.single_observation_space.dtype) if is_flat else None

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Info]:
        """Like Gymnasium's, it takes a `reset_mask` among the options."""
        rows, info = empty_batch(self.space, self.num_envs), Info()
        if seed is not None:
            give_streams(self.envs, seed)
        for i in np.flatnonzero(options["reset_mask"]) if options else range(self.num_envs):
            self._reset_one(rows, info, i, seed=None if seed is None else seed + i, options=None)
        return rows, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        rows = empty_batch(self.space, self.num_envs)
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        rewards, info = self.step_into(rows, terminated, truncated, actions)
        return rows, np.array(rewards, float), terminated, truncated, info

    def step_into(
        self, rows: PyTree, terminations: Any, truncations: Any, actions: Any
    ) -> tuple[list[Any], Info]:
        """Write the observations and set the flags, and give the rewards and the info."""
        count, exact, games, keys = self.num_envs, self._exact, self._games, self._info_keys
        rewards, info, numbers = [], Info(), _NUMBERS
        each = actions if type(actions) is np.ndarray else iterate(self.action_space, actions)
        for i, env, action in zip(range(count), self.envs, each, strict=False):
            if type(outputs := env.step(action)) is not tuple or len(outputs) != 5:
                outputs = unpack(outputs, "step", _OF_A_STEP)
            obs, reward, terminated, truncated, own = outputs
            if not (
                type(reward) in numbers
                and type(terminated) in numbers
                and type(truncated) in numbers
            ):
                named = zip(_OF_A_STEP[1:4], outputs[1:4], strict=True)
                reward, terminated, truncated = (as_number(n, x, np).item() for n, x in named)
            rewards.append(reward)
            if keys:
                for entry, value in infos.keep(own, keys).items():
                    self._note(info, entry, i, value)
            if games:
                info.setdefault(SCORE, np.zeros(count))[i] = games[i].pay_out()
            if terminated or truncated:
                terminations[i], truncations[i] = terminated, truncated
                if "final_obs" not in info:
                    info |= {"final_obs": empty_batch(self.space, count), "final_info": {}}
                self._observe(info["final_obs"], info["final_info"], i, obs, own)
                self._reset_one(rows, info, i)
            elif not own and type(obs) is np.ndarray and (obs.shape, obs.dtype) == exact:
                rows[i] = obs
            else:
                self._observe(rows, info, i, obs, own)
        return rewards, info

    def _reset_one(self, rows: PyTree, info: Info, i: Any, **arguments: Any) -> None:
        outputs = unpack(self.envs[i].reset(**arguments), "reset", ("obs", "info"))
        self._observe(rows, info, i, *outputs)
        if self._games:
            info.setdefault(NEW_GAME, np.zeros(self.num_envs, bool))[i] = self._games[i].is_new
            self._games[i].is_new = False

    def _observe(self, rows: PyTree, info: Info, i: int, obs: Any, own: Any) -> None:
        """Copy an observation and its mask, since an environment may write into them again."""
        mask = own.get(ACTION_MASK) if type(own) is dict or isinstance(own, Mapping) else None
        if type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._exact:
            rows[i] = obs
        else:
            if type(obs) is dict and ACTION_MASK in obs and not masks.has_mask(self.space):
                obs, mask = masks.without_mask(obs), obs[ACTION_MASK]
            put_rows(rows, i, checked_obs(obs, self.space))
        if mask is not None:
            own_copy = mask.copy() if type(mask) is np.ndarray else copy.deepcopy(mask)
            self._note(info, ACTION_MASK, i, own_copy)

    def _note(self, info: Info, entry: str, i: int, value: Any) -> None:
        if entry not in info:
            info[entry] = np.empty(self.num_envs, object)
        info[entry][i] = value
