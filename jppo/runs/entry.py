"""The entry points of real runs: `run`, `run_sweep` and `run_offline`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from jppo.envs import catalog
from jppo.jobs import hosts
from jppo.jobs.base import Job
from jppo.jobs.compiled import AgentJob, OfflineJob, SweepJob
from jppo.jobs.hosted import HostJob
from jppo.offline.agent import OfflineAlgorithm
from jppo.offline.config import OfflineConfig, as_offline_config
from jppo.offline.sources import load_dataset
from jppo.offline.train import make_trainer
from jppo.ppo.config import Config, as_config
from jppo.ppo.optimizer import MakeOptimizer
from jppo.ppo.parsers import optional, parse_argument, whole
from jppo.runs.launch import RunResult, launch
from jppo.runs.options import RunOptions
from jppo.runs.process import run_inline
from jppo.storage import files
from jppo.storage.folder import Folder, PathLike
from jppo.storage.log import Row
from jppo.sweeps.plans import Setting, plan_sweep
from jppo.sweeps.summary import summarize

_PARTS = ("env", "network", "optimizer", "memory_cell", "extra_loss")


def run(
    config: Config | Mapping[str, Any],
    seed: int | None = None,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    callback: Callable[[Row], object] | None = None,
    env: Any = None,
    network: Any = None,
    optimizer: MakeOptimizer | None = None,
    memory_cell: Callable[[int], Any] | None = None,
    extra_loss: Callable[..., jax.Array] | None = None,
    **options: Any,
) -> RunResult:
    """Train as `make_train` does with `jax.random.key(seed)`, but watched, logged and saved.

    Args:
        seed: By default 0, or that of the run that is resumed.
        out: The run's folder. Without one, nothing is written.
        resume: Go on from the last checkpoint in `out`, or start if it has none.
        callback: Gets each update's row: `step` and the metrics. True stops the run there.
        env: Also a host environment: a Gymnasium vector env, or a function that makes one env.
            The other parts are those of `make_ppo`.

    Keyword Args:
        overwrite: Replace the run in `out`.
        progress: Whether to print the sizes and show the progress. On by default.
        checkpoint_every: Steps between checkpoints. By default, one each minute.
        keep_checkpoints: How many to keep, besides the best. 3 by default.
        eval_every: Steps between greedy evaluations of `eval_episodes` (32), in any `eval_env`.
        tensorboard: Also log for TensorBoard.
        init_from: The folder of a run, offline or not, whose weights this one starts from.
    """
    config = as_config(config)
    parts = dict(zip(_PARTS, (env, network, optimizer, memory_cell, extra_loss), strict=True))
    kind = HostJob if catalog.is_host(config.env, env) else AgentJob
    if kind is HostJob:
        run_inline()
    chosen = RunOptions(out=out, resume=resume, callback=callback, **options)
    return launch(lambda config, seed: kind(config, seed, parts), config, seed, parts, chosen)


def run_sweep(
    config: Config | Mapping[str, Any],
    settings: Sequence[Setting] = ({},),
    *,
    seeds: int | Iterable[int],
    runs_per_batch: int | None = None,
    **options: Any,
) -> RunResult:
    """`run` for every setting and seed at once. `settings` and `seeds` are those of `plan_sweep`.

    It takes the other arguments of `run`. A row's metrics are lists, with a value for each run,
    and the folder also gets the table of `summarize`, as `summary.csv`.
    """
    config = as_config(config)
    parts = {name: options.pop(name, None) for name in _PARTS}
    chosen = RunOptions(**options)
    plan = plan_sweep(config, settings, seeds=seeds, env=parts["env"])
    at_once = parse_argument("runs_per_batch", optional(whole()), runs_per_batch)
    result = launch(
        lambda config, _: SweepJob(config, plan, at_once, parts), config, 0, parts, chosen
    )
    if chosen.out is not None and hosts.is_first():
        files.write_bytes(
            Folder(chosen.out).summary, summarize(result, plan.labels).to_csv().encode()
        )
    return result


def run_offline(
    config: OfflineConfig | Mapping[str, Any],
    data: Any,
    seed: int | None = None,
    out: PathLike | None = None,
    *,
    algorithm: OfflineAlgorithm | None = None,
    env: Any = None,
    **options: Any,
) -> RunResult:
    """`run` for learning from `data`, which is anything that `load_dataset` takes.

    It takes the other arguments of `run`, but for `extra_loss` and `init_from`. Its steps are
    gradient steps. The environment is optional: it gives the spaces, and is evaluated in.
    """
    config = as_offline_config(config)
    parts = {name: options.pop(name, None) for name in ("network", "optimizer", "memory_cell")}
    chosen = RunOptions(out=out, **options)
    dataset = load_dataset(
        data, env=config.env if env is None else env, env_kwargs=config.env_kwargs
    )

    def make_job(config: OfflineConfig, seed: int) -> Job:
        return OfflineJob(make_trainer(config, dataset, algorithm, **parts), dataset, seed, env)

    return launch(make_job, config, seed, parts | {"env": env, "algorithm": algorithm}, chosen)
