"""Dealing a rollout into minibatches.

A minibatch is made of chunks of `chunk_length` consecutive steps, each with the carry from before
its first step. Without memory that length is 1, which is the ordinary flat shuffle.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from jppo.core.collectives import axis_index, varying
from jppo.core.shuffle import random_groups, spread_evenly
from jppo.core.trees import merge_leading, split_leading, take
from jppo.core.types import PyTree
from jppo.networks.base import Inputs
from jppo.ppo.acting import first_history, forward
from jppo.ppo.context import Context
from jppo.ppo.rollout import History, Rollout, breaks
from jppo.ppo.state import Learner


class Minibatch(struct.PyTreeNode, kw_only=True):
    """The N samples of one gradient step on one device. Every array is `[N, ...]`.

    `log_probs` and `values` are those of the rollout. `advantages` are normalized, and `targets`
    are what the critic learns. `obs` is as the network sees it.
    """

    obs: PyTree
    actions: PyTree
    log_probs: jax.Array
    values: jax.Array
    advantages: jax.Array
    targets: jax.Array
    valid: jax.Array | None
    extras: PyTree


# The indices of a minibatch's chunks, to their carries, the network's inputs and the samples.
Gather = Callable[[jax.Array], tuple[PyTree, Inputs, Minibatch]]


def minibatch_order(ctx: Context, key: jax.Array, rollout: Rollout) -> jax.Array:
    """The chunks of each gradient step, as `[num_epochs * num_minibatches, chunks]`.

    Chunk c of environment b has the index `c * B + b`. Each epoch holds each index once, and
    deals the chunks that hold real steps evenly.
    """
    config, (steps, envs) = ctx.config, rollout.rewards.shape
    size = steps // ctx.chunk_length * envs // config.num_minibatches
    keys = jax.random.split(jax.random.fold_in(key, axis_index(ctx.axis_name)), config.num_epochs)
    order = jax.vmap(lambda key: random_groups(key, config.num_minibatches, size))(keys)
    if rollout.valid is not None:
        real = rollout.valid.reshape(-1, ctx.chunk_length, envs).any(axis=1).ravel()
        order = jax.vmap(spread_evenly, (0, None))(order, real)
    return merge_leading(order)


def make_gather(
    ctx: Context, learner: Learner, rollout: Rollout, advantages: jax.Array, targets: jax.Array
) -> Gather:
    """Lay the rollout out once, so that each minibatch is a few gathers."""
    length, envs = ctx.chunk_length, rollout.rewards.shape[1]
    history = rollout.history or take(varying(first_history(ctx, envs), ctx.axis_name), None)
    inputs = _inputs(rollout, take(history, 0))
    carries = merge_leading(_chunk_carries(ctx, learner, history, inputs))
    scalars = jnp.stack([rollout.log_probs, rollout.values, advantages, targets], axis=-1)
    columns = merge_leading((inputs, scalars, rollout.actions, rollout.valid, rollout.extras))

    def gather(chunks: jax.Array) -> tuple[PyTree, Inputs, Minibatch]:
        rows = chunks
        if length > 1:
            first = chunks // envs * (length * envs) + chunks % envs
            rows = (first[None] + jnp.arange(length)[:, None] * envs).ravel()
        inputs, scalars, actions, valid, extras = _rows(columns, rows)
        minibatch = Minibatch(
            obs=inputs.obs,
            actions=actions,
            log_probs=scalars[:, 0],
            values=scalars[:, 1],
            advantages=scalars[:, 2],
            targets=scalars[:, 3],
            valid=valid,
            extras=extras,
        )
        return _rows(carries, chunks), split_leading(inputs, length), minibatch

    return gather


def _rows(tree: PyTree, rows: jax.Array) -> PyTree:
    return jax.tree.map(
        lambda x: x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), tree
    )


def _inputs(rollout: Rollout, first: History) -> Inputs:
    """What the network was given at each step."""

    def before(first: PyTree, each: PyTree) -> PyTree:
        if first is None:
            return None
        return jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs[:-1]]), first, each)

    return Inputs(
        obs=rollout.obs,
        episode_start=before(first.episode_start, breaks(rollout)),
        last_action=before(first.last_action, rollout.actions),
        last_reward=before(first.last_reward, rollout.rewards),
    )


def _chunk_carries(ctx: Context, learner: Learner, history: History, inputs: Inputs) -> PyTree:
    """The carry before each chunk: as `collect` stored it, or else replayed from the first."""
    steps = len(inputs.episode_start)
    chunks = steps // ctx.chunk_length
    is_stored = steps == ctx.config.num_steps and len(history.episode_start) == chunks
    if is_stored or not ctx.has_memory:
        return history.carry

    def replay(carry: PyTree, chunk: Inputs) -> tuple[PyTree, PyTree]:
        return forward(ctx, learner, carry, chunk)[1].carry, carry

    return jax.lax.scan(replay, take(history.carry, 0), split_leading(inputs, chunks))[1]
