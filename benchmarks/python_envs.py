"""Python environments under `jppo.run` with no option, beside a release, SB3 and the bare envs."""

import itertools
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from benchmarks.options import make_parser
from benchmarks.release import RELEASE, checkout
from benchmarks.results import Table, ratio
from benchmarks.workers import ROOT, Prepared, Worker, serve
from benchmarks.workloads import PINNED

TABLE = Table(
    "python_envs",
    "Environment | jppo | Over the release | Over Stable-Baselines3 | Bare | Collecting, over that"
    " | The whole run's time over the release's",
    "`jppo.run` with 16 envs of 128 steps and no option, in steps a second after the first quarter "
    "of a run. Each run is a new process with an empty cache, and the contenders take turns. "
    "Stable-Baselines3 has the fastest of its vector environments and numbers of threads. The bare "
    "environments take random actions on all cores, and collecting is jppo without its learning.",
    packages=("gymnasium", "stable-baselines3"),
)
ENVS, STEPS, MINIBATCHES = 16, 128, 8
SB3_SETTINGS = [*itertools.product(("DummyVecEnv", "SubprocVecEnv"), (1, os.cpu_count()))]


class Waiting(gymnasium.Env):
    """Its step waits for 1 ms, and one time in 100 for 50 ms."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (4,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self._obs = self.np_random.random(4, np.float32)
        return self._obs, {}

    def step(self, action: int) -> tuple[Any, ...]:
        time.sleep(0.05 if self.np_random.random() < 0.01 else 0.001)
        reward = float(action == (self._obs[0] > 0.5))
        self._obs = self.np_random.random(4, np.float32)
        return self._obs, reward, bool(self._obs[1] < 0.02), False, {}


def pong() -> gymnasium.Env:
    game = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(game), 4)


class Task(NamedTuple):
    """`env` is a name of Gymnasium's, or a function. Images get one epoch and one torso."""

    env: str | Callable[[], gymnasium.Env]
    steps: int
    has_images: bool = False

    def make(self) -> gymnasium.Env:
        return gymnasium.make(self.env) if isinstance(self.env, str) else self.env()


TASKS = {
    "cartpole": Task("CartPole-v1", 40_000),
    "lander": Task("LunarLander-v3", 40_000),
    "waiting": Task(Waiting, 10_000),
    "cheetah": Task("HalfCheetah-v5", 40_000),
    "pong": Task(pong, 10_000, has_images=True),
}


def late_rate(times: list[float]) -> float:
    """From the time at which each update ended."""
    late = times[math.ceil(len(times) / 4) - 1 :]
    return ENVS * STEPS * (len(late) - 1) / (late[-1] - late[0])


def time_collecting() -> list[float]:
    """A list that gets the seconds of each later rollout. The release has no such source."""
    from jppo.hosted.source import HostSource

    collect, seconds = HostSource.take_steps, []

    def timed_collect(*arguments: Any) -> Any:
        start, found = time.perf_counter(), collect(*arguments)
        seconds.append(time.perf_counter() - start)
        return found

    HostSource.take_steps = timed_collect
    return seconds


def run_jppo(task: Task, seed: int, cache: str, is_release: bool) -> dict[str, Any]:
    import jppo

    jppo.setup(compilation_cache=cache or False)
    config = jppo.Config(total_timesteps=task.steps, num_envs=ENVS, num_steps=STEPS, **PINNED)
    config = config.replace(num_epochs=1, shared_torso=True) if task.has_images else config
    is_named, times = isinstance(task.env, str), []
    start = time.perf_counter()
    collecting = None if is_release else time_collecting()
    jppo.run(
        config.replace(env=f"gymnasium/{task.env}") if is_named else config,
        seed,
        env=None if is_named else task.env,
        progress=False,
        callback=lambda _: times.append(time.perf_counter()),
    )
    found = {"rate": late_rate(times), "whole": time.perf_counter() - start}
    if collecting is not None:
        found["collecting"] = late_rate([*itertools.accumulate(collecting)])
    return found


def run_sb3(task: Task, seed: int, vector: str, threads: int) -> dict[str, Any]:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common import vec_env

    torch.set_num_threads(threads)
    policy = "CnnPolicy" if task.has_images else "MlpPolicy"
    model, times = (
        PPO(
            policy,
            getattr(vec_env, vector)([task.make] * ENVS),
            n_steps=STEPS,
            batch_size=ENVS * STEPS // MINIBATCHES,
            n_epochs=1 if task.has_images else 4,
            policy_kwargs={"features_extractor_kwargs": {"features_dim": 64}}
            if task.has_images
            else {},
            seed=seed,
        ),
        [],
    )
    for _ in range(task.steps // (ENVS * STEPS)):
        model.learn(ENVS * STEPS, reset_num_timesteps=False)
        times.append(time.perf_counter())
    model.env.close()
    return {"rate": late_rate(times)}


def _step_bare(task: Task, count: int, seed: int, barrier: Any, seconds: Any) -> None:
    envs = [task.make() for _ in range(count)]
    for i, env in enumerate(envs):
        env.reset(seed=seed + i)
    actions = [envs[0].action_space.sample() for _ in range(task.steps // ENVS * count)]
    barrier.wait()
    start = time.perf_counter()
    for env, action in zip(itertools.cycle(envs), actions):
        if any(env.step(action)[2:4]):
            env.reset()
    seconds.put(time.perf_counter() - start)


def run_bare(task: Task, seed: int) -> dict[str, Any]:
    count = ENVS if task.env is Waiting else math.gcd(ENVS, len(os.sched_getaffinity(0)))
    barrier, seconds = multiprocessing.Barrier(count), multiprocessing.Queue()
    for i in range(count):
        arguments = task, ENVS // count, ENVS * (seed * count + i), barrier, seconds
        multiprocessing.Process(target=_step_bare, args=arguments).start()
    return {"rate": sum(task.steps // ENVS * ENVS / count / seconds.get() for _ in range(count))}


def measure(who: str, name: str, *arguments: Any, root: Path = ROOT) -> dict[str, Any]:
    with Worker(sys.executable, "python_envs", who, [name, *arguments], root) as worker:
        return worker.facts


def compare(name: str, release: Path, repeats: int, cache: str, has_peer: bool) -> None:
    runs: dict[str, Callable[[int], dict[str, Any]]] = {
        "jppo": lambda seed: measure("jppo", name, seed, cache, False),
        "release": lambda seed: measure("jppo", name, seed, cache, True, root=release),
    }
    for run in runs.values() if cache else ():
        run(0)
    runs["bare"] = lambda seed: measure("bare", name, seed)
    if has_peer:
        best = max(SB3_SETTINGS, key=lambda setting: measure("sb3", name, 0, *setting)["rate"])
        runs["sb3"] = lambda seed: measure("sb3", name, seed, *best)
    found: dict[str, list[Any]] = {who: [] for who in runs}
    for seed in range(repeats):
        for who in [*runs][:: -1 if seed % 2 else 1]:
            found[who].append(runs[who](seed))

    def each(who: str, figure: str = "rate") -> list[float]:
        return [x[figure] for x in found[who]]

    TABLE.add(
        name,
        np.median(each("jppo")),
        ratio(each("jppo"), each("release")),
        ratio(each("jppo"), each("sb3")) if has_peer else None,
        np.median(each("bare")),
        ratio(each("jppo", "collecting"), each("bare")),
        ratio(each("jppo", "whole"), each("release", "whole")),
    )


def main() -> None:
    parser = make_parser(__doc__, TASKS, repeats=5)
    parser.add_argument("--cached", action="store_true", help="with a full compilation cache")
    parser.add_argument("--no-peers", action="store_true", help="leave SB3 out")
    args = parser.parse_args()
    with checkout(RELEASE) as release, tempfile.TemporaryDirectory() as cache:
        for name in args.names:
            compare(name, release, args.repeats, cache * args.cached, not args.no_peers)


def _once(run: Callable[..., dict[str, Any]]) -> Callable[[Any], Prepared]:
    return lambda given: (lambda: None, run(TASKS[given[0]], *given[1:]))


if __name__ == "__main__":
    roles = {"jppo": _once(run_jppo), "sb3": _once(run_sb3), "bare": _once(run_bare)}
    serve(roles) if sys.argv[1:2] in ([role] for role in roles) else main()
