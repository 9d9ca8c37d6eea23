"""What `jppo train` and `jppo sweep` do. On several hosts, only the first prints and writes."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax

from jppo.ppo.config import Config
from jppo.ppo.entry import make_ppo
from jppo.runs import hosts
from jppo.runs.progress import Progress
from jppo.sweeps.plans import Setting, plan_sweep
from jppo.sweeps.summary import summarize
from jppo.sweeps.sweep import make_sweep

TABLE = "summary.csv"


def train(config: Config, seed: int) -> None:
    ppo = make_ppo(config)
    where = f"{ppo.config.num_devices} x {jax.devices()[0].device_kind}"
    _say(f"{config.env} on {where}", _sizes(config), "Compiling...")
    state = ppo.init(jax.random.key(seed))
    train_step = jax.jit(ppo.train_step).lower(state).compile()

    with Progress(ppo.config, visible=hosts.is_first()) as progress:
        for _ in range(config.num_updates):
            state, metrics = train_step(state)
            progress.update(metrics)
    _say(progress.summary())
    if progress.skipped and hosts.is_first():
        print(
            f"jppo: warning: {progress.skipped:,} gradient steps were not finite and were "
            "skipped. Look for NaN or infinity in the rewards and observations, or lower the "
            "learning rate.",
            file=sys.stderr,
        )


def sweep(
    config: Config,
    settings: Sequence[Setting],
    seeds: range,
    out: Path | None,
    runs_per_batch: int | None,
) -> None:
    plan = plan_sweep(config, settings, seeds=seeds)
    run_all = make_sweep(config, runs_per_batch=runs_per_batch)
    # With the arguments as constants, their values are checked, and nothing compiles yet.
    traced = jax.jit(lambda: run_all(plan.keys, plan.hyperparams, plan.env_params)).trace()
    folder = _prepare(out) if hosts.is_first() else None
    runs = len(plan.labels)
    _say(f"{config.env}: {runs // len(seeds)} settings x {len(seeds)} seeds = {runs} runs")
    _say(_sizes(config), "Compiling...")
    compiled = traced.lower().compile()

    _say("Running...")
    start = time.perf_counter()
    summary = summarize(compiled(), plan.labels)
    seconds = time.perf_counter() - start
    _say(f"Took {runs * config.actual_timesteps:,} steps in {seconds:.1f} s.", "", str(summary))
    if folder is not None:
        with (folder / TABLE).open("x", encoding="utf-8", newline="") as file:
            file.write(summary.to_csv())
        _say("", f"Saved {folder / TABLE}")


def _prepare(out: Path | None) -> Path:
    """A folder that can take the table. It is made before the runs, so that none is wasted."""
    folder = out or Path("runs", time.strftime("sweep-%Y%m%d-%H%M%S"))
    if (folder / TABLE).exists():
        raise ValueError(f"{folder / TABLE} already exists. Move it, or give another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / TABLE).touch(exist_ok=False)
    (folder / TABLE).unlink()
    return folder


def _sizes(config: Config) -> str:
    return (
        f"rollout    {config.num_envs:,} envs x {config.num_steps:,} steps = "
        f"{config.batch_size:,} samples\n"
        f"update     {config.num_epochs} epochs x {config.num_minibatches:,} minibatches of "
        f"{config.minibatch_size:,} samples\n"
        f"run        {config.num_updates:,} updates = {config.actual_timesteps:,} steps "
        f"({config.total_timesteps:,} asked for)"
    )


def _say(*lines: str) -> None:
    if hosts.is_first():
        print(*lines, sep="\n", flush=True)
