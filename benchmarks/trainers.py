"""Each trainer on a throughput workload, as a worker."""

import dataclasses
import importlib
import math
import os
import resource
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from benchmarks import workloads
from benchmarks.operations import count_operations
from benchmarks.workers import Prepared, serve, timed
from benchmarks.workloads import ROBOT, Workload


def compile_jax(train: Callable[[Any], Any], work: Workload, *packages: str) -> Prepared:
    """`train` returns its final parameters, so that XLA can't drop the work."""
    import jax

    key = jax.random.PRNGKey(0)
    if work.seeds > 1:
        key = jax.random.split(key, work.seeds)
    start = time.perf_counter()
    compiled = jax.jit(train).lower(key).compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    jax.block_until_ready(compiled(key))  # once untimed
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    in_bytes = 1 if sys.platform == "darwin" else 1024
    facts = {
        "compile_seconds": seconds,
        "program_bytes": memory.temp_size_in_bytes + memory.output_size_in_bytes,
        "peak_bytes": peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * in_bytes,
        "operations": count_operations(compiled.as_text(), work.num_steps),
        "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "versions": {name: version(name) for name in ("jax", *packages)},
    }
    return lambda: jax.block_until_ready(compiled(key)), facts


def jppo_config(work: Workload) -> dict[str, Any]:
    return workloads.PINNED | {
        "env": None if work.env == ROBOT else work.env,
        "total_timesteps": work.timesteps,
        "num_envs": work.num_envs,
        "num_steps": work.num_steps,
        "num_minibatches": work.num_minibatches,
        "num_epochs": work.num_epochs,
        "learning_rate": workloads.LEARNING_RATE,
        "num_devices": work.num_devices,
        "anneal_lr": False,
        "clip_eps": workloads.CLIP_EPS,
        "value_clip": workloads.CLIP_EPS,
        "gamma": work.gamma,
        "entropy_coef": work.entropy_coef,
        "init_std": work.init_std,
        "max_grad_norm": workloads.MAX_GRAD_NORM,
        "normalize_obs": work.normalize_obs,
        "normalize_reward": False,
        "encoder": work.encoder,
        "hidden_sizes": work.hidden_sizes,
        "activation": work.activation,
        "compute_dtype": work.compute_dtype,
        "memory": work.memory,
    }


def prepare_jppo(work: Workload, **setup: Any) -> Prepared:
    flags = [os.environ.get("XLA_FLAGS", ""), work.xla_flags]
    if name := work.instruction_set:
        os.environ["JPPO_KERNEL"] = name
        flags.append(f"--xla_cpu_max_isa={name.upper()}")
    os.environ["XLA_FLAGS"] = " ".join(flags).strip()
    import jppo

    jppo.setup(compilation_cache=False, **setup)
    if name and (of_release := sys.modules.get("jppo.kernels.library")):  # it has no such variable
        of_release._chosen = name
    if work.unroll:
        importlib.import_module("jppo.math.scans").UNROLL = work.unroll
    from benchmarks.robot import Robot

    config, env = jppo_config(work), Robot() if work.env == ROBOT else None
    make = jppo.make_train if work.seeds == 1 else jppo.make_sweep
    run, facts = compile_jax(make(config, env=env), work)
    flops = flops_per_step(jppo.make_ppo(config, env=env), work.num_epochs)
    return run, facts | {"flops_per_step": flops}


def flops_per_step(ppo: Any, epochs: int) -> int:
    """The products of one forward pass, and in each epoch of another and of its gradients.

    Zeros count like any other number, though the CPU kernel skips those of a sparse input.
    """
    import jax

    state = jax.eval_shape(ppo.init, jax.random.key(0))
    total, obs_shape = 0, state.collector.obs.shape[1:]
    for path, x in jax.tree.leaves_with_path(state.learner.params):
        if x.ndim < 2:
            continue
        patches = math.prod(n - x.shape[0] + 1 for n in obs_shape[:2]) if x.ndim == 4 else 1
        is_first = x.ndim == 4 or ("dense_0" in str(path) and x.shape[0] == math.prod(obs_shape))
        total += 2 * x.size * patches * (1 + epochs * (3 - is_first))  # inputs need no gradient
    return total


def prepare_peak(_: Workload) -> Prepared:
    """Large products on every device. Its `steps` are their floating-point operations."""
    import jax

    import jppo

    jppo.setup(compilation_cache=False)
    size, turns, split = 512, 64, jax.P("all")
    mesh = jax.sharding.Mesh(jax.devices(), ("all",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=split, out_specs=split)
    def products(x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, turns, lambda _, y: y @ x, x)

    x = products(jax.numpy.full((mesh.size * size, size), 1 / size))
    return lambda: products(x).block_until_ready(), {"steps": 2 * size**3 * turns * mesh.size}


def prepare_rejax(work: Workload) -> Prepared:
    import jax
    import rejax

    from benchmarks.rejax_cnn import with_convolutions
    from benchmarks.robot import OldGymnaxRobot

    algorithm = rejax.PPO.create(
        env=OldGymnaxRobot() if work.env == ROBOT else work.env,
        total_timesteps=work.timesteps,
        eval_freq=work.timesteps,
        skip_initial_evaluation=True,
        num_envs=work.num_envs,
        num_steps=work.num_steps,
        num_minibatches=work.num_minibatches,
        num_epochs=work.num_epochs,
        learning_rate=workloads.LEARNING_RATE,
        clip_eps=workloads.CLIP_EPS,
        gamma=work.gamma,
        ent_coef=work.entropy_coef,
        normalize_observations=work.normalize_obs,
        max_grad_norm=workloads.MAX_GRAD_NORM,
        agent_kwargs={"activation": work.activation, "hidden_layer_sizes": work.hidden_sizes},
    ).replace(eval_callback=lambda *_: ())
    if work.encoder == "cnn":
        algorithm = with_convolutions(algorithm)

    def train(key: Any) -> Any:
        state, _ = algorithm.train(key)
        return state.actor_ts.params, state.critic_ts.params

    return compile_jax(train if work.seeds == 1 else jax.vmap(train), work, "rejax")


def prepare_sb3(work: Workload) -> Prepared:
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    def train() -> float:
        model = RecurrentPPO(
            "MlpLstmPolicy",
            make_vec_env(work.env, work.num_envs),
            n_steps=work.num_steps,
            batch_size=work.num_envs * work.num_steps // work.num_minibatches,
            n_epochs=work.num_epochs,
            learning_rate=workloads.LEARNING_RATE,
            clip_range=workloads.CLIP_EPS,
            clip_range_vf=workloads.CLIP_EPS,
            ent_coef=work.entropy_coef,
            max_grad_norm=workloads.MAX_GRAD_NORM,
            policy_kwargs={"net_arch": list(work.hidden_sizes), "lstm_hidden_size": 64},
            seed=0,
        )
        return timed(lambda: model.learn(work.timesteps))

    train()  # once untimed
    versions = {name: version(name) for name in ("sb3-contrib", "torch")}
    return train, {"versions": versions}


def _for_workloads(prepare: Callable[[Workload], Prepared]) -> Callable[[Any], Prepared]:
    def prepare_fields(fields: dict[str, Any]) -> Prepared:
        work = Workload(**fields)
        run, facts = prepare(work)
        return run, {"steps": work.timesteps * work.seeds} | facts

    return prepare_fields


if __name__ == "__main__":
    trainers = {
        "jppo": prepare_jppo,
        "jppo_plain": lambda work: prepare_jppo(work, kernels=False),
        "jppo_lstm": lambda work: prepare_jppo(dataclasses.replace(work, memory="lstm")),
        "rejax": prepare_rejax,
        "peak": prepare_peak,
        "sb3_contrib": prepare_sb3,
    }
    serve({name: _for_workloads(prepare) for name, prepare in trainers.items()})
