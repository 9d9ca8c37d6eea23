"""`Rollout`: what `collect` hands to `learn`, and what a user can gather for it."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jppo.agent.history import History, first_history
from jppo.agent.model import Model
from jppo.core.collectives import varying
from jppo.core.errors import InputError
from jppo.core.nodes import Node
from jppo.core.trees import take, zero_where
from jppo.core.types import AxisName, PyTree, Scalar, float_dtype
from jppo.networks.base import Inputs
from jppo.networks.distributions import Distribution


class Totals(Node):
    """Sums over the episode so far.

    In a rollout, the return and the length include the step, and `discounted` stops before it.
    """

    episode_return: jax.Array
    episode_length: jax.Array
    discounted: jax.Array

    @classmethod
    def zeros(cls, like: jax.Array) -> "Totals":
        zeros = jnp.zeros_like(like, float_dtype())
        return cls(episode_return=zeros, episode_length=zeros.astype(int), discounted=zeros)


class Rollout(Node):
    """T steps of B environments. Every array is `[T, B, ...]`.

    Attributes:
        obs: The observations that were acted on, not normalized.
        actions: The policy's samples, before any clipping or squashing.
        log_probs: Their log-probabilities under the policy that drew them.
        rewards: As the environment gave them.
        terminated: The step ended its episode, and nothing follows.
        truncated: The step ended its episode at a time limit.
        values: The critic's values of `obs`.
        next_values: Its values of the observations that the steps really led to: at an episode's
            end the final one, never the reset one. Ignored where `terminated`.
        valid: False for padding, which may hold anything. None if every step is real.
        dropped: From `collect`, the steps of an episode that ended in NaN or an infinity. It is
            marked as truncated there, and `learn` treats its steps as not `valid`.
        history: With memory, the `History` before the first step; None if every column begins
            an episode. `collect` gives one for each chunk, as `[T / chunk_length, B, ...]`.
        totals: Each episode's running sums, from `collect`. None starts them at the first step.
        info: The entries of the environment's info that `info_keys` and `needs` name. One
            whose key ends in ":sum" holds the sum over its episode so far.
        extras: Any pytree of yours. Its rows reach the losses as `minibatch.extras`.
        next_obs: With `needs=("next_obs",)`, what each step really led to, not normalized.
        distribution: With `needs=("distribution",)`, the policy that acted. It stays None for a
            distribution object of your own, which is made again for each minibatch.
        references: The distribution of each of the algorithm's reference policies. `learn` sets it.
        stream_rewards: Those of the algorithm's further streams, by name. `prepare` sets them.
        stream_values: With `stream_next_values`, the critic's values for each of those streams.
    """

    obs: PyTree
    actions: PyTree
    log_probs: jax.Array
    rewards: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    values: jax.Array
    next_values: jax.Array
    valid: jax.Array | None = None
    history: History | None = None
    totals: Totals | None = None
    info: dict[str, jax.Array] = struct.field(default_factory=dict)
    extras: PyTree = None
    next_obs: PyTree = None
    distribution: Distribution | None = None
    stream_rewards: dict[str, jax.Array] = struct.field(default_factory=dict)
    stream_values: dict[str, jax.Array] = struct.field(default_factory=dict)
    stream_next_values: dict[str, jax.Array] = struct.field(default_factory=dict)
    dropped: jax.Array | None = None
    references: dict[str, Distribution] = struct.field(default_factory=dict)
    # What a memory was given besides `obs`. It stays as it is when a stage changes the rewards.
    _memory_inputs: Inputs | None = None

    @property
    def ended(self) -> jax.Array:
        """`terminated` or `truncated`."""
        return jnp.logical_or(self.terminated, self.truncated)

    def pad_to(self, num_steps: int) -> "Rollout":
        """This rollout with invalid steps after its own, up to `num_steps`."""
        shape = jnp.shape(self.rewards)
        if num_steps < shape[0]:
            raise InputError(f"Can't pad a rollout of {shape[0]} steps to {num_steps}.")

        def pad(x: ArrayLike) -> jax.Array:
            return jnp.pad(x, [(0, num_steps - shape[0])] + [(0, 0)] * (jnp.ndim(x) - 1))

        valid = jnp.ones(shape, bool) if self.valid is None else self.valid
        history = self.history
        if history is not None and history.episode_start.ndim == 2:
            history = take(history, 0)  # the later ones no longer fall on the chunks' starts
        return jax.tree.map(pad, self.replace(valid=valid, history=None)).replace(history=history)


def add_up(
    totals: Totals, rewards: jax.Array, ended: jax.Array, gamma: Scalar
) -> tuple[Totals, Totals]:
    """The totals `[B]` to go on from, and those `[T, B]` at each step."""

    def step(before: Totals, now: tuple[jax.Array, jax.Array]) -> tuple[Totals, Totals]:
        reward, ended = now
        after = Totals(
            episode_return=before.episode_return + reward,
            episode_length=before.episode_length + 1,
            # A non-finite reward spoils its own rollout, and not the rest of a long episode.
            discounted=gamma * before.discounted + zero_where(~jnp.isfinite(reward), reward),
        )
        return zero_where(ended, after), after.replace(discounted=before.discounted)

    return jax.lax.scan(step, totals, (rewards, ended))


def sum_info(start: dict[str, jax.Array], rollout: Rollout) -> tuple[PyTree, PyTree]:
    """For some entries of the info, the sums `[B]` to go on from, and those `[T, B]` so far."""

    def step(before: PyTree, now: PyTree) -> tuple[PyTree, PyTree]:
        after = jax.tree.map(jnp.add, before, now[0])
        return zero_where(now[1], after), after

    return jax.lax.scan(step, start, ({n: rollout.info[n] for n in start}, breaks(rollout)))


def spoiled_steps(faulty: jax.Array, ended: jax.Array) -> jax.Array:
    """The `faulty` steps, each of which ends an episode, and those before them in that episode."""
    steps = jnp.arange(len(ended), dtype=jnp.int32)[:, None]
    # The next end at or after each step, as twice its index, plus 1 if it is faulty.
    next_end = jax.lax.cummin(jnp.where(ended, 2 * steps + faulty, 2 * len(ended)), reverse=True)
    return next_end & 1 > 0


def breaks(rollout: Rollout) -> jax.Array:
    """The steps that the next one does not follow from: an episode's last, and padding."""
    return rollout.ended if rollout.valid is None else rollout.ended | ~rollout.valid


def complete(model: Model, rollout: Rollout, gamma: Scalar, axis_name: AxisName) -> Rollout:
    """A checked rollout with its padding and its dropped steps erased, and with all it may lack."""
    if (dropped := rollout.dropped) is not None:
        valid = ~dropped if rollout.valid is None else rollout.valid & ~dropped
        rollout = rollout.replace(valid=valid, history=_without_dropped(rollout.history, dropped))
    rollout = erase_padding(rollout, rollout.valid)
    if rollout.totals is None:
        zeros = Totals.zeros(rollout.rewards[0])
        rollout = rollout.replace(totals=add_up(zeros, rollout.rewards, breaks(rollout), gamma)[1])
    if not model.has_memory:
        return rollout
    inputs = replay_inputs(model, rollout, axis_name)[1]
    return rollout.replace(_memory_inputs=inputs.replace(obs=None))


def _without_dropped(history: History | None, dropped: jax.Array) -> History | None:
    """The carry of a chunk that starts within a dropped episode may have overflowed."""
    if history is None:
        return None
    chunks = len(history.episode_start)
    starts = dropped[np.arange(chunks) * len(dropped) // chunks]
    return history.replace(carry=zero_where(starts, history.carry))


def erase_padding(rollout: Rollout, valid: jax.Array | None) -> Rollout:
    """`rollout` with zeros in the steps that are not `valid`."""
    if valid is None:
        return rollout
    kept = {"history": rollout.history, "_memory_inputs": rollout._memory_inputs}
    return zero_where(~valid, rollout.replace(**dict.fromkeys(kept))).replace(**kept)


def replay_inputs(model: Model, rollout: Rollout, axis_name: AxisName) -> tuple[PyTree, Inputs]:
    """The carry before the rollout's first step, and what the network was given at each step."""
    if not model.has_memory:
        return (), Inputs(obs=rollout.obs, episode_start=rollout.truncated)  # the flags are unread
    if rollout.history is None:
        first = varying(first_history(model, rollout.rewards.shape[1]), axis_name)
    else:
        first = take(rollout.history, 0)
    if rollout._memory_inputs is not None:
        return first.carry, rollout._memory_inputs.replace(obs=rollout.obs)

    def shifted(first: PyTree, each: PyTree) -> PyTree:
        if first is None:
            return None
        return jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs[:-1]]), first, each)

    return first.carry, Inputs(
        obs=rollout.obs,
        episode_start=shifted(first.episode_start, breaks(rollout)),
        last_action=shifted(first.last_action, rollout.actions),
        last_reward=shifted(first.last_reward, rollout.rewards),
    )
