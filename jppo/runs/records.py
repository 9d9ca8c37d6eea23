"""A job's record, and whether a job may go on from a stored one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from jppo.agent.parts import Parts
from jppo.config.plain import to_plain
from jppo.offline.dataset import Spaces
from jppo.runs.jobs.base import Job
from jppo.runs.options import RunOptions
from jppo.runs.storage import files
from jppo.runs.storage.folder import Record
from jppo.train.algorithm import Algorithm

_LENGTHS = ("total_timesteps", "gradient_steps")
_WITHOUT_EFFECT_ON_A_RESUME = ("num_devices",)


def record_of(job: Job, seed: int | None, parts: Parts, options: RunOptions) -> Record:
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
        algorithm=_describe(parts.algorithm) if isinstance(parts.algorithm, Algorithm) else None,
        population=dataclasses.asdict(job.population) if job.population else None,
        part_names=options.part_names,
    )


def _describe(algorithm: Algorithm) -> dict[str, Any]:
    return {
        "name": algorithm.name,
        "hyperparams": algorithm.hyperparams,
        "needs": sorted(algorithm.needs),
        "streams": {
            name: {k: v for k, v in vars(stream).items() if k != "mix"}
            for name, stream in algorithm.streams.items()
        },
    }


def inherit(config: Any, stored: Record) -> Any:
    """`config`, with the choices that it leaves to jppo made as they were, where they can be."""
    changes = {}
    if getattr(config, "chunk_length", 0) is None and config.memory == stored.config.get("memory"):
        sizes = ("num_envs", "num_steps", "num_minibatches")
        if all(getattr(config, name) == stored.config.get(name) for name in sizes):
            changes["chunk_length"] = stored.config["chunk_length"]
    if getattr(config, "num_devices", 0) is None and jax.process_count() == 1:
        before = stored.config.get("num_devices") or 1
        if before <= jax.device_count() and config.num_envs == stored.config.get("num_envs"):
            changes["num_devices"] = before
    return config.replace(**changes)


def continued(stored: Record, now: Record, config: Any, folder: object) -> Record:
    """The record to go on with, if `now` is the `stored` run, and no shorter than it first was."""
    if stored.kind != now.kind:
        raise ValueError(
            f"{folder} holds a run of the kind {stored.kind!r}, so it can't be resumed as "
            f"one of the kind {now.kind!r}."
        )
    # A field that is newer than the record had its default then.
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    before, after = (to_plain(_compared(defaults, record)) for record in (stored, now))
    differing = [
        name
        for name in before | after
        if before.get(name) != after.get(name)
        and name not in _WITHOUT_EFFECT_ON_A_RESUME
        and not (name in _LENGTHS and now.first_updates >= stored.first_updates)
    ]
    if differing:
        lines = (
            f"{name} was {_brief(before.get(name))}, and is {_brief(after.get(name))}"
            for name in differing
        )
        raise ValueError(
            f"{folder} holds a different run: {'; '.join(lines)}. A resume can only make a run "
            "longer. To change more, start a new run from its weights with --init-from, or "
            "init_from=."
        )
    return dataclasses.replace(
        now,
        first_updates=stored.first_updates,
        versions=stored.versions,
        part_names=now.part_names or stored.part_names,
    )


def _compared(defaults: Mapping[str, Any], record: Record) -> dict[str, Any]:
    algorithm = record.algorithm or {}
    return {
        **defaults,
        **record.config,
        **algorithm.get("hyperparams", {}),
        "the algorithm": algorithm.get("name"),
        "what the algorithm needs": algorithm.get("needs", []),
        "the set of reward streams": algorithm.get("streams", {}),
        "the population": record.population,
        "seed": record.seed,
        "the list of runs": record.runs,
        "the spaces": record.spaces,
        "the objects given": record.parts,
        "the dataset": record.data,
    }


def _brief(value: Any) -> str:
    return text if len(text := repr(value)) <= 200 else f"{text[:200]}..."
