"""From a run's folder to its policy, or to the start of another run."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jppo.core.trees import take
from jppo.core.types import PyTree
from jppo.envs.base import detached
from jppo.envs.make import make_env
from jppo.offline.config import OfflineConfig
from jppo.offline.dataset import Spaces
from jppo.offline.train import network_config, offline_context
from jppo.ppo.assemble import assemble
from jppo.ppo.config import Config
from jppo.ppo.context import Context
from jppo.ppo.entry import PPO
from jppo.ppo.options import NETWORK_FIELDS
from jppo.ppo.parsers import parse_argument, whole
from jppo.ppo.policy import Policy
from jppo.storage.arrays import Arrays, from_arrays
from jppo.storage.folder import Folder, PathLike, Record


def load_policy(
    folder: PathLike,
    *,
    checkpoint: str | int = "last",
    run: int | None = None,
    network: Any = None,
    memory_cell: Callable[[int], Any] | None = None,
) -> Policy:
    """The policy in a run's folder. It needs neither the environment nor the run's devices.

    Args:
        checkpoint: "last", "best", or a step.
        run: In a sweep's folder, the index of one of its runs.
        network: The one that the run was given, if any. The same goes for `memory_cell`.
    """
    record, arrays = _read(Folder(folder), checkpoint, run)
    parts = {"network": network, "memory_cell": memory_cell}
    for name, part in parts.items():
        if (name in record.parts) != (part is not None):
            had = "a" if name in record.parts else "no"
            raise ValueError(
                f"The run in {folder} had {had} {name} of its own, and a folder holds no code. In "
                f"Python, call jppo.load_policy with{'' if name in record.parts else 'out'} "
                f"{name}=."
            )
    ctx = _context(record, run, parts)
    like = jax.eval_shape(lambda: Policy.of(ctx, PPO(ctx).init(jax.random.key(0)).learner))
    try:
        learner = from_arrays(arrays, like.learner.replace(hyperparams=None), "learner")
    except ValueError as error:
        raise ValueError(f"The checkpoint in {folder} does not fit the network: {error}.") from None
    limit = arrays.get("learner.hyperparams.obs_clip")  # a sweep may have varied it
    hyperparams = dataclasses.replace(ctx.config.hyperparams, obs_clip=limit)  # type: ignore[arg-type]
    return jax.device_put(like.replace(learner=learner.replace(hyperparams=hyperparams)))


def read_weights(source: PathLike, config: Config) -> Arrays:
    """The parameters and statistics of the last checkpoint in `source`, if they suit `config`."""
    record, arrays = _read(Folder(source), "last", None)
    theirs = network_fields(record)
    if differing := [name for name in NETWORK_FIELDS if getattr(config, name) != theirs[name]]:
        mends = ", ".join(f"{name}={theirs[name]!r}" for name in differing)
        raise ValueError(f"The weights in {source} are those of another network. Set {mends}.")
    return {
        n: x for n, x in arrays.items() if n.startswith(("learner.params", "learner.statistics"))
    }


def network_fields(record: Record) -> dict[str, Any]:
    """What a config needs to take the weights of that run."""
    if record.kind == "offline":
        known = Spaces.from_plain(record.spaces)
        config = network_config(OfflineConfig(**record.config), known, "network" in record.parts)
    else:
        config = Config(**record.config)
    return {name: getattr(config, name) for name in NETWORK_FIELDS}


def with_weights(state: PyTree, weights: Arrays, runs: int | None, source: PathLike) -> PyTree:
    """An exported `state` with other parameters, and the statistics that those belong with."""
    learner = state.learner

    def read(name: str, like: PyTree) -> PyTree:
        found = from_arrays(weights, like if runs is None else take(like, 0), f"learner.{name}")
        return jax.tree.map(lambda x, y: np.broadcast_to(x, y.shape), found, like)

    statistics = learner.statistics
    try:
        params = read("params", learner.params)
        statistics = statistics.replace(obs=read("statistics.obs", statistics.obs))
    except ValueError as error:
        raise ValueError(f"The checkpoint in {source} does not fit the network: {error}.") from None
    if "learner.statistics.returns.mean" in weights:  # the units of the critic
        statistics = statistics.replace(returns=read("statistics.returns", statistics.returns))
    return state.replace(learner=learner.replace(params=params, statistics=statistics))


def _read(folder: Folder, which: str | int, run: int | None) -> tuple[Record, Arrays]:
    record = folder.record()
    if record.runs is None and run is not None:
        raise ValueError(f"{folder.path} holds one run and no sweep, so leave `run` out.")
    if record.runs is not None and run is None:
        raise ValueError(
            f"{folder.path} holds a sweep, so say which of its runs: --run I, or run=I, from 0 to "
            f"{len(record.runs) - 1}. Its run.json lists them."
        )
    if (checkpoint := folder.checkpoints.load(which)) is None:
        raise ValueError(f"The run in {folder.path} has no checkpoint yet.")
    if record.runs is None:
        return record, checkpoint.arrays
    return record, take(
        checkpoint.arrays, parse_argument("run", whole(0, len(record.runs) - 1), run)
    )


def _context(record: Record, run: int | None, parts: dict[str, Any]) -> Context:
    known, fields = Spaces.from_plain(record.spaces), dict(record.config)
    if "env" in record.parts:  # whatever name the config has is not what it was trained on
        fields["env"] = None
    if record.kind == "offline":
        return offline_context(OfflineConfig(**fields), known, **parts)
    config = Config(**fields).replace(num_devices=1)
    env = detached(config.env or "the run's environment", known.observation, known.action)
    label = {} if record.runs is None or run is None else record.runs[run]
    varied = {k.removeprefix("env."): v for k, v in label.items() if k.startswith("env.")}
    if varied and config.env is not None:  # they may move the bounds of its actions
        config = config.replace(env_kwargs={**config.env_kwargs, **varied})
        env = make_env(config.env, config.env_kwargs)
    return assemble(config, env=env, **parts)
