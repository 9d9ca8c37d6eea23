"""PPO, from top to bottom. It is the same on one device and on many, with memory and without.

`collect.py` gathers a rollout. `stages.py` has the advantages and the losses, which an `Algorithm`
may replace, and `epochs.py` the gradient steps.
"""

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree
from jppo.config.hyperparams import Hyperparams
from jppo.math.collectives import axis_index, axis_size
from jppo.math.derivatives import one_seed_at_a_time
from jppo.math.randomness import as_key, next_key, own_key, split_data
from jppo.math.trees import overlaid
from jppo.policy.learner import new_learner
from jppo.policy.view import Metrics
from jppo.ppo import normalize
from jppo.ppo.epochs import run_epochs
from jppo.ppo.metrics import count_steps, describe_update, join_metrics, with_schedules
from jppo.ppo.rollout import Rollout, complete
from jppo.ppo.state import Collector, State, with_learner
from jppo.ppo.trainer import Trainer
from jppo.ppo.values import revalued


def train(
    trainer: Trainer, key: jax.Array, hp: Hyperparams, env_params: PyTree
) -> tuple[State, Metrics]:
    """A whole run: the last state, and each update's metrics."""
    # Folding the start's constants into the loop would round differently from `jppo.run`.
    state = jax.lax.optimization_barrier(init(trainer, key, hp, env_params))
    length = trainer.config.num_updates
    return jax.lax.scan(lambda state, _: train_step(trainer, state), state, length=length)


def init(
    trainer: Trainer, key: jax.Array, hp: Hyperparams, env_params: PyTree, weights: PyTree = None
) -> State:
    """A new network, the algorithm's own state, and this device's environments.

    `weights` may be the `(params, statistics)` of another run, to start from. What is None in
    them is new.
    """
    keys = as_key(split_data(key, 2 + 2 * trainer.config.num_envs))
    params = one_seed_at_a_time(trainer.model.network.init, keys[0], hp.init_std)
    statistics = normalize.empty_statistics(trainer)
    if weights is not None:
        params, statistics = overlaid(weights, (params, statistics))
    learner = new_learner(params, trainer.optimizer, keys[1], hp, statistics)
    env_keys = keys[2:].reshape(axis_size(trainer.axis_name), -1, 2)[axis_index(trainer.axis_name)]
    unstarted: PyTree = dict.fromkeys(("env_state", "obs", "history", "totals"))
    collector = Collector(key=jax.random.key_data(env_keys[:, 1]), **unstarted)
    state = State(learner=learner.replace(env_params=env_params), collector=collector)
    return trainer.source.init(trainer, trainer.stages.init(trainer, state, key), env_keys[:, 0])


def train_step(trainer: Trainer, state: State) -> tuple[State, Metrics]:
    """One update: collect a rollout, and learn from it."""
    state, rollout = trainer.source.collect(trainer, state)
    return trainer.source.learn(trainer, state, rollout)


def learn(trainer: Trainer, state: State, collected: Rollout) -> tuple[State, Metrics]:
    stages, before = trainer.stages, state.learner
    raw = complete(trainer.agent(state), collected, state.collector.totals)

    # The algorithm may change the rollout. Its rewards are then scaled.
    state, rollout, own_metrics = stages.prepare(trainer, state, raw)
    agent = trainer.agent(state).with_steps(rollout)
    agent, state, rollout = normalize.scale_rewards(agent, state, raw, rollout)

    # Advantages are estimated and normalized for the whole rollout, over all devices.
    rollout = stages.estimate(agent, rollout)
    running, normalized = normalize.of_rollout(agent, before.statistics.advantages, rollout)

    def recomputed(params: PyTree) -> Rollout:
        now = agent.replace(params=params)
        fresh = stages.estimate(now, revalued(now, rollout, raw))
        fresh = fresh.replace(values=rollout.values, stream_values=rollout.stream_values)
        return normalize.of_rollout(now, before.statistics.advantages, fresh)[1]

    # The epochs see observations as the rollout did, under the statistics from before it.
    key = own_key(before.key, axis_index(trainer.axis_name))
    params, opt_state, report = run_epochs(agent, key, raw, normalized, recomputed)
    state = with_learner(state, params=params, opt_state=opt_state)

    described = describe_update(agent, collected, raw, rollout, before.statistics)
    metrics = with_schedules(agent, trainer.schedules, join_metrics(described, report, own_metrics))
    state, metrics = stages.finish(trainer, state, rollout, metrics)

    # An update in which a gradient step was not finite leaves the running statistics as they were.
    is_sound, learner = report["skipped_updates"] == 0, state.learner
    statistics = normalize.add_observations(agent.with_steps(raw), learner.statistics, raw.obs)
    statistics = statistics.replace(advantages=running)
    lr_scale = _adapt_learning_rate(learner.lr_scale, agent.hyperparams, report["approx_kl"])
    learner = learner.replace(
        statistics=normalize.accept(is_sound, statistics, before.statistics),
        lr_scale=jnp.where(is_sound, lr_scale, learner.lr_scale),
        steps=learner.steps.add(count_steps(collected, trainer.axis_name)),
        key=next_key(learner.key),
    )
    return state.replace(learner=learner), metrics


def _adapt_learning_rate(scale: jax.Array, hp: Hyperparams, kl: jax.Array) -> jax.Array:
    """The next factor on the learning rate, after an update whose mean approx_kl was `kl`."""
    if hp.adaptive_kl is None:
        return scale
    factor = jnp.where(kl > 2 * hp.adaptive_kl, 1 / 1.5, jnp.where(kl < hp.adaptive_kl / 2, 1.5, 1))
    return jnp.clip(scale * factor, 0.01, 10.0)
