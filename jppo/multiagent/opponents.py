"""The `opponent_pool`: earlier snapshots of the policy, which take seats in some of the games.

Environment i always meets the snapshot in the slot i mod K, so that each runs on one batch.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.types import PyTree
from jppo.math.collectives import axis_index
from jppo.math.randomness import side_key, unrolled
from jppo.math.trees import merge_leading, select, take
from jppo.multiagent.state import Snapshots
from jppo.policy.acting import Decision, History, act
from jppo.policy.learner import Learner
from jppo.policy.policy import Policy
from jppo.ppo.agent import Agent
from jppo.ppo.state import State, with_learner
from jppo.ppo.trainer import Trainer

# In place of the learner's seat: it holds them all.
SELF_PLAY = -1


def start(trainer: Trainer, state: State, keys: jax.Array) -> tuple[State, jax.Array | None]:
    """`state` with a pool if it has none yet, and the learner's seats in the games of `keys`."""
    learner, size = state.learner, trainer.config.opponent_pool
    if size is None:
        return state, None
    if learner.source is not None:
        seats = draw_seats(trainer.agent(state), keys)
        return state, jnp.where(learner.source.updates > 0, seats, SELF_PLAY)
    params, moments = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (size, *x.shape)), (learner.params, learner.statistics.obs)
    )
    pool = Snapshots(params=params, obs_moments=moments, updates=jnp.int32(0))
    # The first games are self-play, since the snapshots are still the learner's own weights.
    return with_learner(state, source=pool), jnp.full(len(keys), SELF_PLAY, jnp.int32)


def take_snapshot(trainer: Trainer, learner: Learner) -> Learner:
    """`learner` after an update, with a copy of its policy in the oldest slot if one is due."""
    config, pool = trainer.config, learner.source
    if pool is None or config.opponent_pool is None:
        return learner
    every = min(-(-config.snapshot_every // config.batch_size), 2**31 - 1)
    taken, since = jnp.divmod(pool.updates + 1, every)
    is_due = (since == 0) & (jnp.arange(config.opponent_pool) == taken % config.opponent_pool)
    now = take((learner.params, learner.statistics.obs), None)
    params, moments = select(is_due, now, (pool.params, pool.obs_moments))
    return learner.replace(
        source=Snapshots(params=params, obs_moments=moments, updates=pool.updates + 1)
    )


def draw_seats(agent: Agent, keys: jax.Array) -> jax.Array:
    """For games that start from these keys, the learner's seat or `SELF_PLAY`."""
    chance, place = jax.vmap(
        lambda key: jax.random.uniform(unrolled(side_key(key, "seats")), (2,))
    )(keys).T
    seat = (place * agent._weights.model.env.players).astype(jnp.int32)
    return jnp.where(chance < agent.hyperparams.opponent_rate, seat, SELF_PLAY)


def pool_of(trainer: Trainer, state: State) -> Snapshots:
    """The snapshots in the order in which this device's environments meet them."""
    pool, envs = state.learner.source, len(state.collector.key)
    size = len(jax.tree.leaves(pool.params)[0])
    slots = (axis_index(trainer.axis_name) * envs + np.arange(min(size, envs))) % size
    return pool.replace(params=take(pool.params, slots), obs_moments=take(pool.obs_moments, slots))


def act_as(
    pool: Snapshots, policy: Policy, obs: PyTree, history: History, noise: PyTree
) -> Decision:
    """The decision of each environment's own snapshot, out of `pool_of`."""
    size, envs = len(jax.tree.leaves(pool.params)[0]), len(history.episode_start)
    groups = np.minimum(np.arange(-(-envs // size) * size), envs - 1).reshape(-1, size)

    def one(params: PyTree, moments: PyTree, inputs: PyTree) -> Decision:
        return act(policy.replace(params=params, obs_moments=moments), *inputs)

    inputs = take((obs, history, noise), groups)
    decisions = jax.vmap(one, (0, 0, 1), 1)(pool.params, pool.obs_moments, inputs)
    return take(merge_leading(decisions), slice(envs))
