"""Each trainer on a throughput workload, as a worker."""

import dataclasses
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


def compile_jax(train: Callable[[Any], Any], work: Workload, package: str) -> Prepared:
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
        "operations": count_operations(compiled.as_text(), work.num_steps)
        if work.memory == "none"
        else None,
        "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "versions": {name: version(name) for name in (package, "jax", "jaxlib", "flax", "gymnax")},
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
        "entropy_coef": workloads.ENTROPY_COEF,
        "max_grad_norm": workloads.MAX_GRAD_NORM,
        "normalize_obs": work.normalizes,
        "normalize_reward": work.normalizes,
        "encoder": work.encoder,
        "hidden_sizes": work.hidden_sizes,
        "activation": work.activation,
        "compute_dtype": work.compute_dtype,
        "memory": work.memory,
        **work.fields,
    }


def jppo_parts(work: Workload) -> dict[str, Any]:
    if work.env != ROBOT:
        return {}
    from benchmarks.robot import Robot

    return {"env": Robot()}


def set_up(work: Workload, **setup: Any) -> None:
    flags = [os.environ.get("XLA_FLAGS", "")]
    flags += ["--xla_gpu_enable_command_buffer=+WHILE"] * work.loops_in_command_buffers
    if name := work.instruction_set:
        os.environ["JPPO_KERNEL"] = name
        flags.append(f"--xla_cpu_max_isa={name.upper()}")
    os.environ["XLA_FLAGS"] = " ".join(flags).strip()
    import jppo

    jppo.setup(compilation_cache=False, **setup)
    if name and (of_release := sys.modules.get("jppo.kernels.library")):  # it has no such variable
        of_release._chosen = name


def prepare_jppo(work: Workload, **setup: Any) -> Prepared:
    set_up(work, **setup)
    import jppo

    if work.peer == "sb3":
        return prepare_jppo_on_host(work)
    make = jppo.make_train if work.seeds == 1 else jppo.make_sweep
    return compile_jax(make(jppo_config(work), **jppo_parts(work)), work, "jppo")


def prepare_jppo_on_host(work: Workload) -> Prepared:
    """`run` compiles in its first update, so the others are timed, and stand for that one too."""
    import jppo

    def train() -> float:
        times: list[float] = []
        jppo.run(
            jppo_config(work), progress=False, callback=lambda _: times.append(time.perf_counter())
        )
        return (times[-1] - times[0]) * len(times) / (len(times) - 1)

    return train, {"versions": {name: version(name) for name in ("jppo", "jax", "gymnasium")}}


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
        ent_coef=workloads.ENTROPY_COEF,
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
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    is_lstm = work.memory == "lstm"
    memory = {"lstm_hidden_size": 64} if is_lstm else {}

    def train() -> float:
        envs = make_vec_env(work.env.removeprefix("gymnasium/"), work.num_envs)
        model = (RecurrentPPO if is_lstm else PPO)(
            "MlpLstmPolicy" if is_lstm else "MlpPolicy",
            VecNormalize(envs) if work.normalizes else envs,
            n_steps=work.num_steps,
            batch_size=work.num_envs * work.num_steps // work.num_minibatches,
            n_epochs=work.num_epochs,
            learning_rate=workloads.LEARNING_RATE,
            clip_range=workloads.CLIP_EPS,
            clip_range_vf=workloads.CLIP_EPS,
            ent_coef=workloads.ENTROPY_COEF,
            max_grad_norm=workloads.MAX_GRAD_NORM,
            policy_kwargs={"net_arch": list(work.hidden_sizes), **memory},
            seed=0,
        )
        return timed(lambda: model.learn(work.timesteps))

    train()  # once untimed
    versions = {name: version(name) for name in ("stable-baselines3", "sb3-contrib", "torch")}
    return train, {"versions": versions}


def _for_workloads(prepare: Callable[[Workload], Prepared]) -> Callable[[Any], Prepared]:
    def prepare_fields(fields: dict[str, Any]) -> Prepared:
        work = Workload(**fields)
        run, facts = prepare(work)
        return run, facts | {"steps": work.timesteps * work.seeds}

    return prepare_fields


if __name__ == "__main__":
    trainers = {
        "jppo": prepare_jppo,
        "jppo_plain": lambda work: prepare_jppo(work, kernels=False),
        "jppo_lstm": lambda work: prepare_jppo(dataclasses.replace(work, memory="lstm")),
        "rejax": prepare_rejax,
        "sb3": prepare_sb3,
        "sb3_contrib": prepare_sb3,
    }
    serve({name: _for_workloads(prepare) for name, prepare in trainers.items()})
