"""One run under a config of Brax's PPO, as a worker whose facts are its results."""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from benchmarks.workers import Prepared, serve

EPISODES = 128


def train_jppo(task: str, settings: dict[str, Any], seed: int) -> dict[str, Any]:
    import jppo

    jppo.setup(compilation_cache=False)
    import brax.envs  # noqa: F401
    import jax

    start = time.perf_counter()
    config = jppo.Config.from_brax(settings, env=f"brax/{task}")
    result = jax.block_until_ready(jppo.make_train(config)(jax.random.key(seed)))
    seconds = time.perf_counter() - start
    score = jppo.evaluate(result, EPISODES, greedy=True).mean_return
    return {"seconds": seconds, "steps": config.actual_timesteps, "return": float(score)}


def train_brax(task: str, settings: dict[str, Any], seed: int) -> dict[str, Any]:
    import jax
    from brax import envs
    from brax.training.acting import Evaluator
    from brax.training.agents.ppo.train import train

    start, steps = time.perf_counter(), []
    env = envs.get_environment(task)
    make_policy, params, _ = train(
        env, **settings, seed=seed, run_evals=False, progress_fn=lambda n, _: steps.append(n)
    )
    jax.block_until_ready(params)
    seconds, length = time.perf_counter() - start, settings["episode_length"]
    evaluator = Evaluator(
        envs.training.wrap(env, length),
        lambda params: make_policy(params, deterministic=True),
        EPISODES,
        length,
        action_repeat=1,
        key=jax.random.PRNGKey(0),
    )
    score = evaluator.run_evaluation(params, {})["eval/episode_reward"]
    return {"seconds": seconds, "steps": steps[-1], "return": float(score)}


def _at_once(train: Callable[..., dict[str, Any]]) -> Callable[[Any], Prepared]:
    return lambda argument: (lambda: None, train(**argument) | {"jax": version("jax")})


if __name__ == "__main__":
    serve({"jppo": _at_once(train_jppo), "brax": _at_once(train_brax)})
