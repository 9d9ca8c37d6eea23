"""From a run's folder to its policy, or to the start of another run."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jppo.base.errors import InputError
from jppo.base.paths import local_path
from jppo.base.signatures import checks_keywords
from jppo.base.types import PyTree
from jppo.config.config import Config
from jppo.config.factors import factor
from jppo.config.model import NETWORK_FIELDS, ModelConfig
from jppo.config.parsers import parse_argument, whole
from jppo.config.plain import PathLike
from jppo.envs.make import adapt_env
from jppo.envs.parameters import with_defaults
from jppo.envs.spaces import from_plain
from jppo.math.statistics import Counter
from jppo.math.trees import checksum, take
from jppo.multiagent.networks import joined, team_model
from jppo.multiagent.policies import TeamTrainer
from jppo.policy.model import Model, make_model
from jppo.policy.networks.builtin import value_head_name
from jppo.policy.normalization import Statistics, empty_obs_moments
from jppo.policy.parts import NETWORK_PARTS, Parts
from jppo.policy.policy import Policy
from jppo.ppo.normalize import empty_statistics
from jppo.ppo.trainer import Trainer
from jppo.runs import rebuilding, records
from jppo.runs.storage.arrays import Arrays, escape, from_arrays
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.record import Record


@checks_keywords
def load_policy(
    folder: PathLike,
    *,
    checkpoint: str | int = "last",
    run: int | None = None,
    algorithm: Any = None,
    network: Any = None,
    encoder: Any = None,
    memory_cell: Any = None,
    policy_head: Any = None,
    value_head: Any = None,
) -> Policy:
    """The policy in a run's folder. It needs neither the environment nor the run's devices.

    Its weights are those of the algorithm's `eval_params`, if it has that stage. A folder holds no
    code, so give again each part of the network that the run was given.

    Args:
        folder: The run's folder.
        checkpoint: "last", "best", or a step.
        run: In a sweep's folder, the index of one of its runs. `FOLDER#INDEX` means the same.
        algorithm: Your own, if it brought a part of the network. A shipped one is not needed.
        network: The one that the run was given, if any.
        encoder: Likewise.
        memory_cell: Likewise.
        policy_head: Likewise.
        value_head: Likewise.
    """
    given = Parts.among(locals())
    sweep, mark, index = os.fspath(local_path(folder, "A run's folder")).rpartition("#")
    if mark and sweep and index.isdecimal() and run is None and not Folder(folder).path.exists():
        folder, run = sweep, int(index)
    record, arrays = _read(Folder(folder), checkpoint, run)
    given = rebuilding.for_loading(record, given, folder)
    for name in NETWORK_PARTS:
        if name in record.parts and name not in given.names():
            typed = (record.part_names or {}).get(name, "module:name")
            flag = f" On the command line, add --network {typed}." if name == "network" else ""
            raise InputError(
                f"The run in {folder} had a {name} of its own, and a folder holds no code. In "
                f"Python, call jppo.load_policy with {name}=.{flag}"
            )
        if name in given.names() and name not in (*record.parts, *record.brought):
            raise InputError(f"The run in {folder} had no {name} of its own, so leave {name} out.")
    model = _model(record, run, given)
    try:
        each = {k: _policy(model, record, _of_policy(arrays, k)) for k in record.policies}
        if not each:
            return jax.device_put(_policy(model, record, arrays))
        groups = {name: tuple(agents) for name, agents in record.policies.items()}
        return jax.device_put(joined(team_model(model, groups, {}), each))
    except InputError as error:
        raise InputError(f"The checkpoint in {folder} does not fit the network: {error}.") from None


def load_as_needed(
    folder: PathLike, checkpoint: str | int, run: int | None, parts: Mapping[str, Any]
) -> Policy:
    """`load_policy` for one of several folders, which gets only the `run` and `parts` it needs."""
    record = Folder(folder).record()
    needed = {name: parts.get(name) for name in NETWORK_PARTS if name in record.parts}
    if None in record.brought.values():
        needed["algorithm"] = parts.get("algorithm")
    return load_policy(folder, checkpoint=checkpoint, run=run if record.runs else None, **needed)


def read_weights(source: PathLike, config: ModelConfig) -> Arrays:
    """The parameters and statistics of the last checkpoint in `source`, if they suit `config`."""
    record, arrays = _read(Folder(source), "last", None)
    theirs = network_fields(record)
    if differing := [name for name in NETWORK_FIELDS if getattr(config, name) != theirs[name]]:
        values = ", ".join(f"{name}={theirs[name]!r}" for name in differing)
        raise InputError(f"The weights in {source} are those of another network. Set {values}.")
    return _weights(arrays)


def _of_policy(arrays: Arrays, name: str) -> Arrays:
    """Those of a run with several policies, as if it had only this one."""
    own = {f"learner.{x}.{escape(name)}.": f"learner.{x}." for x in ("params", "eval_params")}
    own[f"learner.statistics.policies.{escape(name)}."] = "learner.statistics."
    found = {k: x for k, x in arrays.items() if not k.startswith(tuple(own.values()))}
    for old, new in own.items():
        found |= {new + k.removeprefix(old): x for k, x in arrays.items() if k.startswith(old)}
    return found


def checksum_of_weights(source: PathLike) -> int:
    return checksum(_weights(_read(Folder(source), "last", None)[1]))


def _weights(arrays: Arrays) -> Arrays:
    return {
        n: x for n, x in arrays.items() if n.startswith(("learner.params", "learner.statistics"))
    }


def network_fields(record: Record) -> dict[str, Any]:
    """What a config needs to take the weights of that run."""
    config = record.model_config()
    return {name: getattr(config, name) for name in NETWORK_FIELDS}


def first_weights(weights: Arrays, trainer: Trainer, source: PathLike) -> tuple[PyTree, Statistics]:
    """The parameters and the statistics that `trainer` starts from. What is None in them is new.

    Each policy starts from the one that its agents had.
    """
    theirs, ours = Folder(source).record().policies, trainer.model.policies
    if not (theirs or ours):
        return _first_weights(weights, trainer, source)

    def of_agents(agents: Iterable[int], trainer: Trainer) -> tuple[PyTree, Any]:
        names = {next((k for k, own in theirs.items() if i in own), None) for i in agents}
        if len(names) > 1:
            raise InputError(
                f"In {source}, the agents that share a policy here had different ones: "
                f"{theirs}. Give this run the same policies."
            )
        if theirs and names == {None}:  # they were fixed
            return None, None
        own = _of_policy(weights, str(names.pop())) if theirs else weights
        return _first_weights(own, trainer, source)

    if not isinstance(trainer, TeamTrainer):
        return of_agents(range(trainer.model.env.num_agents), trainer)
    each = {name: of_agents(agents, trainer.member(name)) for name, agents in ours.items()}
    params, statistics = ({name: x[i] for name, x in each.items()} for i in range(2))
    return params, Statistics(obs=None, policies=statistics)


def _first_weights(
    weights: Arrays, trainer: Trainer, source: PathLike
) -> tuple[PyTree, Statistics]:
    model = trainer.model
    params, statistics = jax.eval_shape(
        lambda: (model.network.init(jax.random.key(0), 1.0), empty_statistics(trainer))
    )

    def read(name: str, like: PyTree, *, is_optional: bool = False) -> PyTree:
        prefix = f"learner.{name}"
        if is_optional and not any(stored.startswith(f"{prefix}.") for stored in weights):
            return None
        return from_arrays(weights, like, prefix)

    # The other run may not have had a stream, and so its built-in value head.
    heads = [value_head_name(name) for name in model.architecture.streams]
    try:
        if heads and isinstance(params, dict):
            params = {
                name: read(f"params.{escape(name)}", part, is_optional=name in heads)
                for name, part in params.items()
            }
        else:
            params = read("params", params)
        obs = read("statistics.obs", statistics.obs)
    except InputError as error:
        raise InputError(f"The checkpoint in {source} does not fit the network: {error}.") from None
    return params, Statistics(  # the last two are the units of the critic
        obs=obs,
        returns=read("statistics.returns", statistics.returns, is_optional=True),
        streams=statistics.streams
        and {
            name: read(f"statistics.streams.{escape(name)}", moments, is_optional=True)
            for name, moments in statistics.streams.items()
        },
    )


def _read(folder: Folder, which: str | int, run: int | None) -> tuple[Record, Arrays]:
    record = folder.record()
    if record.runs is None and run is not None:
        raise InputError(f"{folder.path} holds a single run, so leave out --run, or run=.")
    if record.runs is not None and run is None:
        raise InputError(
            f"{folder.path} holds a sweep, so say which of its runs to use: --run I, or run=I, "
            f"from 0 to {len(record.runs) - 1}. Its run.json lists them."
        )
    if record.runs is not None:
        run = parse_argument("run", whole(0, len(record.runs) - 1), run)
    if (checkpoint := folder.checkpoints.load(which, run)) is None:
        raise InputError(f"The run in {folder.path} has no checkpoint yet.")
    records.refuse_edits(folder, checkpoint, (*NETWORK_FIELDS, "the spaces"))
    return record, checkpoint.arrays if run is None else take(checkpoint.arrays, run)


def _model(record: Record, run: int | None, parts: Parts) -> Model:
    env, config = record.env(), record.model_config()
    label = {} if record.runs is None or run is None else record.runs[run]
    values = {k.removeprefix("env."): v for k, v in label.items() if k.startswith("env.")}
    actions = first_actions = env.action_space  # other parameters may move their bounds
    if record.env_params is not None:
        values, actions = record.env_params["values"], from_plain(record.env_params["actions"])
    elif values and config.env is not None:
        actions = with_defaults(adapt_env(config.env, config.env_kwargs), values).action_space
    env = env.replace(action_space=actions, stored_values=values)
    streams = tuple(record.algorithm["streams"]) if record.algorithm else ()
    costs = tuple((record.algorithm or {}).get("costs", {}).items())
    return make_model(config, env, parts, streams, first_actions).replace(costs=costs)


def _policy(model: Model, record: Record, arrays: Arrays) -> Policy:
    def read(name: str, make: Callable[[], PyTree]) -> PyTree:
        return from_arrays(arrays, jax.eval_shape(make), f"learner.{name}")

    space = model.env.observation_space
    is_kept_apart = any(name.startswith("learner.eval_params") for name in arrays)
    weights = "eval_params" if is_kept_apart else "params"
    steps = read("steps", lambda: Counter.of(0))
    obs_clip: Any = arrays.get("learner.hyperparams.obs_clip")  # a sweep may have varied it
    if schedule := record.config.get("schedules", {}).get("obs_clip"):
        config = Config.of(record.config | {"schedules": {"obs_clip": schedule}})
        progress = jnp.minimum(steps.as_float() / config.actual_timesteps, 1)
        obs_clip = obs_clip * factor(config.schedules["obs_clip"], progress)
    return Policy(
        model=model,
        params=read(weights, lambda: model.network.init(jax.random.key(0), 1.0)),
        steps=steps,
        obs_moments=read("statistics.obs", lambda: empty_obs_moments(space, model.config)),
        obs_clip=obs_clip,
    )
