"""PPO. These functions are the same on one device and on many, with memory and without."""

import jax
import jax.numpy as jnp

from jppo.core.advantages import gae
from jppo.core.collectives import axis_index, axis_size
from jppo.core.counter import Counter
from jppo.core.moments import count_samples
from jppo.core.types import PyTree, float_dtype
from jppo.ppo import normalizers, schedule
from jppo.ppo.collect import collect, start_envs
from jppo.ppo.context import Context
from jppo.ppo.epochs import run_epochs
from jppo.ppo.hyperparams import Hyperparams
from jppo.ppo.intake import complete
from jppo.ppo.metrics import rollout_metrics
from jppo.ppo.minibatches import make_gather, minibatch_order
from jppo.ppo.rollout import Rollout, breaks
from jppo.ppo.state import Learner, State, as_key, as_words

Metrics = dict[str, jax.Array]


def train_step(ctx: Context, state: State) -> tuple[State, Metrics]:
    """One update: gather a rollout, and learn from it."""
    state, rollout = collect(ctx, state)
    return learn(ctx, state, rollout)


def learn(ctx: Context, state: State, rollout: Rollout) -> tuple[State, Metrics]:
    """Estimate and normalize the advantages once, and then run the epochs."""
    learner, hp = state.learner, state.learner.hyperparams
    rollout = complete(ctx, learner, rollout)
    statistics = normalizers.observe(ctx, learner, rollout)

    raw = _advantages(ctx, hp, rollout, rollout.rewards / normalizers.reward_scale(statistics))
    targets = rollout.values + raw
    running, advantages = normalizers.normalize_once(
        ctx, hp, statistics.advantages, raw, rollout.valid
    )

    # The epochs see observations as the rollout did, under the statistics from before it.
    key, order_key = jax.random.split(as_key(learner.key))
    rate = schedule.learning_rate(ctx.config, learner)
    gather = make_gather(ctx, learner, rollout, advantages, targets)
    order = minibatch_order(ctx, order_key, rollout)
    learner, metrics = run_epochs(ctx, learner, gather, order, rate)
    metrics["learning_rate"] = rate
    metrics |= rollout_metrics(ctx, rollout, targets, normalizers.reward_scale(learner.statistics))

    is_sound = metrics["skipped_updates"] == 0
    statistics = statistics.replace(advantages=running)
    lr_scale = schedule.adapt(learner, metrics["approx_kl"])
    learner = learner.replace(
        statistics=normalizers.accept(is_sound, statistics, learner.statistics),
        lr_scale=jnp.where(is_sound, lr_scale, learner.lr_scale),
        steps=learner.steps.add(count_samples(raw.shape, rollout.valid, ctx.axis_name)),
        key=as_words(key),
    )
    return state.replace(learner=learner), metrics


def _advantages(ctx: Context, hp: Hyperparams, rollout: Rollout, rewards: jax.Array) -> jax.Array:
    """Padding is all zeros, so as a truncated step it has no advantage and passes none back."""
    return gae(
        rewards=rewards,
        values=rollout.values,
        next_values=rollout.next_values,
        terminated=rollout.ended if ctx.config.finite_horizon else rollout.terminated,
        truncated=breaks(rollout),  # with `terminated` too, that flag wins
        gamma=hp.gamma,
        gae_lambda=hp.gae_lambda,
    )


def init(ctx: Context, key: jax.Array, hp: Hyperparams, env_params: PyTree) -> State:
    """A new network, and this device's share of the environments."""
    params_key, learner_key, env_key = jax.random.split(key, 3)
    # One seed at a time: batched QR factorizations, as orthogonal initializers make them, can
    # deadlock in XLA's CPU thread pool.
    params = jax.custom_batching.sequential_vmap(ctx.network.init)(params_key, hp.init_std)
    learner = Learner(
        params=params,
        opt_state=ctx.optimizer.init(params, hp),
        statistics=normalizers.empty_statistics(ctx),
        steps=Counter.of(0),
        lr_scale=jnp.ones((), float_dtype()),
        hyperparams=hp,
        env_params=env_params,
        key=as_words(learner_key),
    )
    envs = ctx.config.num_envs // axis_size(ctx.axis_name)
    indices = axis_index(ctx.axis_name) * envs + jnp.arange(envs)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(env_key, indices)
    return State(learner=learner, collector=start_envs(ctx, learner, keys))
