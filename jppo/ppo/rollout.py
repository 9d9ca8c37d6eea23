"""`Rollout`: what `collect` hands to `learn`, and what a user can gather for it."""

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jppo.core.trees import take, zero_where
from jppo.core.types import PyTree, Scalar, float_dtype


class History(struct.PyTreeNode, kw_only=True):
    """What the policy knows before a step, besides the observation. Leaves are `[B, ...]`.

    `last_action` and `last_reward` are None unless `memory_feedback` is on.
    """

    carry: PyTree
    episode_start: jax.Array
    last_action: PyTree = None
    last_reward: jax.Array | None = None

    def observe(self, *, reward: ArrayLike, ended: ArrayLike) -> "History":
        """This history, once the step's `reward` and whether it `ended` the episode are known."""
        shape = self.episode_start.shape
        history = self.replace(episode_start=jnp.asarray(ended, bool).reshape(shape))
        if self.last_reward is None:
            return history
        return history.replace(last_reward=jnp.asarray(reward, float_dtype()).reshape(shape))


class Totals(struct.PyTreeNode, kw_only=True):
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


class Rollout(struct.PyTreeNode, kw_only=True):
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
        history: With memory, the `History` before the first step; None if every column begins
            an episode. `collect` gives one for each chunk, as `[T / chunk_length, B, ...]`.
        totals: Each episode's running sums, from `collect`. None starts them at the first step.
        info: The config's `info_keys`, for the metrics.
        extras: Any pytree of the user's. It reaches `extra_loss` with its steps.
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

    @property
    def ended(self) -> jax.Array:
        """`terminated` or `truncated`."""
        return jnp.logical_or(self.terminated, self.truncated)

    def pad_to(self, num_steps: int) -> "Rollout":
        """This rollout with invalid steps after its own, up to `num_steps`."""
        shape = jnp.shape(self.rewards)
        if num_steps < shape[0]:
            raise ValueError(f"Can't pad a rollout of {shape[0]} steps to {num_steps}.")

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


def breaks(rollout: Rollout) -> jax.Array:
    """The steps that the next one does not follow from: an episode's last, and padding."""
    return rollout.ended if rollout.valid is None else rollout.ended | ~rollout.valid


def discounted_returns(rollout: Rollout, gamma: Scalar) -> jax.Array:
    """The discounted sum of each episode so far, from the rewards as they are now.

    They are summed again since a user may have reshaped them after `collect`.
    """
    _, totals = add_up(take(rollout.totals, 0), rollout.rewards, breaks(rollout), gamma)
    return gamma * totals.discounted + rollout.rewards
