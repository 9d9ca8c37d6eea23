"""Where an update's time goes: collecting, learning, and the part of learning that is the networks.

"Bare gradients" are those of two plain MLPs on as many minibatches of the same size, on the same
devices, with no shuffle, PPO loss, optimizer or exchange between devices. The "limit" is
the rate if nothing but the matrix products took time, at the best speed of large ones.
"""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jppo
from benchmarks.options import make_parser
from benchmarks.trainers import jppo_config
from benchmarks.workers import timed
from benchmarks.workloads import HIDDEN_SIZES, NUM_EPOCHS, WORKLOADS, Workload


def bare_gradients(work: Workload, features: int, samples: int) -> Callable[[jax.Array], Any]:
    class Networks(nn.Module):
        @nn.compact
        def __call__(self, obs: jax.Array) -> jax.Array:
            outputs = []
            for _ in ("actor", "critic"):
                x = obs
                for size in HIDDEN_SIZES:
                    x = getattr(nn, work.activation)(nn.Dense(size)(x))
                outputs.append(nn.Dense(1)(x))
            return jnp.square(jnp.stack(outputs)).mean()

    params = Networks().init(jax.random.key(0), jnp.ones((1, features)))

    def run(start: jax.Array) -> Any:
        obs = jnp.sin(start + jnp.arange(samples * features).reshape(samples, features))

        def step(params: Any, _: None) -> tuple[Any, None]:
            gradients = jax.grad(Networks().apply)(params, obs)
            return jax.tree.map(lambda p, g: p - 1e-6 * g, params, gradients), None

        return jax.lax.scan(step, params, length=NUM_EPOCHS * work.num_minibatches)[0]

    return run


def flops_per_step(features: int) -> int:
    """One forward pass of both networks, and in each epoch another and the gradients.

    The heads, which have one to three outputs, are counted as two each.
    """
    layers = [2 * 2 * a * b for a, b in itertools.pairwise((features, *HIDDEN_SIZES, 2))]
    return sum(layers) + NUM_EPOCHS * (3 * sum(layers) - layers[0])  # inputs need no gradient


def best_flops() -> float:
    size, turns, devices = 512, 64, jax.device_count()
    x = jnp.full((devices, size, size), 1 / size)
    run = on_devices(lambda x: jax.lax.fori_loop(0, turns, lambda _, y: y @ x, x), devices, devices)
    seconds = min(timed(lambda: jax.block_until_ready(run(x))) for _ in range(20))
    return 2 * size**3 * turns * devices / seconds


def on_devices(function: Callable[..., Any], runs: int, devices: int) -> Callable[..., Any]:
    """`function` for each of `runs` rows of its arguments, as `make_sweep` lays them out."""

    def one_row(*args: Any) -> Any:
        outputs = function(*jax.tree.map(lambda x: x[0], args))
        return jax.tree.map(lambda x: x[None], outputs)

    mesh, split = jax.sharding.Mesh(jax.devices()[:devices], ("runs",)), jax.P("runs")
    rows = one_row if runs == devices else jax.vmap(function)
    return jax.jit(jax.shard_map(rows, mesh=mesh, in_specs=split, out_specs=split, check_vma=False))


def measure(name: str, repeats: int, flops: float) -> None:
    work = WORKLOADS[name]
    ppo = jppo.make_ppo(jppo_config(work))
    parts, key = (ppo.init, ppo.collect, ppo.learn), jax.random.key(0)
    devices = runs = ppo.config.num_devices
    samples = ppo.config.minibatch_size // devices
    if work.seeds > 1:
        devices, runs, key = jax.device_count(), work.seeds, jax.random.split(key, work.seeds)
        parts = tuple(on_devices(part, runs, devices) for part in parts)
    init, collect, learn = parts
    state, rollout = collect(init(key))
    features = rollout.obs.size // rollout.rewards.size
    bare = on_devices(bare_gradients(work, features, samples), runs, devices)
    calls = {
        "collect": lambda: collect(state),
        "learn": lambda: learn(state, rollout),
        "bare gradients": lambda: bare(jnp.arange(runs)),
    }

    def seconds(call: Callable[[], Any]) -> float:
        return timed(lambda: jax.block_until_ready(call()))

    turns = [[seconds(call) for call in calls.values()] for _ in range(repeats + 1)][1:]
    cells = [
        f"{label} {1e3 * statistics.median(turn[i] for turn in turns):6.1f} ms "
        f"({statistics.median(turn[i] / (turn[0] + turn[1]) for turn in turns):4.0%})"
        for i, label in enumerate(calls)
    ]
    cells.append(f"limit {flops / flops_per_step(features):,.0f} steps/s")
    print(f"{name:<8}", " | ".join(cells), flush=True)


def main() -> None:
    names = [name for name, work in WORKLOADS.items() if work.peer == "rejax"]
    args = make_parser(__doc__, names, repeats=15).parse_args()
    jppo.setup()
    print(f"large products: {(flops := best_flops()) / 1e9:.0f} GFLOP/s on all devices")
    for name in args.names:
        measure(name, args.repeats, flops)


if __name__ == "__main__":
    main()
