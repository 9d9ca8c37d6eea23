"""Experiments and tuning, beside what a user would write without them.

`study` runs the file of the guide to experiments, then a plain loop over `jppo.run`, and then the
file again with a kill half-way. `reading` loads and compares copies of one run's folder. `tuning`
rescues a bad config. `trials` gives `jppo.tune` a minute, and Optuna with one `jppo.run` at a time.
"""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jppo
from benchmarks.options import make_parser
from benchmarks.results import Table
from benchmarks.workers import ROOT
from jppo.cli.experiment_files import read_experiment
from jppo.experiments.specs import resolve

TABLE = Table(
    "experiments",
    "What | Figure",
    "Each contender is a new process with an empty compilation cache. The searches start from "
    "CartPole at 40,000 steps with `learning_rate=1e-6` and `gamma=0.5`, and list each of their "
    "own seeds. Later searches of 32 trials reuse the cache. Optuna gets one `jppo.run` at a time.",
    packages=("optuna",),
)
BAD = jppo.Config(env="CartPole-v1", total_timesteps=40_000, learning_rate=1e-6, gamma=0.5)
EXPERIMENT = ("jppo", "experiment", "study.yaml", "--out")


def start(folder: Path, *command: str) -> subprocess.Popen[str]:
    env = os.environ | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder), "PYTHONPATH": str(ROOT)}
    own = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen([sys.executable, "-m", *command], cwd=folder, env=env, **own)


def finish(folder: Path, *command: str) -> tuple[float, str]:
    """Its seconds and its output."""
    begun, process = time.perf_counter(), start(folder, *command)
    output = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(output)
    return time.perf_counter() - begun, output


def plain_loop(out: str) -> None:
    study = read_experiment(Path("study.yaml"), [])
    for i, setting in enumerate(study["settings"]):
        config = resolve(study["config"], setting, {}).config
        for seed in range(study["seeds"]):
            jppo.run(config, seed, f"{out}/{i}-{seed}", progress=False)


def study(folder: Path, repeats: int) -> None:
    guide = (ROOT / "docs/guides/experiments.md").read_text("utf-8")
    (folder / "study.yaml").write_text(re.findall(r"(?s)```yaml\n(.*?)```", guide)[0])
    ours, theirs = [], []
    for i in range(repeats):
        ours.append(finish(folder, *EXPERIMENT, f"whole-{i}")[0])
        theirs.append(finish(folder, __spec__.name, "plain_loop", f"loop-{i}")[0])
    TABLE.add("the 60 runs of the guide's study, s", statistics.median(ours))
    TABLE.add("the same as a loop over `jppo.run`, s", statistics.median(theirs))

    process = start(folder, *EXPERIMENT, "broken")
    logs = folder / "broken/batches/6/metrics.jsonl"  # the longest batch of the second method
    while process.poll() is None and not (logs.exists() and logs.read_bytes().count(b"\n") > 50):
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    finish(folder, *EXPERIMENT, "broken")
    tables = [jppo.load_runs(folder / name) for name in ("whole-0", "broken")]
    whole, broken = (x[~x.env.str.contains("/")].drop(columns=["run", "seconds"]) for x in tables)
    same = f"all {len(whole):,}" if whole.equals(broken) else "NOT ALL"
    TABLE.add("rows of its JAX runs that a `kill -9` half-way leaves the same", same)


def reading(folder: Path, repeats: int) -> None:
    jppo.run(jppo.Config(env="CartPole-v1"), out=folder / "one", progress=False)
    record = json.loads((folder / "one/run.json").read_text())
    for count in (100, 1000):
        for i in range(count):
            (path := folder / f"{count}/{i}").mkdir(parents=True)
            config = record["config"] | {"env": f"env-{i % 10}", "gamma": 0.9 + i // 10 % 5 / 100}
            (path / "run.json").write_text(json.dumps(record | {"config": config, "seed": i}))
            os.link(folder / "one/metrics.jsonl", path / "metrics.jsonl")
        times = []
        for _ in range(repeats + 1):  # the first turn imports pandas
            begun, table = time.perf_counter(), jppo.load_runs(folder / str(count))
            loaded, _ = time.perf_counter(), jppo.compare(table, baseline=0.9)
            times.append((loaded - begun, time.perf_counter() - loaded))
        load, compare = map(statistics.median, zip(*times[1:], strict=True))
        TABLE.add(f"`load_runs` and `compare` of {count:,} runs, s", [load, compare])


def on_new_seeds(config: jppo.Config) -> float:
    return float(jppo.summarize(jppo.run_sweep(config, seeds=16, progress=False)).scores.mean())


def tuning(folder: Path, repeats: int) -> None:
    seconds, scores = [], []
    for seed in range(repeats):
        begun, tuned = time.perf_counter(), jppo.tune(BAD, trials=32, seed=seed, progress=False)
        seconds.append(time.perf_counter() - begun)
        scores.append(on_new_seeds(tuned.config))
    TABLE.add("the return before tuning", tuned.untuned)
    TABLE.add("after `tune` with 32 trials, on 16 new seeds", scores)
    TABLE.add("those searches, s", seconds)


def by_tune(seed: str) -> None:
    tuned = jppo.tune(BAD, seconds=60, seed=int(seed), progress=False)
    print(json.dumps([len(tuned.trials), tuned.setting]))


def by_optuna(seed: str) -> None:
    """In the same space, with the same sampler, and by the same part of a run."""
    import optuna

    def objective(trial: optuna.Trial) -> float:
        setting = {
            "learning_rate": trial.suggest_float("learning_rate", 3e-5, 3e-2, log=True),
            "gamma": 1 - trial.suggest_float("gamma", 0.001, 0.2, log=True),
            "gae_lambda": 1 - trial.suggest_float("gae_lambda", 0.01, 0.5, log=True),
            "clip_eps": trial.suggest_float("clip_eps", 0.05, 0.5, log=True),
            "entropy_coef": trial.suggest_float("entropy_coef", 1e-5, 0.1, log=True),
        }
        trial.set_user_attr("setting", setting)
        result = jppo.run(BAD.replace(**setting), 1000 + trial.number, progress=False)
        return float(jppo.summarize(result, last=0.15).scores[0])

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(n_startup_trials=8, multivariate=True, seed=int(seed))
    search = optuna.create_study(direction="maximize", sampler=sampler)
    search.optimize(objective, timeout=60)
    print(json.dumps([len(search.trials), search.best_trial.user_attrs["setting"]]))


def trials(folder: Path, repeats: int) -> None:
    for who, name in {"by_tune": "`tune`", "by_optuna": "Optuna"}.items():
        found = [json.loads(finish(folder, __spec__.name, who, str(i))[1]) for i in range(repeats)]
        scores = [on_new_seeds(BAD.replace(**setting)) for _, setting in found]
        TABLE.add(f"the trials of {name} in a minute", [count for count, _ in found])
        TABLE.add(f"the return after that minute of {name}, on 16 new seeds", scores)


def main() -> None:
    jppo.setup()
    roles = {x.__name__: x for x in (plain_loop, by_tune, by_optuna)}
    if sys.argv[1:] and sys.argv[1] in roles:
        roles[sys.argv[1]](sys.argv[2])
        return
    cases = {x.__name__: x for x in (study, reading, tuning, trials)}
    args = make_parser(__doc__, cases, repeats=3).parse_args()
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](Path(folder), args.repeats)


if __name__ == "__main__":
    main()
