"""What `jppo.run` costs: its time beside `make_train`, and its memory."""

import resource
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.options import make_parser
from benchmarks.results import Table, ratio
from benchmarks.workers import timed
from benchmarks.workloads import PINNED

TABLE = Table(
    "runner",
    "What | Figure",
    "`jppo.run` on CartPole with a folder. Times are of 3M steps with a log and one checkpoint, "
    "from the first update on. Memory is that of 5M steps with 50 checkpoints.",
)


def overhead(repeats: int, scale: float) -> None:
    """With a log and a last checkpoint, from the first update until `run` returns."""
    import jax

    import jppo
    from jppo.runs.loop import Loop

    jppo.setup()
    for name, fields in (("16 envs", {}), ("4 envs", {"num_envs": 4, "num_minibatches": 4})):
        config = jppo.Config(env="CartPole-v1", total_timesteps=int(3e6 * scale), **PINNED | fields)
        train = jax.jit(jppo.make_train(config)).lower(jax.random.key(0)).compile()

        def bare(train: Any = train) -> object:
            return jax.block_until_ready(train(jax.random.key(0)))

        def logged(config: Any = config) -> float:
            starts: list[float] = []

            def noting(loop: Loop, run: Any = Loop.run) -> None:  # a callback would slow the run
                starts.append(time.perf_counter())
                run(loop)

            with tempfile.TemporaryDirectory() as out, mock.patch.object(Loop, "run", noting):
                jppo.run(config, 0, out, progress=False)
                return time.perf_counter() - starts[0]

        pairs = [(timed(logged), timed(bare)) for _ in range(repeats)]
        TABLE.add(f"its time over `make_train`'s, with {name}", ratio(*zip(*pairs, strict=True)))


def memory(repeats: int, scale: float) -> None:
    """Resident memory, after a tenth of a run and after all of it, with 50 checkpoints."""
    import jppo

    jppo.setup()
    config, sizes = jppo.Config(env="CartPole-v1", num_envs=4, total_timesteps=int(5e6 * scale)), []

    def note(_: object) -> None:
        sizes.append(
            int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20
        )

    with tempfile.TemporaryDirectory() as out:
        jppo.run(
            config,
            0,
            out,
            progress=False,
            callback=note,
            checkpoint_every=config.total_timesteps // 50,
        )
    ends = [sizes[len(sizes) // 10], sizes[-1]]
    TABLE.add("resident MiB after a tenth of the run, and at its end", ends)


def main() -> None:
    parts = {"memory": memory, "overhead": overhead}
    parser = make_parser(__doc__, parts, repeats=5)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on each run's length")
    args = parser.parse_args()
    for name in args.names:
        parts[name](args.repeats, args.scale)


if __name__ == "__main__":
    main()
