"""One trainer on one workload, in a process of its own, since peers need other packages.

`python -m benchmarks.trainers TRAINER WORKLOAD` takes the workload as JSON. It compiles, runs once
and prints its facts. For each line that it then reads, it does one run and prints the seconds.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from benchmarks import workloads
from benchmarks.workloads import Workload

# A function that trains to the end, and facts about it.
Prepared = tuple[Callable[[], object], dict[str, Any]]


def compile_jax(train: Callable[[Any], Any], seeds: int, package: str) -> Prepared:
    """`train` returns its final parameters, so that XLA can't drop the work."""
    import jax

    key = jax.random.PRNGKey(0)
    if seeds > 1:
        key = jax.random.split(key, seeds)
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
        "device": jax.devices()[0].device_kind,
        "versions": {name: version(name) for name in (package, "jax", "gymnax")},
    }
    return lambda: jax.block_until_ready(compiled(key)), facts


def jppo_config(work: Workload) -> dict[str, Any]:
    return {
        "env": work.env,
        "total_timesteps": work.timesteps,
        "num_envs": work.num_envs,
        "num_steps": work.num_steps,
        "num_minibatches": work.num_minibatches,
        "num_epochs": workloads.NUM_EPOCHS,
        "learning_rate": workloads.LEARNING_RATE,
        "num_devices": work.num_devices,
        "anneal_lr": False,
        "clip_eps": workloads.CLIP_EPS,
        "value_clip": workloads.CLIP_EPS,
        "entropy_coef": workloads.ENTROPY_COEF,
        "max_grad_norm": workloads.MAX_GRAD_NORM,
        "normalize_obs": False,
        "normalize_reward": False,
        "encoder": "mlp",
        "hidden_sizes": workloads.HIDDEN_SIZES,
        "activation": work.activation,
        "memory": "lstm" if work.lstm else "none",
    }


def prepare_jppo(work: Workload) -> Prepared:
    import jppo

    jppo.setup(compilation_cache=False)
    make = jppo.make_train if work.seeds == 1 else jppo.make_sweep
    return compile_jax(make(jppo_config(work)), work.seeds, "jppo")


def prepare_rejax(work: Workload) -> Prepared:
    import jax
    import rejax

    algorithm = rejax.PPO.create(
        env=work.env,
        total_timesteps=work.timesteps,
        eval_freq=work.timesteps,
        skip_initial_evaluation=True,
        num_envs=work.num_envs,
        num_steps=work.num_steps,
        num_minibatches=work.num_minibatches,
        num_epochs=workloads.NUM_EPOCHS,
        learning_rate=workloads.LEARNING_RATE,
        clip_eps=workloads.CLIP_EPS,
        ent_coef=workloads.ENTROPY_COEF,
        max_grad_norm=workloads.MAX_GRAD_NORM,
        agent_kwargs={"activation": work.activation, "hidden_layer_sizes": workloads.HIDDEN_SIZES},
    ).replace(eval_callback=lambda *_: ())

    def train(key: Any) -> Any:
        state, _ = algorithm.train(key)
        return state.actor_ts.params, state.critic_ts.params

    return compile_jax(train if work.seeds == 1 else jax.vmap(train), work.seeds, "rejax")


def prepare_sb3_contrib(work: Workload) -> Prepared:
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    def train() -> object:
        return RecurrentPPO(
            "MlpLstmPolicy",
            make_vec_env(work.env, work.num_envs),
            n_steps=work.num_steps,
            batch_size=work.num_envs * work.num_steps // work.num_minibatches,
            n_epochs=workloads.NUM_EPOCHS,
            learning_rate=workloads.LEARNING_RATE,
            clip_range=workloads.CLIP_EPS,
            clip_range_vf=workloads.CLIP_EPS,
            ent_coef=workloads.ENTROPY_COEF,
            max_grad_norm=workloads.MAX_GRAD_NORM,
            policy_kwargs={"lstm_hidden_size": 64, "net_arch": list(workloads.HIDDEN_SIZES)},
            seed=0,
        ).learn(work.timesteps)

    train()  # once untimed
    versions = {name: version(name) for name in ("sb3-contrib", "torch")}
    return train, {"compile_seconds": 0.0, "versions": versions}


TRAINERS = {"jppo": prepare_jppo, "rejax": prepare_rejax, "sb3_contrib": prepare_sb3_contrib}


def main(trainer: str, workload: str) -> None:
    work = Workload(**json.loads(workload))
    replies, sys.stdout = sys.stdout, sys.stderr  # whatever a library prints is no reply
    run, facts = TRAINERS[trainer](work)
    print(json.dumps(facts | {"steps": work.timesteps * work.seeds}), file=replies, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        run()
        print(json.dumps(time.perf_counter() - start), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
