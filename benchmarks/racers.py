"""Each library's way to a score, as workers.

A racer's facts are its `compile_seconds`, and for each seed a curve of `[seconds, steps, score]`.
Only training counts towards the seconds, and never the evaluations.
"""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from benchmarks.workers import Prepared, serve

POINTS = 32
EPISODES = 100


def _race(
    seeds: list[int],
    start: Callable[[int], Any],
    advance: Callable[[Any], Any],
    score: Callable[[Any], float],
    legs: int,
    steps_each: int,
) -> list[list[list[float]]]:
    """`advance` gives a state and its metrics."""
    import jax

    curves = []
    for seed in seeds:
        began = time.perf_counter()
        state, curve = jax.block_until_ready(start(seed)), []
        seconds = time.perf_counter() - began
        for leg in range(1, legs + 1):
            began = time.perf_counter()
            state, _ = jax.block_until_ready(advance(state))
            seconds += time.perf_counter() - began
            curve.append([seconds, leg * steps_each, float(score(state))])
        curves.append(curve)
    return curves


def _legs(updates: int) -> tuple[int, int]:
    """How many segments there are, and the updates in each."""
    most = -(-updates // POINTS)
    each = next(n for n in range(most, 0, -1) if updates % n == 0)
    return updates // each, each


def _compile(init: Callable[[Any], Any], advance: Callable[[Any], Any]) -> tuple[Any, Any, float]:
    import jax

    began = time.perf_counter()
    advance = jax.jit(advance)

    @jax.jit
    def settled(
        seed: Any,
    ) -> Any:  # in the dtypes that later states have, or it would compile twice
        state = init(seed)
        like, _ = jax.eval_shape(advance, state)
        return jax.tree.map(lambda x, y: jax.numpy.asarray(x).astype(y.dtype), state, like)

    jax.block_until_ready(advance(advance(settled(0))[0]))
    compiled_and_run = time.perf_counter()
    jax.block_until_ready(advance(advance(settled(0))[0]))
    return settled, advance, 2 * compiled_and_run - began - time.perf_counter()


def race_jppo(race: dict[str, Any]) -> Prepared:
    import jax

    import jppo

    jppo.setup(compilation_cache=False)
    ppo = jppo.make_ppo(jppo.Config.preset(race["env"]))
    legs, each = _legs(ppo.config.num_updates)
    init, advance, seconds = _compile(
        lambda seed: ppo.init(jax.random.key(seed)),
        lambda state: jax.lax.scan(lambda s, _: ppo.train_step(s), state, length=each),
    )

    def score(state: Any) -> float:
        return jppo.evaluate(ppo.policy(state), EPISODES, greedy=True, seed=1000).mean_return

    curves = _race(race["seeds"], init, advance, score, legs, each * ppo.config.batch_size)
    return list, {"compile_seconds": seconds, "curves": curves}


def race_rejax(race: dict[str, Any]) -> Prepared:
    import jax
    import jax.numpy as jnp
    import optax
    import rejax
    from rejax.evaluate import evaluate

    settings = dict(race["settings"])
    sizes = settings.pop("hidden_layer_sizes", (64, 64))
    network = {"activation": settings.pop("activation"), "hidden_layer_sizes": sizes}
    anneals, init_std = settings.pop("anneal_lr", False), settings.pop("init_std", 1)
    algorithm = rejax.PPO.create(env=race["env"], agent_kwargs=network, **settings)
    batch = algorithm.num_envs * algorithm.num_steps
    legs, each = _legs(algorithm.total_timesteps // batch)
    if anneals:
        steps = legs * each * algorithm.num_epochs * algorithm.num_minibatches
        algorithm = algorithm.replace(
            learning_rate=optax.linear_schedule(algorithm.learning_rate, 0, steps)
        )

    def start(seed: Any) -> Any:
        state = algorithm.init_state(jax.random.PRNGKey(seed))
        if not algorithm.discrete:
            state.actor_ts.params["params"]["action_log_std"] += jnp.log(init_std)
        return state

    def advance(before: Any) -> Any:
        after = jax.lax.fori_loop(
            0, each, lambda _, state: algorithm.train_iteration(state), before
        )
        return after, None

    @jax.jit
    def greedy_return(state: Any) -> Any:
        def act(obs: Any, _: Any) -> Any:
            if algorithm.normalize_observations:
                obs = algorithm.normalize_obs(state.obs_rms_state, obs)
            action = (
                algorithm.actor.apply(state.actor_ts.params, obs[None], method="_action_dist")
                .mode()
                .squeeze()
            )
            return action if algorithm.discrete else jnp.clip(action, *algorithm.actor.action_range)

        limit = algorithm.env_params.max_steps_in_episode
        return evaluate(
            act, jax.random.PRNGKey(1000), algorithm.env, algorithm.env_params, EPISODES, limit
        )[1].mean()

    init, compiled, seconds = _compile(start, advance)
    return list, {
        "versions": {"rejax": version("rejax")},
        "compile_seconds": seconds,
        "curves": _race(race["seeds"], init, compiled, greedy_return, legs, each * batch),
    }


def race_sb3(race: dict[str, Any]) -> Prepared:
    """A run ends at the goal. It is scored on 20 episodes, since those are slow."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

    settings = {
        name: (lambda left, top=value[1]: left * top) if isinstance(value, list) else value
        for name, value in race["settings"].items()
    }
    total, envs, normalizes = (
        settings.pop(name) for name in ("n_timesteps", "n_envs", "normalize")
    )

    def make(count: int, seed: int, **options: Any) -> Any:
        env = make_vec_env(race["env"], count, seed)
        return VecNormalize(env, gamma=settings["gamma"], **options) if normalizes else env

    class Scorer(BaseCallback):
        def _on_training_start(self) -> None:
            self.curve, self.seconds, self.since = [], 0.0, time.perf_counter()
            self.evaluation_env = make(20, 1000, training=False, norm_reward=False)

        def _on_step(self) -> bool:
            if self.num_timesteps < (len(self.curve) + 1) * min(total // POINTS, 10_000):
                return True
            self.seconds += time.perf_counter() - self.since
            if normalizes:
                sync_envs_normalization(self.training_env, self.evaluation_env)
            score, _ = evaluate_policy(self.model, self.evaluation_env, 20)
            self.curve.append([self.seconds, self.num_timesteps, float(score)])
            self.since = time.perf_counter()
            return score < race["goal"]

    curves = []
    for seed in race["seeds"]:
        PPO("MlpPolicy", make(envs, seed), seed=seed, **settings).learn(total, scorer := Scorer())
        curves.append(scorer.curve)
    return list, {"compile_seconds": 0.0, "curves": curves}


if __name__ == "__main__":
    serve({"jppo": race_jppo, "rejax": race_rejax, "sb3": race_sb3})
