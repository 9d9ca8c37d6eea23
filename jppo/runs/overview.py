"""The lines that tell, before a run starts, what it will do."""

import math

import jax
import numpy as np

from jppo.compile import devices
from jppo.compile.kernels import library
from jppo.compile.kernels.layers import MOST_KERNEL_WEIGHTS
from jppo.config.offline import OfflineConfig
from jppo.offline.dataset import Dataset
from jppo.runs.goals import Goal
from jppo.runs.jobs.base import Job
from jppo.runs.jobs.hosted import HostJob


def overview(job: Job, goal: Goal) -> list[str]:
    count, kind = getattr(job.config, "num_devices", 1), devices.default().device_kind
    entries = {}
    if job.labels:
        runs, seeds = len(job.labels), len({label["seed"] for label in job.labels})
        entries["sweep"] = f"{runs // seeds} settings x {seeds} seeds = {runs} runs"
    entries |= _of_ppo(job) if job.dataset is None else _of_offline(job.config, job.dataset)
    if population := job.population:
        entries["population"] = (
            f"every {job.updates_per_generation * job.steps_per_update:,} steps, the worst "
            f"{population.fraction:.0%} by {goal.of_population(population)} copy the best"
        )
    if devices.are_cpus():
        entries["network"] = _path_of(job)
    lines = [f"{name:<10} {text}" for name, text in entries.items() if text]
    return [f"{job.model.env.name} on {count} x {kind}", *lines]


def _of_ppo(job: Job) -> dict[str, str]:
    config, env = job.config, job.model.env
    actors, agents = math.prod(env.actors), ""
    if env.team:
        agents = f"{actors} at once, by {'MAPPO' if config.central_critic else 'IPPO'}"
        agents += f", with the policies {', '.join(job.model.policies)}" * bool(job.model.policies)
    elif env.in_turns:
        pool = f" and {config.opponent_pool} snapshots" if config.opponent_pool else ""
        agents = f"{env.players} in turns, by self-play{pool}"
    return {
        "algorithm": job.trainer.algorithm.name,
        "agents": agents,
        "envs": _place_of(job),
        "rollout": f"{config.num_envs:,} envs x {config.num_steps:,} steps"
        f"{f' x {actors} agents' if env.team else ''} = {actors * config.batch_size:,} samples",
        "update": f"{config.num_epochs} epochs x {config.num_minibatches:,} minibatches of "
        f"{actors * config.minibatch_size:,} samples",
        "run": f"{config.num_updates:,} updates = {config.actual_timesteps:,} steps "
        f"({config.total_timesteps:,} asked for)",
    }


def _place_of(job: Job) -> str:
    if not (isinstance(job, HostJob) and (placement := job.placement)):
        return ""
    if count := placement.workers:
        return f"in {count} worker process{'es' * (count > 1)}"
    return f"in this process{f', since {placement.reason}' * bool(placement.reason)}"


def _of_offline(config: OfflineConfig, data: Dataset) -> dict[str, str]:
    episodes = int(np.sum(data.ended))
    return {
        "data": f"{len(data):,} rows in {episodes:,} episodes, with a mean return of "
        f"{np.sum(data.rewards, dtype=float) / episodes:.4g}",
        "run": f"{config.num_updates * config.steps_per_update:,} steps of {config.algorithm} on "
        f"minibatches of {config.batch_size:,} rows",
    }


def _path_of(job: Job) -> str:
    if name := job.model.kernel:
        runs = job.like.learner.steps.low.size
        largest = max((x.size // runs for x in jax.tree.leaves(job.like.learner.params)), default=0)
        but = f", but by plain XLA for an MLP with a layer of over {MOST_KERNEL_WEIGHTS:,} weights"
        return f"by jppo's C++ kernel ({name}){but if largest > MOST_KERNEL_WEIGHTS else ''}"
    reason = (
        "serves only the built-in network in float32" if library.chosen() else library.why_off()
    )
    return f"by plain XLA, since the C++ kernel {reason}"
