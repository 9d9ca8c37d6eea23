"""From the arguments of each kind of run to its job, which is then launched.

The `keywords` are the parts and the `RunOptions`, among them those that only the command line has.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.config.config import Config
from jppo.config.offline import OfflineConfig
from jppo.envs import catalog
from jppo.offline.sources import load_dataset
from jppo.policy.parts import PARTS, Parts
from jppo.runs.jobs.base import Job
from jppo.runs.jobs.compiled import agent_job, offline_job
from jppo.runs.jobs.hosted import HostJob, refuse_workers
from jppo.runs.jobs.population import population_job
from jppo.runs.jobs.sweep import sweep_job
from jppo.runs.launch import RunResult, launch
from jppo.runs.options import RunOptions
from jppo.runs.policies import as_opponent
from jppo.runs.preparing import MakeJob
from jppo.sweeps.plans import Setting, parse_seeds, plan_sweep
from jppo.sweeps.population import Population
from jppo.sweeps.summary import check_label_names


def start_run(
    config: Config | Mapping[str, Any], seed: int | None, env_params: PyTree = None, **keywords: Any
) -> RunResult:
    return launch(job_maker(env_params), Config.of(config), seed, *_split(keywords))


def job_maker(env_params: PyTree) -> MakeJob:
    """That of a single run."""

    def make_job(
        config: Config, seed: int, parts: Parts, inherited: Mapping[str, Any], options: RunOptions
    ) -> Job:
        values = env_params
        if inherited and isinstance(env_params, Mapping | None):
            values = {**inherited, **(env_params or {})}
        if catalog.is_host(config.env, parts.env):
            return HostJob(config, seed, parts, values, options)
        refuse_workers(options)
        return agent_job(config, seed, parts, values)

    return make_job


def start_sweep(
    config: Config | Mapping[str, Any],
    settings: Sequence[Setting],
    seeds: int | Iterable[int],
    runs_per_batch: int | None,
    population: Population | None,
    **keywords: Any,
) -> RunResult:
    config, (parts, options) = Config.of(config), _split(keywords)
    own_parts = {"env": parts.env, "algorithm": parts.algorithm}
    plan_for = functools.partial(
        plan_sweep, settings=settings, seeds=parse_seeds(seeds), **own_parts
    )
    plan = plan_for(config=config)
    if not isinstance(population, Population | None):
        raise InputError(f"population must be a jppo.Population; got {population!r}.")
    check_label_names([*plan.labels[0], *(population.ranges if population else ())])

    def make_job(final: Config, seed: int, parts: Parts, *_: Any) -> Job:
        # A resumed run may have kept hyperparameters of its own.
        own = plan if final.hyperparams == config.hyperparams else plan_for(config=final)
        job = sweep_job(final, parts, own, runs_per_batch)
        return job if population is None else population_job(job, population, own.hyperparams)

    return launch(make_job, config, 0, parts, options)


def start_offline(
    config: OfflineConfig | Mapping[str, Any], data: Any, seed: int | None, **keywords: Any
) -> RunResult:
    config, (parts, options) = OfflineConfig.of(config), _split(keywords)
    env = config.env if parts.env is None else parts.env
    dataset = load_dataset(data, env=env, env_kwargs=config.env_kwargs)

    def make_job(config: OfflineConfig, seed: int, parts: Parts, *_: Any) -> Job:
        return offline_job(config, seed, parts, dataset)

    return launch(make_job, config, seed, parts, options)


def _split(keywords: Mapping[str, Any]) -> tuple[Parts, RunOptions]:
    options = {name: value for name, value in keywords.items() if name not in PARTS}
    parts = Parts.among(keywords)
    if isinstance(parts.fixed, Mapping):
        loaded = {name: as_opponent(x, parts=vars(parts)) for name, x in parts.fixed.items()}
        parts = dataclasses.replace(parts, fixed=loaded or None)
    return parts, RunOptions(**options)
