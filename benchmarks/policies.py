"""Policies in and out. `exports` and `sides` run in `.venv-extras`, and `sb3` in `.venv`.

`exports` also needs gcc, clang and arm-none-eabi-gcc.
"""

import functools
import shutil
import statistics
import subprocess
import tempfile
import timeit
from pathlib import Path
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jppo
from benchmarks.options import make_parser
from benchmarks.results import Table

EXPORTS = Table(
    "exports",
    "Network | Largest difference | Bytes on a Cortex-M4 | Bytes of stack | C, µs"
    " | ONNX Runtime, µs",
    "Each C file plays one episode. Its size is with `-Os`, and without the math library. Times "
    "are medians of 7 turns for one action, with `gcc -O2`, and with one thread called from "
    "Python.",
    packages=("onnxruntime",),
)
LOADED = Table(
    "sb3_models",
    "Task | Largest difference of an action | As loaded | After each of jppo's first updates",
    "A model of Stable-Baselines3 is loaded. The difference is over the steps of 10 of its "
    "episodes, and returns are means of 32 greedy episodes.",
    packages=("stable-baselines3",),
)
SIDES = Table(
    "sides",
    "`policies` | Side | After 51k steps | At the end | The rule's own",
    "`simple_tag` for 500k steps, with a return for each of 3 seeds. Each side plays 1,000 "
    "episodes against a rule, which chases the prey or flees from the near hunters.",
    keys=2,
    packages=("jaxmarl",),
)
NETWORKS: dict[str, dict[str, Any]] = {
    "MLP": {"env": "Pendulum-v1"},
    "GRU": {"env": "Pendulum-v1", "memory": "gru"},
    "CNN": {"env": "Breakout-MinAtar"},
}
# It plays the observations of its input as one episode, and then times them.
MAIN = """
#include <stdio.h>
#include <time.h>
#include "p.h"

static float obs[1000][P_OBS_SIZE], carry[P_CARRY_SIZE + 1], action[P_ACTION_SIZE];

int main(void) {
    size_t steps = fread(obs, sizeof obs[0], 1000, stdin), calls = 0;
    for (size_t t = 0; t < steps; t++) {
        p_act(obs[t], carry, action);
        printf("%.9g ", action[0]);
    }
    clock_t start = clock();
    for (; clock() - start < CLOCKS_PER_SEC / 5; calls += steps)
        for (size_t t = 0; t < steps; t++) p_act(obs[t], carry, action);
    printf("%g", 1e6 * (clock() - start) / CLOCKS_PER_SEC / calls);
}
"""
STRICT = ["-std=c99", "-Wall", "-Werror"]
CORTEX = [
    "arm-none-eabi-gcc",
    "-mcpu=cortex-m4",
    "-mthumb",
    "-mfloat-abi=hard",
    "-mfpu=fpv4-sp-d16",
]


def exports(folder: Path) -> None:
    """Each is trained a little. The C file and ONNX Runtime take turns."""
    import onnxruntime

    def output(*command: Any, given: bytes = b"") -> list[bytes]:
        done = subprocess.run(command, input=given, cwd=folder, capture_output=True, check=True)
        return done.stdout.split()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    (folder / "main.c").write_text(MAIN)
    for name, fields in NETWORKS.items():
        result = jppo.run(jppo.Config(total_timesteps=20_480, **fields), progress=False)
        data = jppo.record(result, 1, greedy=True)
        for ending in ("c", "onnx"):
            jppo.export(result, folder / f"p.{ending}")
        output("gcc", *STRICT, "-O2", "main.c", "p.c", "-lm")
        output("clang", *STRICT, "-O2", "-c", "p.c")
        output(*CORTEX, *STRICT, "-Os", "-c", "p.c")
        session = onnxruntime.InferenceSession(folder / "p.onnx", options)
        given = {x.name: np.zeros([1, *x.shape[1:]], np.float32) for x in session.get_inputs()}
        obs, ours, theirs = np.asarray(data.obs, np.float32).tobytes(), [], []
        for _ in range(7):
            *actions, micros = map(float, output("./a.out", given=obs))
            ours.append(micros)
            theirs.append(timeit.timeit(functools.partial(session.run, None, given), number=1000))
        EXPORTS.add(
            name,
            np.abs(np.ravel(data.actions) - actions).max(),
            f"{int(output('arm-none-eabi-size', 'p.o')[6]):,}",
            (folder / "p.h").read_text().split("about ")[1].split()[0],
            statistics.median(ours),
            1000 * statistics.median(theirs),
        )


class Quadrant(gymnasium.Env[Any, Any]):
    """Name the quarter of a noisy picture in which a bright square lies, ten times."""

    observation_space = gymnasium.spaces.Box(0, 255, (48, 48, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.count = 0
        return self._picture(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, self.count = float(action == self.quarter), self.count + 1
        return self._picture(), reward, self.count == 10, False, {}

    def _picture(self) -> np.ndarray:
        picture = self.np_random.integers(60, size=(48, 48, 3), dtype=np.uint8)
        self.quarter = self.np_random.integers(4)
        y, x = 24 * np.array(divmod(self.quarter, 2)) + self.np_random.integers(4, 12, 2)
        picture[y : y + 10, x : x + 10] = 255
        return picture


def sb3(folder: Path) -> None:
    """Greedy episodes of both libraries from the same seeds, and then four updates in jppo."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    tasks: list[tuple[Any, str, int, dict[str, Any]]] = [
        ("CartPole-v1", "MlpPolicy", 40_000, {"n_steps": 256}),
        ("Pendulum-v1", "MlpPolicy", 80_000, {"n_steps": 512, "gamma": 0.9, "learning_rate": 1e-3}),
        (Quadrant, "CnnPolicy", 4000, {"n_steps": 128, "n_epochs": 4, "gamma": 0.5}),
    ]
    for task, kind, steps, settings in tasks:
        env, envs = f"gymnasium/{task}" if isinstance(task, str) else task, make_vec_env(task, 4, 0)
        statistics = VecNormalize(envs, gamma=0.9) if task == "Pendulum-v1" else None
        model = PPO(kind, statistics or envs, seed=0, **settings).learn(steps)
        model.save(path := folder / "model.zip")
        shutil.rmtree(out := folder / "run", ignore_errors=True)
        loaded = jppo.load_sb3(path, env, normalization=statistics, out=out)

        def theirs(obs: Any, model: Any = model, statistics: Any = statistics) -> Any:
            obs = statistics.normalize_obs(obs) if statistics else obs
            return model.predict(obs, deterministic=True)[0]

        data = jppo.record(theirs, 10, env=env)
        off = np.abs(loaded.policy.act(data.obs)[0] - data.actions).max()
        before = jppo.evaluate(loaded, 32, env=env, greedy=True, seed=2**31 - 1).mean_return
        size = loaded.config.batch_size
        options: dict[str, Any] = {"eval_every": size, "eval_greedy": True, "progress": False}
        options |= {} if isinstance(env, str) else {"env": env}
        tuned = jppo.run(loaded.config.replace(total_timesteps=4 * size), init_from=out, **options)
        LOADED.add(getattr(task, "__name__", task), off, before, tuned.metrics["eval_return"])


def towards(way: jax.Array) -> jax.Array:
    """The move of a particle that goes most in that direction."""
    return 1 + jnp.stack([-way[0], way[0], -way[1], way[1]]).argmax()


def chase(obs: jax.Array) -> jax.Array:
    return towards(obs[12:14])


def flee(obs: jax.Array) -> jax.Array:
    """Away from the near hunters, and from the edge."""
    hunters = obs[8:14].reshape(3, 2)
    return towards(-(hunters / (hunters**2).sum(1, keepdims=True)).sum(0) - 6 * obs[2:4] ** 5)


def sides(folder: Path) -> None:
    """In `simple_tag`: each side against a rule, after a tenth of the run and at its end."""
    config = jppo.Config(env="jaxmarl/MPE_simple_tag_v3", num_envs=64, num_steps=32, gamma=0.95)
    options: dict[str, Any] = {"checkpoint_every": 50_000, "keep_checkpoints": 10}
    rules = {"adversaries": chase, "agents": flee}
    of_rules = jppo.evaluate(rules, 1000, env=config).by_side()
    for policies in ("sides", "shared"):
        found: dict[str, list[list[float]]] = {side: [[], []] for side in rules}
        for seed in range(3):
            own = config.replace(policies=policies)
            last = jppo.run(own, seed, out=folder, overwrite=True, progress=False, **options).policy
            first = jppo.load_policy(folder, checkpoint=51_200)
            for side, i in ((side, i) for side in rules for i in range(2)):
                played = jppo.evaluate(rules | {side: (first, last)[i]}, 1000, env=config.env)
                found[side][i].append(round(float(played.by_side()[side]), 1))
        for side, (early, late) in found.items():
            SIDES.add(policies, side, early, late, of_rules[side])


def main() -> None:
    parts = {x.__name__: x for x in (exports, sb3, sides)}
    args = make_parser(__doc__, parts).parse_args()
    jppo.setup()
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
