"""`Evidence`: what a result or a folder tells of each of its runs."""

import functools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.config.model import ModelConfig
from jppo.envs import spaces
from jppo.envs.base import Env
from jppo.envs.masks import has_mask
from jppo.envs.spaces import Box
from jppo.math.collectives import fetch
from jppo.policy.networks.actions import center_and_scale
from jppo.runs.diagnosis.curve import Curve
from jppo.runs.logged import Logged, read_sources
from jppo.runs.storage.arrays import Arrays, to_arrays
from jppo.runs.storage.folder import Folder

_HYPERPARAMS, _OBS, _MOMENTS = "learner.hyperparams.", "collector.obs", "learner.statistics.obs"
_ENTROPY_OF_A_UNIT_GAUSSIAN = math.log(2 * math.pi * math.e) / 2


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Of one run.

    Attributes:
        index: Its place in a sweep.
        metrics: Each is `[updates]`.
        arrays: Parts of its last state, under the names that they have in a checkpoint.
        has_score: False among rivals, whose mean return says nothing.
        is_warm: Whether it started from trained weights.
    """

    index: int | None
    metrics: Mapping[str, np.ndarray]
    arrays: Arrays
    steps: float
    config: ModelConfig
    env: Env
    has_score: bool
    is_warm: bool

    @functools.cached_property
    def hyperparams(self) -> dict[str, float]:
        """PPO's and the algorithm's, without those that are off."""
        own = {name: x for name, x in self.arrays.items() if name.startswith(_HYPERPARAMS)}
        return {name.rpartition(".")[2]: float(f"{x:.6g}") for name, x in own.items()}

    @property
    def envs(self) -> int:
        return len(self.arrays["collector.key"])

    @property
    def scales_rewards(self) -> bool:
        return any(
            name.startswith("learner.") and name.endswith(".returns.var") for name in self.arrays
        )

    @functools.cached_property
    def curve(self) -> Curve | None:
        returns, episodes = self.metrics["episode_return"], self.metrics["episodes"]
        return Curve.of(returns, episodes, self.envs) if self.has_score else None

    @property
    def is_stuck(self) -> bool:
        """Whether its return is known to be no better than at its start, with new weights."""
        return not (self.is_warm or self.curve is None or self.curve.has_risen)

    def mean(self, name: str, start: float = 0, end: float = 1) -> float:
        """That of a metric over a part of the run, or NaN."""
        values = self.metrics.get(name, np.zeros(0))
        part = values[math.floor(start * len(values)) : math.ceil(end * len(values))]
        return float(known.mean()) if (known := part[~np.isnan(part)]).size else math.nan

    def most(self, name: str) -> float:
        """The highest mean of a metric over a tenth of the run, or NaN."""
        return float(np.fmax.reduce([self.mean(name, i / 10, (i + 1) / 10) for i in range(10)]))

    def exploration(self, start: float, end: float) -> float:
        """Over a part of the run, where about 1 is a new policy's, and 0 a deterministic one's.

        For choices it is the entropy over the most that it can be, and for a Gaussian the standard
        deviation over half of the actions' range. It is NaN for any other policy.
        """
        entropy, leaves = self.mean("entropy", start, end), jax.tree.leaves(self.env.action_space)
        if not spaces.has_box(leaves):
            most = sum(
                math.log(n) for x in leaves for n in spaces.choices(x) or [2] * spaces.size(x)
            )
            if has_mask(self.env.observation_space) or self.env.team:
                most = self.most("entropy")
            return entropy / most if most > 0 else math.nan
        if not self._is_gaussian:
            return math.nan
        log_std = entropy / sum(map(spaces.size, leaves)) - _ENTROPY_OF_A_UNIT_GAUSSIAN
        return math.exp(min(log_std, 50)) / self._half_range

    @property
    def first_spread(self) -> float:
        """`init_std` over half of the actions' range, or NaN if no Gaussian started from it."""
        if self.is_warm or not self._is_gaussian:
            return math.nan
        return self.hyperparams.get("init_std", self._half_range) / self._half_range

    @property
    def _is_gaussian(self) -> bool:
        is_plain = self.config.action_distribution == "gaussian" and not self.config.squash_actions
        boxes = (isinstance(x, Box) for x in jax.tree.leaves(self.env.action_space))
        return is_plain and all(boxes) and not self.env.team

    @property
    def _half_range(self) -> float:
        """The geometric mean over the actions' elements."""
        scales = [center_and_scale(x)[1] for x in jax.tree.leaves(self.env.action_space)]
        return math.exp(np.log(np.concatenate(scales)).mean())

    def observed(self) -> list[tuple[np.ndarray, tuple[np.ndarray, np.ndarray] | None]]:
        """Each env's last observation, part by part, with its running mean and std if it has them.

        Choices, bytes and flags are left out, since the network scales those itself.
        """
        found: list[Any] = []
        if any(name.startswith("learner.statistics.policies.") for name in self.arrays):
            return found  # each side's columns have moments of their own
        for name, x in self.arrays.items():
            if name.startswith(_OBS) and x.dtype.kind == "f" and x.size:
                mean, var = (
                    self.arrays.get(name.replace(_OBS, _MOMENTS) + y) for y in (".mean", ".var")
                )
                found.append((x, None if mean is None or var is None else (mean, np.sqrt(var))))
        return found


def read_evidence(source: Any) -> list[Evidence]:
    if isinstance(source, Mapping | list | tuple):
        raise InputError("diagnose takes one result or folder. Call it for each of them.")
    (logged,) = read_sources([source])
    if "approx_kl" not in logged.metrics or "episodes" not in logged.metrics:
        raise InputError("diagnose takes a run that learned in an environment, and no offline one.")
    arrays, shared = (
        _of_folder(logged) if isinstance(source, str | os.PathLike) else _of_result(source)
    )
    runs = arrays["learner.steps.low"].shape
    return [
        Evidence(
            index=i if runs else None,
            metrics={name: np.asarray(x[i], float) for name, x in logged.metrics.items()},
            arrays={
                name: x[np.unravel_index(i, runs) if runs else ()] for name, x in arrays.items()
            },
            steps=float(logged.steps[-1]),
            has_score=not (logged.in_turns or logged.sides),
            **shared,
        )
        for i in range(len(logged))
    ]


def _of_folder(logged: Logged) -> tuple[Arrays, dict[str, Any]]:
    folder = Folder(logged.path or "")
    record, checkpoint = folder.record(), folder.checkpoints.load()
    if checkpoint is None:
        raise InputError(f"The run in {folder.path} has no checkpoint yet.")
    is_warm = record.options["init_from"] is not None
    return checkpoint.arrays, {
        "config": record.model_config(),
        "env": record.env(),
        "is_warm": is_warm,
    }


def _of_result(result: Any) -> tuple[Arrays, dict[str, Any]]:
    learner, collector, model = result.state.learner, result.state.collector, result.policy.model
    read: PyTree = {
        "learner": {
            name: getattr(learner, name) for name in ("hyperparams", "statistics", "steps")
        },
        "collector": {"obs": collector.obs, "key": collector.key},
    }
    is_warm = getattr(result, "_is_warm", False)
    return to_arrays(fetch(read)), {"config": model.config, "env": model.env, "is_warm": is_warm}
