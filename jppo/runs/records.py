"""A job's record, and whether a job may go on from a stored one."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax

from jppo import migrations
from jppo.base.errors import InputError
from jppo.base.names import SUITES_RANDOMIZER
from jppo.compile import devices
from jppo.config.plain import to_plain
from jppo.envs import spaces
from jppo.envs.parameters import with_defaults
from jppo.envs.sequences import maxima
from jppo.extending.algorithm import Algorithm, costs_of
from jppo.math.trees import checksum
from jppo.offline.dataset import Spaces
from jppo.policy.parts import Parts
from jppo.policy.policy import Policy
from jppo.runs import rebuilding
from jppo.runs.jobs.base import Job
from jppo.runs.options import RunOptions
from jppo.runs.storage import files
from jppo.runs.storage.checkpoints import Checkpoint
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.record import Record
from jppo.train.trainers import algorithm_of

_LENGTHS = ("total_timesteps", "gradient_steps")
_WITHOUT_EFFECT_ON_A_RESUME = ("num_devices",)
_OF_THE_WEIGHTS = (
    "normalize_obs",
    "max_items",
    "prefer_channels_last",
    "read_masks",
    "hide_privileged",
    "scale_actions",
    "agent_id",
    "policies",
)
_ONLY_LONGER = (
    "A resume can only make a run longer. To change more, start a new run from its weights with "
    "--init-from, or init_from=."
)


def record_of(
    job: Job, seed: int | None, parts: Parts, options: RunOptions, before: Record | None
) -> Record:
    """`before` is the run that this one resumes or starts from."""
    names = options.part_names
    is_plain = job.kind != "ppo" or (parts.algorithm is None and not job.config.algorithm)
    if parts.randomize is True:
        names = {**(names or {}), "randomize": SUITES_RANDOMIZER}
    return Record(
        kind=job.kind,
        config={f.name: getattr(job.config, f.name) for f in dataclasses.fields(job.config)},
        seed=seed,
        runs=job.labels,
        spaces=Spaces(job.model.env.observation_space, job.model.env.action_space).to_plain(),
        parts=parts.names(),
        data=job.fingerprint,
        first_updates=job.config.num_updates,
        options=options.kept(),
        versions=files.versions(),
        algorithm=None if is_plain else _describe(algorithm_of(job.config, parts.algorithm)),
        population=dataclasses.asdict(job.population) if job.population else None,
        part_names=names,
        env_params=_describe_env_params(job),
        team=job.model.env.team.to_plain() if job.model.env.team else None,
        policies={name: list(own) for name, own in job.model.policies.items()},
        players=job.model.env.players,
        eval_env=options.eval_env if isinstance(options.eval_env, str) else None,
        env_name=job.model.env.name,
        sides=list(job.model.env.team.sides) if job.model.env.team else [],
        finetune_steps=options.finetune_steps,
        brought=rebuilding.makers(job.config, parts, job.model.env, before),
    )


def _describe_env_params(job: Job) -> dict[str, Any] | None:
    if not job.env_values:
        return None
    actions = with_defaults(job.model.env, job.env_values).action_space
    return {"values": to_plain(job.env_values), "actions": spaces.to_plain(actions)}


def _describe(algorithm: Algorithm) -> dict[str, Any]:
    policies = {k: x for k, x in algorithm.references.items() if isinstance(x, Policy)}
    weights = {name: (x.params, x.obs_moments) for name, x in policies.items()}
    return {
        **({"references": {k: checksum(x) for k, x in weights.items()}} if weights else {}),
        **({"curriculum": True} if algorithm.curriculum else {}),
        **({"costs": dict(costs)} if (costs := costs_of(algorithm)) else {}),
        "name": algorithm.name,
        "hyperparams": algorithm.hyperparams,
        "needs": sorted(algorithm.needs),
        "streams": {
            name: {k: v for k, v in vars(stream).items() if k not in ("mix", "limit", "info_key")}
            for name, stream in algorithm.streams.items()
        },
    }


def inherit(config: Any, stored: Record) -> Any:
    """`config`, with the choices that it leaves to jppo made as they were, where they can be."""
    config = config.replace()  # which takes back the choices in a result's config
    changes: dict[str, Any] = {}
    if stored.kind == config._KIND:
        changes |= {k: stored.config[k] for k in stored.left_at_default if config._is_default(k)}
    if getattr(config, "chunk_length", 0) is None and config.memory == stored.config.get("memory"):
        sizes = ("num_envs", "num_steps", "num_minibatches")
        if all(getattr(config, name) == stored.config.get(name) for name in sizes):
            changes["chunk_length"] = stored.config["chunk_length"]
    if getattr(config, "num_devices", 0) is None and jax.process_count() == 1:
        before = stored.config.get("num_devices") or 1
        usable = 1 if devices.is_named() else len(devices.of_platform())
        if before <= usable and config.num_envs == stored.config.get("num_envs"):
            changes["num_devices"] = before
    if getattr(config, "log_reward_terms", False) is None:
        changes["log_reward_terms"] = stored.config.get("log_reward_terms")
    if getattr(config, "finite_horizon", False) is None:
        changes["finite_horizon"] = stored.config.get("finite_horizon")
    return with_choices_of(config, stored).replace(**changes)


def with_choices_of(config: Any, source: Record) -> Any:
    """`config`, reading its environment and scaling its actions as the weights of `source` need."""
    lengths = maxima(Spaces.from_plain(source.spaces).observation) or None
    # An offline run has neither field. It never scales actions, and its data is already padded.
    theirs = {"scale_actions": False, "max_items": lengths, **source.config}
    if source.kind == "offline" != config._KIND:  # which says True even where there is no Box
        theirs["normalize_obs"] = source.model_config().normalize_obs
    config = config.replace()
    left = [name for name in _OF_THE_WEIGHTS if getattr(config, name, 0) is None]
    return config.replace(**{name: theirs.get(name) for name in left})


def continued(stored: Record, now: Record, folder: object) -> Record:
    """The record to go on with, if `now` is the `stored` run, and no shorter than it first was."""
    if stored.kind != now.kind:
        raise InputError(
            f"{folder} holds a run of the kind {stored.kind!r}, so it can't be resumed as "
            f"one of the kind {now.kind!r}."
        )
    before, after = _compared(stored), _compared(now)
    if stored.descriptions is not None:  # which say more of an object than its name
        before, after = _without(before, "$object"), _without(after, "$object")
    differing = [
        name
        for name in before | after
        if before.get(name) != after.get(name)
        and name not in _WITHOUT_EFFECT_ON_A_RESUME
        and not (name in _LENGTHS and now.first_updates >= stored.first_updates)
    ]
    if differing:
        raise InputError(
            f"{folder} holds a different run: {_changes(differing, before, after)}. {_ONLY_LONGER}"
        )
    return dataclasses.replace(
        now,
        first_updates=stored.first_updates,
        versions=stored.versions,
        left_at_default=stored.left_at_default,
        first_weights=stored.first_weights,
        finetune_steps=now.finetune_steps or stored.finetune_steps,
        part_names={**(stored.part_names or {}), **(now.part_names or {})} or None,
    )


def refuse_edits(
    folder: Folder, checkpoint: Checkpoint, names: Collection[str] | None = None
) -> None:
    """Raise if `run.json` no longer says what `checkpoint` was trained with, in any of `names`."""
    record = folder.record()
    then = Record.of(
        checkpoint.record or migrations.checkpoint_record(vars(record), checkpoint.arrays)
    )
    before, after = (_without(_compared(x), "$object") for x in (then, record))
    free = (*_LENGTHS, *_WITHOUT_EFFECT_ON_A_RESUME)
    checked = [name for name in before if name not in free and (names is None or name in names)]
    if differing := [name for name in checked if before[name] != after.get(name)]:
        raise InputError(
            f"{folder.record_file} has been edited since the checkpoint of step "
            f"{checkpoint.step:,}: {_changes(differing, before, after)}. Undo that. "
            f"{_ONLY_LONGER if names is None else ''}".strip()
        )


def _changes(names: Iterable[str], before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    return "; ".join(
        f"{n} was {_brief(before.get(n))}, and is {_brief(after.get(n))}" for n in names
    )


def _compared(record: Record) -> dict[str, Any]:
    algorithm, config, parts = record.algorithm or {}, record.config, record.parts
    if record.kind == "ppo":  # an algorithm is the same whether it is named or given as an object
        config = {k: x for k, x in config.items() if k not in ("algorithm", "algorithm_kwargs")}
        parts = [name for name in parts if name != "algorithm"]
    entries = {
        **config,
        **algorithm.get("hyperparams", {}),
        "the algorithm": record.algorithm and (algorithm.get("name") or "unnamed"),
        "what the algorithm needs": algorithm.get("needs", []),
        "the set of reward streams": algorithm.get("streams", {}),
        "the checksum of its reference policies": algorithm.get("references"),
        "env_params": record.env_params and record.env_params["values"],
        "the population": record.population,
        "seed": record.seed,
        "the list of runs": record.runs,
        # No weights depend on the integer dtypes.
        "the spaces": _without(record.spaces, "narrow"),
        "the team": _without(record.team, "narrow"),
        "the agents of each policy": record.policies,
        "the objects given": parts,
        "the parts that algorithms brought": sorted(record.brought),
        "the dataset": record.data,
    }
    return to_plain(entries)


def _without(plain: Any, key: str) -> Any:
    if isinstance(plain, dict):
        return {name: _without(x, key) for name, x in plain.items() if name != key}
    return [_without(x, key) for x in plain] if isinstance(plain, list) else plain


def _brief(value: Any) -> str:
    return text if len(text := repr(value)) <= 200 else f"{text[:200]}..."
