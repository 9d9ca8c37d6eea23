"""Dealing a rollout into minibatches.

A minibatch is made of chunks of `chunk_length` consecutive steps, each with the carry from before
its first step. Without memory that length is 1, which is the ordinary flat shuffle. Chunk c of
column b has the index `c * B + b`.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jppo.base.nodes import Node
from jppo.base.types import PyTree
from jppo.math.collectives import psum
from jppo.math.randomness import as_key, random_groups, side_key, spread_evenly
from jppo.math.statistics import count_samples
from jppo.math.trees import merge_leading, split_leading
from jppo.policy.acting import forward
from jppo.policy.networks.base import Inputs
from jppo.policy.networks.distributions import Distribution
from jppo.ppo.agent import Agent
from jppo.ppo.rollout import Rollout

_NUMBERS = ("log_probs", "values", "advantages", "targets", "valid")
_OF_STREAMS = ("stream_values", "stream_advantages", "stream_targets")
_OTHERS = ("actions", "extras", "next_obs", "distribution", "references")


class Minibatch(Node):
    """The N samples of one gradient step on one device. Every array is `[N, ...]`.

    Attributes:
        obs: As the network sees them, so normalized if `normalize_obs` is on.
        raw_obs: As the rollout has them.
        actions: The policy's samples, before any clipping or squashing.
        log_probs: Those of the policy that acted.
        values: The rollout's, from before the first gradient step.
        advantages: Normalized, and with those of any further streams mixed in.
        targets: What the critic learns.
        valid: False for padding and for a dropped episode. It may be None if there is neither.
        extras: These samples' rows of `rollout.extras`.
        next_obs: With `needs=("next_obs",)`, what each step led to, normalized like `obs`.
        distribution: With `needs=("distribution",)`, the policy that acted.
        references: These samples' rows of `rollout.references`.
        stream_values: Like `values`, for each further reward stream by name.
        stream_advantages: Each further stream's own advantages, which are not normalized.
        stream_targets: What the critic learns for each further stream.
    """

    obs: PyTree
    raw_obs: PyTree = None
    actions: PyTree
    log_probs: jax.Array
    values: jax.Array
    advantages: jax.Array
    targets: jax.Array
    valid: jax.Array | None
    extras: PyTree
    next_obs: PyTree
    distribution: Distribution | None
    references: dict[str, Distribution]
    stream_values: dict[str, jax.Array]
    stream_advantages: dict[str, jax.Array]
    stream_targets: dict[str, jax.Array]
    # Repeated for each sample, so that a minibatch can be sliced and mapped over.
    _key: PyTree = None

    @property
    def key(self) -> jax.Array:
        """One random key, which is new for each gradient step and each device."""
        return as_key(self._key.reshape(-1, 2)[0])


class Turn(NamedTuple):
    """A gradient step's `chunks`, its valid `samples` over all devices or None, and its key."""

    chunks: jax.Array
    samples: jax.Array | None
    key: jax.Array


# The minibatch of a turn, and the agent that sees its steps.
Gather = Callable[[Turn], tuple[Agent, Minibatch]]


def minibatch_order(agent: Agent, key: jax.Array, rollout: Rollout) -> jax.Array:
    """The chunks of each gradient step, as `[num_epochs * num_minibatches, chunks]`."""
    deal = rollout._deal or (deal_evenly if rollout._is_padded else deal_at_random)
    chunks = rollout.rewards.size // (agent.config.chunk_length or 1)
    return merge_leading(deal(agent, key, chunks))


def deal_at_random(agent: Agent, key: jax.Array, chunks: int) -> jax.Array:
    """`[num_epochs, num_minibatches, size]`, in which each epoch has each chunk once."""
    config = agent.config
    size = -(-chunks // config.num_minibatches)
    return random_groups(key, config.num_epochs, config.num_minibatches, size)


def deal_evenly(agent: Agent, key: jax.Array, chunks: int) -> jax.Array:
    """The same, with equally many of the chunks that hold real steps in each minibatch."""
    order = deal_at_random(agent, key, chunks)
    return jax.vmap(spread_evenly, (0, None))(order, valid_steps(agent) > 0)


def valid_steps(agent: Agent) -> jax.Array:
    """How many each chunk of the agent's rollout has."""
    assert agent._valid is not None
    length, columns = agent.config.chunk_length or 1, agent._valid.shape[1]
    return agent._valid.reshape(-1, length, columns).sum(axis=1).ravel()


def plan_steps(agent: Agent, key: jax.Array, order: jax.Array) -> Turn:
    """A turn for each row of `order`, along a leading axis."""
    counts = None
    if agent._valid is not None:
        counts = psum(_rows(valid_steps(agent), order).sum(axis=1), agent._axis_name)
    keys = jax.random.split(side_key(key, "minibatches"), len(order))
    return Turn(order, counts, jax.random.key_data(keys))


def make_gather(agent: Agent, rollout: Rollout) -> Gather:
    """Lay the agent's rollout out once, so that each minibatch is a few gathers."""
    assert agent._replay is not None
    length, columns = agent.config.chunk_length or 1, rollout.rewards.shape[1]
    first_carry, inputs, _ = agent._replay
    carries = merge_leading(_chunk_carries(agent, rollout, first_carry, inputs))
    numbers, layout = jax.tree.flatten({n: getattr(rollout, n) for n in _NUMBERS + _OF_STREAMS})
    others = {name: getattr(rollout, name) for name in _OTHERS}
    table = merge_leading((inputs, jnp.stack(numbers, axis=-1), others))
    # A CPU gathers flat rows several times faster than images.
    flat = jax.tree.map(lambda x: x.reshape(len(x), -1) if x.ndim > 2 and x.size else x, table)

    def gather(turn: Turn) -> tuple[Agent, Minibatch]:
        rows = chunks = turn.chunks
        if length > 1:
            first = chunks // columns * (length * columns) + chunks % columns
            rows = (first[None] + jnp.arange(length)[:, None] * columns).ravel()
        inputs, stacked, others = jax.tree.map(
            lambda x, whole: x.reshape(len(x), *whole.shape[1:]), _rows(flat, rows), table
        )
        fields = others | jax.tree.unflatten(layout, [stacked[:, i] for i in range(len(numbers))])
        fields["valid"] = None if rollout.valid is None else fields["valid"] > 0
        if fields["next_obs"] is not None:
            fields["next_obs"] = agent.normalize_obs(fields["next_obs"])
        count = count_samples(rows.shape, None, agent._axis_name)
        seeing = dataclasses.replace(
            agent,
            _shape=rows.shape,
            _valid=fields["valid"],
            _count=count if turn.samples is None else turn.samples,
            _env_index=agent.env_index if agent._stages.in_full else None,
            _columns=rows % columns if agent._stages.in_full else None,
            _replay=(_rows(carries, chunks), split_leading(inputs, length), fields["actions"]),
            _sees_normalized=True,
        )
        if "distribution" in agent._stages.needs and fields["distribution"] is None:
            fields["distribution"] = seeing.apply(agent.params).distribution
        key = jnp.broadcast_to(turn.key, (len(rows), 2))
        obs = {"obs": agent.normalize_obs(inputs.obs), "raw_obs": inputs.obs}
        return seeing, Minibatch(**obs, **fields, _key=key)

    return gather


def _rows(tree: PyTree, rows: jax.Array) -> PyTree:
    return jax.tree.map(
        lambda x: x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), tree
    )


def _chunk_carries(agent: Agent, rollout: Rollout, first_carry: PyTree, inputs: Inputs) -> PyTree:
    """The carry before each chunk: as `collect` stored it, or else replayed from the first."""
    config, history, steps = agent.config, rollout.history, len(rollout.rewards)
    if config.chunk_length is None:
        return ()
    chunks = steps // config.chunk_length
    if history is not None and steps == config.num_steps and len(history.episode_start) == chunks:
        return history.carry

    def replay(carry: PyTree, chunk: Inputs) -> tuple[PyTree, PyTree]:
        return forward(agent._weights, carry, chunk)[1].carry, carry

    return jax.lax.scan(replay, first_carry, split_leading(inputs, chunks))[1]
