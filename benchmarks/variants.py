"""What the shipped variants and population-based training achieve, each beside plain PPO.

A score is the mean over the episodes that ended in the last 5% of a run, unless it says otherwise.
The settings were chosen on seeds from 100 on. The exit status is 1 if a claim does not hold.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium.spaces
import jax
import jax.numpy as jnp
import numpy as np

import jppo
from benchmarks.options import make_parser
from benchmarks.results import Table, mean
from benchmarks.workloads import PINNED
from jppo import algorithms

_TIMED = "Seconds are the CPU time of one run, without compiling."
METHODS = Table("methods", "Task | Method | Figure | Result", "Means over 8 seeds.", keys=3)
BREAKOUT = Table(
    "methods_breakout",
    "Method | Training return, last 5% | 100 greedy episodes | Seconds",
    f"Breakout-MinAtar for 2M steps, as means over 5 seeds. {_TIMED}",
)
PHASES = Table(
    "methods_phases",
    "Method | Training return, last 5% | Seconds",
    f"SpaceInvaders-MinAtar with the CNN for 1M steps, as means over 5 seeds. {_TIMED}",
)
NOISE = Table(
    "methods_noise",
    "Method | Whole run | Last 5% | Squared change of the action from step to step | Seconds",
    f"MountainCarContinuous for 100k steps, as means over 5 seeds. {_TIMED}",
)
MIRROR = Table(
    "methods_mirror",
    "Method | Whole run | Last 5% | Asymmetry of the action | Seconds",
    f"Pendulum for 300k steps, as means over 5 seeds. {_TIMED}",
)


@dataclass(frozen=True)
class Trial:
    """The seeds to run, and a factor on the length of every run."""

    seeds: range
    scale: float

    def config(self, **fields: Any) -> jppo.Config:
        config = jppo.Config(**PINNED | fields)
        steps = max(8 * config.batch_size, round(config.total_timesteps * self.scale))
        return config.replace(total_timesteps=steps)

    def sweep(self, config: jppo.Config, **parts: Any) -> jppo.Result:
        return jppo.make_sweep(config, **parts)(jppo.plan_sweep(config, seeds=self.seeds).keys)

    def timed(self, config: jppo.Config, algorithm: Any = None) -> tuple[list[jppo.Result], float]:
        """Each seed by itself on one device, and the CPU time of one."""
        keys = [jax.random.key(seed) for seed in self.seeds]
        train = jppo.make_train(config.replace(num_devices=1), algorithm=algorithm)
        compiled, start = jax.jit(train).lower(keys[0]).compile(), time.process_time()
        results = [jax.block_until_ready(compiled(key)) for key in keys]
        return results, round((time.process_time() - start) / len(keys), 1)


def show(task: str, method: str, scores: np.ndarray, figure: str = "return") -> np.ndarray:
    METHODS.add(task, method, figure, mean(np.round(scores, 2)))
    return scores


def returns(results: list[jppo.Result], last: float = 0.05) -> np.ndarray:
    return np.concatenate([jppo.summarize(result, last=last).scores for result in results])


def deep_sea(trial: Trial) -> bool:
    """Claim: RND solves DeepSea on every seed, and PPO on none. The best return is 0.99."""
    fields = {"total_timesteps": 400_000, "entropy_coef": 0.05, "normalize_reward": False}
    config = trial.config(env="DeepSea-bsuite", env_kwargs={"size": 16}, **fields)
    plain = show("DeepSea", "PPO", jppo.summarize(trial.sweep(config)).scores)
    rnd = algorithms.rnd(rnd_weight=2)
    curious = show("DeepSea", "RND", jppo.summarize(trial.sweep(config, algorithm=rnd)).scores)
    return bool((curious > 0.9).all() and (plain < 0.1).all())


class Speeding:
    """A car is paid for its speed, for 100 steps. Each step above the speed limit has a cost of 1.

    The limit is low in every second stretch of road, which the car sees.
    """

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    max_episode_steps = 100

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jnp.array([jax.random.uniform(key, maxval=2 * jnp.pi), 0.0])
        return self._observe(state), state

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        speed = 0.8 * state[1] + 0.2 * action[0] + 0.02 * jax.random.normal(key)
        state = jnp.array([state[0] + 0.3 * speed, speed])
        cost = speed > jnp.where(jnp.sin(state[0]) > 0, 0.4, 0.8)
        return self._observe(state), state, speed, False, False, {"cost": cost}

    def _observe(self, state: jax.Array) -> jax.Array:
        return jnp.array([jnp.sin(state[0]), jnp.cos(state[0]), state[1]])


def cost_limit(trial: Trial) -> bool:
    """Claim: the Lagrangian's cost is within 10% of its limit of 25, and PPO's is twice that."""
    config, costs = trial.config(total_timesteps=1_000_000), {}
    # A multiplier that never moves from 0 is PPO, with the cost among its metrics.
    for name, algorithm in [
        ("PPO", algorithms.lagrangian(25, multiplier_rate=0, multiplier_damping=0)),
        ("PPO-Lagrangian", algorithms.lagrangian(25)),
    ]:
        result = trial.sweep(config, env=Speeding(), algorithm=algorithm)
        costs[name] = jppo.summarize(result, metric="episode_cost").scores
        show("driving", name, costs[name], "cost")
        show("driving", name, jppo.summarize(result).scores)
    return bool((abs(costs["PPO-Lagrangian"] - 25) <= 2.5).all() and (costs["PPO"] >= 50).all())


def objectives(trial: Trial) -> bool:
    """Claim: with the default config, SPO and the KL penalty reach 475 and -200 on average."""
    holds = True
    for env, steps, goal in [("CartPole-v1", 500_000, 475), ("Pendulum-v1", 1_000_000, -200)]:
        config = trial.config(env=env, total_timesteps=steps)
        for algorithm in (algorithms.spo(), algorithms.kl_penalty()):
            scores = jppo.summarize(trial.sweep(config, algorithm=algorithm)).scores
            holds &= bool(show(env, f"`{algorithm.name}`", scores).mean() >= goal)
    return holds


def population(trial: Trial) -> bool:
    """Claim: from 8 learning rates that are too low, a population's best beats the best left alone.

    Each seed is a population of its own. Its runs start from the same weights.
    """
    config = trial.config(env="CartPole-v1", total_timesteps=200_000, anneal_lr=False)
    settings = jppo.grid({"learning_rate": np.geomspace(2e-6, 2e-5, 8)})
    evolving = jppo.Population(every=6 * config.batch_size, ranges={"learning_rate": (1e-6, 1e-2)})

    def scores(seed: int, **options: Any) -> np.ndarray:
        result = jppo.run_sweep(config, settings, seeds=[seed], progress=False, **options)
        return jppo.summarize(result).scores

    alone = np.array([scores(seed) for seed in trial.seeds])
    together = np.array([scores(seed, population=evolving) for seed in trial.seeds])
    show("slow CartPole", "8 runs left alone", alone.max(axis=1), "best return")
    show("slow CartPole", "a population", together.max(axis=1), "best return")
    show("slow CartPole", "a population", np.median(together, axis=1), "median return")
    return bool((together.max(axis=1) > alone.max(axis=1)).all())


def breakout(trial: Trial) -> bool:
    """Claim: on MinAtar's Breakout, PQN's greedy policy beats PPO's. PPG is shown beside them.

    Each has its best rate of 0.001, 0.003 and 0.01 at half the steps.
    The last two rows are not tuned, and differ only in PPG's phases.
    """
    common = trial.config(
        env="Breakout-MinAtar",
        total_timesteps=2_000_000,
        num_envs=128,
        num_steps=32,
        num_epochs=2,
        encoder="mlp",
        activation="relu",
    )
    ppo = common.replace(shared_torso=True, entropy_coef=0.01, learning_rate=0.01)
    pqn = common.replace(gae_lambda=0.65, max_grad_norm=10, learning_rate=0.003)
    apart, ppg = ppo.replace(shared_torso=False), algorithms.ppg(aux_epochs=2, aux_every=8)
    greedy = {}
    for label, config, algorithm in [
        ("PPO", ppo, None),
        ("PQN", pqn, algorithms.pqn(epsilon_decay=0.1)),
        ("PPG", apart.replace(num_epochs=1, learning_rate=0.003), ppg),
        ("PPO with two torsos", apart, None),
        ("PPG with that config", apart, ppg),
    ]:
        results, seconds = trial.timed(config, algorithm)
        each = [jppo.evaluate(result.policy, greedy=True).returns.mean() for result in results]
        greedy[label] = np.mean(each)
        BREAKOUT.add(label, mean(returns(results)), mean(each), seconds)
    return bool(greedy["PQN"] > greedy["PPO"])


def phases(trial: Trial) -> bool:
    """Claim: on MinAtar's SpaceInvaders with the CNN, PPG's phases raise the return of one epoch.

    Beside them is the paper's baseline, PPO with one torso and three epochs. The rate is the best
    of 0.001, 0.003 and 0.01 for each of the three.
    """
    common = trial.config(
        env="SpaceInvaders-MinAtar",
        total_timesteps=1_000_000,
        num_envs=64,
        num_steps=32,
        num_epochs=1,
        num_minibatches=8,
        activation="relu",
        entropy_coef=0.01,
        learning_rate=0.003,
    )
    means = {}
    for label, config, algorithm in [
        ("PPO with one epoch", common, None),
        ("PPG", common, algorithms.ppg()),
        ("PPO with three epochs", common.replace(shared_torso=True, num_epochs=3), None),
    ]:
        results, seconds = trial.timed(config, algorithm)
        means[label] = returns(results).mean()
        PHASES.add(label, mean(returns(results)), seconds)
    return bool(means["PPG"] > means["PPO with one epoch"])


def smooth_noise(trial: Trial) -> bool:
    """Claim: on MountainCarContinuous, gSDE's actions in training change less than PPO's.

    Each has its best setting on 12 seeds, of three rates and three first spreads of the noise. For
    gSDE, intervals of 8 and 32 were tried with each.
    """

    def prepare(agent: jppo.Agent, rollout: jppo.Rollout, key: jax.Array) -> tuple[Any, Any, Any]:
        changes = jnp.diff(jnp.clip(rollout.actions, -1, 1), axis=0)
        return rollout, agent.extras, {"change": jnp.square(changes).mean()}

    fields = {"total_timesteps": 100_000, "normalize_obs": True, "learning_rate": 0.005}
    common, changes = trial.config(env="MountainCarContinuous-v0", **fields), {}
    wider = {"log_std_init": -1}
    for label, config in [
        ("PPO", common.replace(init_std=2)),
        ("gSDE", common.replace(algorithm="gsde", learning_rate=0.001, algorithm_kwargs=wider)),
    ]:
        results, seconds = trial.timed(config, jppo.Algorithm(prepare=prepare))
        changes[label] = np.array([result.metrics["change"].mean() for result in results])
        scores = (mean(returns(results, last)) for last in (1, 0.05))
        NOISE.add(label, *scores, changes[label].mean(), seconds)
    return bool(changes["gSDE"].max() < changes["PPO"].min())


def mirror(trial: Trial) -> bool:
    """Claim: with the default config, mirrored samples raise the mean return of a whole run.

    The asymmetry is the mean size of `action(state) + action(mirrored state)` over a grid.
    """
    config, signs = trial.config(env="Pendulum-v1", total_timesteps=300_000), np.array([1, -1, -1])
    angle, speed = (x.ravel() for x in np.mgrid[-np.pi : np.pi : 32j, -8:8:32j])
    obs, whole = np.stack([np.cos(angle), np.sin(angle), speed], axis=1), {}
    mirrors = (lambda obs: signs * obs), jnp.negative
    for label, algorithm in [
        ("PPO", None),
        ("augmentation", algorithms.symmetry(*mirrors)),
        ("mirror loss", algorithms.symmetry(*mirrors, mirror_coef=1, augment=False)),
    ]:
        results, seconds = trial.timed(config, algorithm)
        whole[label] = returns(results, last=1).mean()
        sums = [x.policy.act(obs)[0] + x.policy.act(signs * obs)[0] for x in results]
        scores = (mean(returns(results, last)) for last in (1, 0.05))
        MIRROR.add(label, *scores, np.abs(sums).mean(), seconds)
    return bool(whole["augmentation"] > whole["PPO"])


TIMED = (breakout, phases, smooth_noise, mirror)
CLAIMS: dict[str, Callable[[Trial], bool]] = {
    claim.__name__: claim for claim in (deep_sea, cost_limit, objectives, population, *TIMED)
}


def main() -> int:
    parser = make_parser(__doc__, CLAIMS)
    parser.add_argument("--seeds", type=int, help="by default 8, or 5 where runs are timed")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on each run's length")
    args = parser.parse_args()
    jppo.setup()
    all_hold = True
    for name in args.names:
        count = args.seeds or (5 if CLAIMS[name] in TIMED else 8)
        trial = Trial(range(args.first_seed, args.first_seed + count), args.scale)
        print(f"{name}: {CLAIMS[name].__doc__.splitlines()[0]}", flush=True)
        start = time.perf_counter()
        holds = CLAIMS[name](trial)
        print(f"  {'holds' if holds else 'MISSED'} [{time.perf_counter() - start:.0f} s]")
        all_hold &= holds
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
