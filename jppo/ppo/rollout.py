"""`Rollout`: what `collect` hands to `learn`, and what a user can gather for it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jppo.base.errors import InputError
from jppo.base.nodes import Node
from jppo.base.types import AxisName, PyTree, Scalar, float_dtype
from jppo.envs import spaces
from jppo.math.collectives import varying
from jppo.math.scans import small_scan
from jppo.math.statistics import sum_episodes
from jppo.math.trees import take, zero_where
from jppo.policy.acting import History, first_history, with_agents
from jppo.policy.model import Model
from jppo.policy.networks.actions import as_samples
from jppo.policy.networks.base import Inputs
from jppo.policy.networks.distributions import Distribution

if TYPE_CHECKING:
    from jppo.ppo.agent import Agent

_COMPACT = (
    *("obs", "actions", "log_probs", "rewards", "terminated", "truncated"),
    *("values", "next_values", "advantages", "targets", "_inputs"),
)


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

    With several agents, B counts the agents of all environments, each in a column of its own.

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
        extras: Any pytree of yours, from the stage `act` or `prepare`.
            Its rows reach the losses as `minibatch.extras`.
        next_obs: With `needs=("next_obs",)`, what each step really led to, not normalized.
        distribution: With `needs=("distribution",)`, the policy that acted. It stays None for a
            distribution object of your own, which is made again for each minibatch.
        references: A distribution for each of `Algorithm.references`. `learn` sets it.
        stream_rewards: Those of the algorithm's further streams, by name. `prepare` sets them.
        stream_values: Like `values`, for each of those streams.
        stream_next_values: Like `next_values`, for each of those streams.
        advantages: In the stage `update`, those from before the first epoch, with any streams'
            mixed in, and not normalized.
        targets: In the stage `update`, what the critic learned in the first epoch.
        stream_advantages: In the stage `update`, each further stream's own.
        stream_targets: Like `targets`, for each of those streams.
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
    advantages: jax.Array | None = None
    targets: jax.Array | None = None
    stream_advantages: dict[str, jax.Array] = struct.field(default_factory=dict)
    stream_targets: dict[str, jax.Array] = struct.field(default_factory=dict)

    # What a source may say where a column is not simply an environment:
    # Totals `[1, ...]` of its "steps", of "episodes" that ended, and over those of each metric
    # "episode_NAME". A metric that some episodes lack has its own number as "count/episode_NAME".
    _sums: dict[str, jax.Array] = struct.field(default_factory=dict)
    # The padding after a column's steps, during which its episode only waits.
    _waiting: jax.Array | None = None
    # The steps whose `next_values` are not the critic's values of their `next_obs`.
    _has_no_next_obs: jax.Array | None = None
    # How its chunks are dealt into minibatches, like `deal_at_random`.
    _deal: Callable[..., jax.Array] | None = struct.field(pytree_node=False, default=None)

    # What `complete` adds:
    # What the network was given besides `obs`. It stays when a stage changes the rewards.
    _inputs: Inputs | None = None
    # Whether it came with a `valid`, and whether it goes on from the collector's episodes.
    _is_padded: bool = struct.field(pytree_node=False, default=False)
    _continues: bool = struct.field(pytree_node=False, default=False)
    _has_return_flags: bool = struct.field(pytree_node=False, default=False)

    @property
    def ended(self) -> jax.Array:
        """`terminated` or `truncated`."""
        return jnp.logical_or(self.terminated, self.truncated)

    @property
    def episode_start(self) -> jax.Array:
        """Each episode's first step. It need not follow an end, as after `reset_each_rollout`."""
        if self.totals is None:
            raise InputError("rollout.episode_start needs the totals, which this rollout lacks.")
        is_first = self.totals.episode_length == 1
        return is_first if self.valid is None else is_first & self.valid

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
        padded = jax.tree.map(pad, self.replace(valid=valid, history=None, _sums={}))
        return padded.replace(history=history, _sums=self._sums)

    def compact(self) -> "Rollout":
        """In the stage `update`: just what `agent.predict` and a loss need, to keep in `local`.

        It has the observations, actions, log-probabilities, rewards, flags, values, advantages,
        targets, `valid` and the memory, always in the structure of `agent.example_rollout`. Every
        array is `[T, B, ...]` or `[1, B, ...]`, and its columns may be picked and shuffled.
        """
        if self.targets is None:
            raise InputError("rollout.compact() needs the targets, which the stage update has.")
        return Rollout(
            **{name: getattr(self, name) for name in _COMPACT},
            valid=jnp.ones_like(self.terminated) if self.valid is None else self.valid,
            history=take(self.history, slice(1)),
        )

    def _for_returns(self, is_finite: bool) -> "Rollout":
        if self._has_return_flags:
            return self
        terminated, truncated, valid = self.terminated, self.truncated, self.valid
        if is_finite:
            terminated, truncated = self.ended, jnp.zeros_like(truncated)
        if valid is not None:
            truncated = truncated | ~valid | ~jnp.concatenate([valid[1:], valid[-1:]])
        return self.replace(
            terminated=terminated,
            truncated=truncated,
            next_values=jnp.where(terminated, 0, self.next_values),
            _has_return_flags=True,
        )


def empty_rollout(model: Model, steps: int, columns: int) -> Rollout:
    """A compact rollout of zeros, in which no step is valid."""
    shape, env = (steps, columns), model.env
    numbers = ("log_probs", "rewards", "values", "next_values", "advantages", "targets")
    fields: PyTree = dict.fromkeys(numbers, jnp.zeros(shape, float_dtype()))
    fields |= dict.fromkeys(("terminated", "truncated", "valid"), jnp.zeros(shape, bool))
    actions = as_samples(env.action_space, spaces.example(env.action_space, shape))
    rollout = Rollout(obs=spaces.example(env.observation_space, shape), actions=actions, **fields)
    return _with_inputs(model, rollout, None).compact()


def add_up(
    totals: Totals,
    rewards: jax.Array,
    ended: jax.Array,
    gamma: Scalar,
    waiting: jax.Array | None = None,
) -> tuple[Totals, Totals]:
    """The totals `[B]` to go on from, and those `[T, B]` at each step that is not `waiting`."""

    def add(before: Totals, reward: jax.Array) -> Totals:
        return Totals(
            episode_return=before.episode_return + reward,
            episode_length=before.episode_length + 1,
            # A non-finite reward spoils its own rollout, and not the rest of a long episode.
            discounted=gamma * before.discounted + zero_where(~jnp.isfinite(reward), reward),
        )

    end, before, after = sum_episodes(totals, rewards, ended, waiting=waiting, add=add)
    return end, after.replace(discounted=before.discounted)


def spoiled_steps(faulty: jax.Array, ended: jax.Array) -> jax.Array:
    """The `faulty` steps, each of which ends an episode, and those before them in that episode."""

    # XLA would copy a cumulative minimum into each use, for a quarter of the compile time.
    def step(is_spoiled: jax.Array, now: tuple[jax.Array, jax.Array]) -> PyTree:
        return (jnp.where(*now, is_spoiled),) * 2

    # As floats, its zeros are those of the other loops, and need no kernels of their own.
    start = jnp.zeros_like(faulty[0] & ended[0], float_dtype())
    return small_scan(step, start, (ended, faulty), reverse=True)[1] > 0


def breaks(rollout: Rollout) -> jax.Array:
    """The steps that the next one does not follow from: an episode's last, and padding."""
    if rollout.valid is None:
        return rollout.ended
    flags = rollout.ended | ~rollout.valid
    return flags if rollout._waiting is None else flags & ~rollout._waiting


def complete(agent: "Agent", rollout: Rollout, carried: Totals | None) -> Rollout:
    """A checked rollout with its padding and its dropped steps erased, and with all it may lack.

    `carried` are the collector's totals.
    """
    fits = carried is not None and carried.discounted.shape == rollout.rewards.shape[1:]
    rollout = rollout.replace(
        _is_padded=rollout.valid is not None, _continues=fits and rollout.totals is not None
    )
    if (dropped := rollout.dropped) is not None:
        valid = ~dropped if rollout.valid is None else rollout.valid & ~dropped
        rollout = rollout.replace(valid=valid, history=_without_dropped(rollout.history, dropped))
    rollout = erase_padding(rollout, rollout.valid)
    if rollout.totals is None:
        zeros, gamma = Totals.zeros(rollout.rewards[0]), agent.hyperparams.gamma
        rollout = rollout.replace(totals=add_up(zeros, rollout.rewards, breaks(rollout), gamma)[1])
    return _with_inputs(agent._weights.model, rollout, agent._axis_name)


def _with_inputs(model: Model, rollout: Rollout, axis_name: AxisName) -> Rollout:
    if model.has_memory and rollout.history is None:
        first = varying(first_history(model, rollout.rewards.shape[1]), axis_name)
        rollout = rollout.replace(history=take(first, None))
    return rollout.replace(_inputs=replay_inputs(model, rollout, axis_name)[1].replace(obs=None))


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
    names = ["history", "_inputs", "_sums"]
    if rollout._waiting is not None:  # the last row's totals are those to go on from
        names += ["_waiting", "totals"]
    kept = {name: getattr(rollout, name) for name in names}
    return zero_where(~valid, rollout.replace(**dict.fromkeys(kept))).replace(**kept)


def replay_inputs(model: Model, rollout: Rollout, axis_name: AxisName) -> tuple[PyTree, Inputs]:
    """The carry before the rollout's first step, and what the network was given at each step."""
    first = None
    if model.has_memory and rollout.history is None:
        first = varying(first_history(model, rollout.rewards.shape[1]), axis_name)
    elif model.has_memory:
        first = take(rollout.history, 0)
    carry = () if first is None else first.carry
    if rollout._inputs is not None:
        return carry, rollout._inputs.replace(obs=rollout.obs)

    def shifted(first: PyTree, each: PyTree) -> PyTree:
        if first is None:
            return None
        return jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs[:-1]]), first, each)

    inputs = Inputs(obs=rollout.obs, episode_start=rollout.truncated)  # unread without a memory
    if first is not None:
        inputs = inputs.replace(
            episode_start=shifted(first.episode_start, breaks(rollout)),
            last_action=shifted(first.last_action, rollout.actions),
            last_reward=shifted(first.last_reward, rollout.rewards),
        )
    return carry, with_agents(model, inputs)
