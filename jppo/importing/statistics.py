"""`VecNormalize`'s statistics, from the live object or from arrays."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.base.types import PyTree, float_dtype
from jppo.config.model import ANCHORED
from jppo.envs.spaces import OBSERVATION
from jppo.importing.archive import Archive
from jppo.math.statistics import Counter, Moments
from jppo.policy.model import Model
from jppo.policy.normalization import OBS_EPS, Statistics, empty_obs_moments

_DEFAULTS: dict[str, Any] = {
    "clip_obs": 10.0,
    "epsilon": 1e-8,
    "clip_reward": 10.0,
    "return_var": None,
}
_HOW = (
    "Give the VecNormalize object as normalization=, or its obs_rms as arrays: a dict or an .npz "
    "file with mean and var, or with just norm_obs=False if it had that"
)


@dataclass(frozen=True, kw_only=True)
class Normalization:
    """`obs` has a mean and a variance for each entry of a dict, or under None for one array."""

    obs: dict[str | None, tuple[np.ndarray, np.ndarray]]
    count: int
    scales_rewards: bool
    clip_obs: float
    epsilon: float
    clip_reward: float
    return_var: float | None

    def fields(self, has_images: bool) -> dict[str, Any]:
        """Only `anchored` leaves an image as it is beside numbers that it normalizes."""
        fields: dict[str, Any] = {"normalize_obs": False, "normalize_reward": self.scales_rewards}
        if self.obs:
            fields |= {"normalize_obs": ANCHORED if has_images else True, "obs_clip": self.clip_obs}
        return fields | ({"reward_clip": self.clip_reward} if self.scales_rewards else {})

    def statistics(self, model: Model) -> Statistics:
        eps = self.epsilon - (OBS_EPS if model.config.normalize_obs is True else 0)
        left, count = dict(self.obs), Counter.of(self.count)

        def moments(path: Any, like: Moments) -> Moments:
            name = getattr(path[0], "key", None) if path else None
            name = None if name == OBSERVATION and None in left else name
            mean, var = (np.asarray(x, float) for x in left.pop(name, (np.zeros(0),) * 2))
            if {mean.shape, var.shape} != {like.mean.shape}:
                raise InputError(
                    f"normalization needs a mean and a var of the shape {like.mean.shape} for "
                    f"{name or 'the observation'}; got {mean.shape} and {var.shape}."
                )
            if not (np.isfinite(mean).all() and (var >= 0).all()):
                raise InputError("normalization has a mean that is not finite, or a var below 0.")
            return Moments(count=count, mean=_floats(mean), var=_floats(var + eps))

        empty = empty_obs_moments(model.env.observation_space, model.config)
        obs = jax.tree.map_with_path(moments, empty, is_leaf=lambda x: isinstance(x, Moments))
        if left:
            raise InputError(
                f"normalization has statistics for {next(iter(left)) or 'the observation'}, but "
                "jppo can take them only for a Box of the environment that is no image."
            )
        if self.return_var is None or not self.scales_rewards:
            return Statistics(obs=obs)
        spread = _floats(self.return_var + self.epsilon)
        return Statistics(obs=obs, returns=Moments(count=count, mean=_floats(0), var=spread))


def read_normalization(given: Any, archive: Archive) -> Normalization:
    known: dict[str, Any] = {
        "count": int(archive.data["num_timesteps"]),
        "scales_rewards": archive.had_vec_normalize,
    }
    if given is None and archive.had_vec_normalize:
        raise archive.refusal(
            f"it was trained under VecNormalize, and needs its statistics. {_HOW}."
        )
    if given is None:
        return Normalization(obs={}, **known, **_DEFAULTS)
    if isinstance(given, str | os.PathLike):
        if not os.fspath(given).endswith(".npz"):
            raise InputError(f"jppo reads no pickle, since that could run any code. {_HOW}.")
        with np.load(given) as file:
            given = dict(file)
    if isinstance(given, Mapping):
        return Normalization(**known | _of_arrays(given))
    if not hasattr(given, "ret_rms"):
        raise InputError(f"normalization can't be a {type(given).__name__}. {_HOW}.")
    each = given.obs_rms if given.norm_obs else {}
    each = each if isinstance(each, Mapping) else {None: each}
    return Normalization(
        obs={name: (x.mean, x.var) for name, x in each.items()},
        count=max([int(given.ret_rms.count), *(int(x.count) for x in each.values())]),
        scales_rewards=given.norm_reward,
        return_var=float(given.ret_rms.var),
        **{name: float(getattr(given, name)) for name in ("clip_obs", "epsilon", "clip_reward")},
    )


def _of_arrays(given: Mapping[str, Any]) -> dict[str, Any]:
    """The statistics of a dict observation's entries are `mean/KEY` and `var/KEY`."""
    given = dict(given)
    has_obs = bool(given.pop("norm_obs", True))
    numbers = {name: float(given[name]) for name in _DEFAULTS if name in given}
    found: dict[str | None, dict[str, Any]] = {}
    for name in given.keys() - {*numbers, "count"}:
        kind, _, key = name.partition("/")
        if kind not in ("mean", "var"):
            raise unknown("entry of normalization", name, ["mean", "var", "count", *_DEFAULTS])
        found.setdefault(key or None, {})[kind] = given[name]
    if bool(found) != has_obs or any(len(pair) < 2 for pair in found.values()):
        raise InputError(f"normalization needs a mean and a var; got {list(given)}.")
    obs = {key: (x["mean"], x["var"]) for key, x in found.items()}
    count = {"count": int(given["count"])} if "count" in given else {}
    scales = {"scales_rewards": True} if "return_var" in given else {}
    return _DEFAULTS | numbers | count | scales | {"obs": obs}


def _floats(x: Any) -> PyTree:
    return np.asarray(x, float_dtype())
