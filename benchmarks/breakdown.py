"""Where an update's time goes, and how near it comes to the limit of the hardware.

The limit is the rate if nothing but the matrix products took time, at the best speed of large ones.
"""

import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jppo
from benchmarks.options import make_parser
from benchmarks.trainers import jppo_config, jppo_parts
from benchmarks.workers import timed
from benchmarks.workloads import WORKLOADS


def flops_per_step(params: Any, obs_shape: tuple[int, ...], epochs: int) -> int:
    """The products of one forward pass, and in each epoch of another and of its gradients.

    Zeros count like any other number, though the CPU kernel skips those of a sparse input.
    """
    total = 0
    for path, x in jax.tree.leaves_with_path(params):
        if x.ndim < 2:
            continue
        patches = math.prod(n - x.shape[0] + 1 for n in obs_shape[:2]) if x.ndim == 4 else 1
        is_first = x.ndim == 4 or ("dense_0" in str(path) and x.shape[0] == math.prod(obs_shape))
        total += 2 * x.size * patches * (1 + epochs * (3 - is_first))  # inputs need no gradient
    return total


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
    ppo = jppo.make_ppo(jppo_config(work), **jppo_parts(work))
    parts, key = (ppo.init, ppo.collect, ppo.learn), jax.random.key(0)
    one = jax.eval_shape(ppo.init, key)
    limit = flops / flops_per_step(one.learner.params, one.collector.obs.shape[1:], work.num_epochs)
    if work.seeds > 1:
        key = jax.random.split(key, work.seeds)
        parts = tuple(on_devices(part, work.seeds, jax.device_count()) for part in parts)
    init, collect, learn = parts
    state, rollout = collect(init(key))
    calls = {"collect": lambda: collect(state), "learn": lambda: learn(state, rollout)}

    def seconds(call: Callable[[], Any]) -> float:
        return timed(lambda: jax.block_until_ready(call()))

    turns = [[seconds(call) for call in calls.values()] for _ in range(repeats + 1)][1:]
    cells = [
        f"{label} {1e3 * statistics.median(turn[i] for turn in turns):6.1f} ms "
        f"({statistics.median(turn[i] / sum(turn) for turn in turns):4.0%})"
        for i, label in enumerate(calls)
    ]
    rate = rollout.rewards.size / statistics.median(map(sum, turns))
    print(
        f"{name:<8}", *cells, f"{rate / limit:.0%} of {limit:,.0f} steps/s", sep=" | ", flush=True
    )


def main() -> None:
    names = [name for name, work in WORKLOADS.items() if work.peer == "rejax"]
    parser = make_parser(__doc__, names, repeats=15)
    parser.add_argument("--plain", action="store_true", help="turn the CPU kernel off")
    args = parser.parse_args()
    jppo.setup(kernels=not args.plain)
    print(f"large products: {(flops := best_flops()) / 1e9:.0f} GFLOP/s on all devices")
    for name in args.names:
        measure(name, args.repeats, flops)


if __name__ == "__main__":
    main()
