"""Running the policy: one step at a time to act, and over stored steps to learn."""

import jax
import jax.numpy as jnp
from flax import struct

from jppo.core.trees import take
from jppo.core.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.networks.actions import ActionDistribution, to_env_action
from jppo.networks.base import Inputs, Outputs
from jppo.networks.masks import read_masks
from jppo.ppo.context import Context
from jppo.ppo.normalizers import normalize_obs
from jppo.ppo.rollout import History
from jppo.ppo.state import Learner


class Decision(struct.PyTreeNode, kw_only=True):
    """The policy's answer to B observations. Every array is `[B, ...]`.

    Attributes:
        action: The sample, for `Rollout.actions`.
        env_action: The sample within the action space's bounds, for the environment.
        history: For the next step, after `history.observe(reward=..., ended=...)`.
    """

    action: PyTree
    env_action: PyTree
    log_prob: jax.Array
    value: jax.Array
    history: History


def first_history(ctx: Context, batch: int) -> History:
    """The history of `batch` environments at the start of an episode."""
    history = History(carry=ctx.network.initial_carry(batch), episode_start=jnp.ones(batch, bool))
    if not ctx.config.memory_feedback:
        return history
    return history.replace(
        last_action=as_samples(ctx, spaces.example(ctx.env.action_space, (batch,))),
        last_reward=jnp.zeros(batch, float_dtype()),
    )


def as_samples(ctx: Context, actions: PyTree) -> PyTree:
    """`actions` in the dtypes of the policy's samples."""

    def cast(space: spaces.Leaf, x: jax.Array) -> jax.Array:
        return jnp.asarray(x, float_dtype() if isinstance(space, spaces.Box) else jnp.int32)

    return jax.tree.map(cast, ctx.env.action_space, actions)


def forward(
    ctx: Context, learner: Learner, carry: PyTree, inputs: Inputs
) -> tuple[ActionDistribution, Outputs]:
    """The policy and the network's outputs for `[T, B]` steps with raw observations."""
    normalized = inputs.replace(obs=normalize_obs(learner, inputs.obs))
    outputs = ctx.network.apply(learner.params, carry, normalized)
    masks = read_masks(ctx.env.action_space, inputs.obs, inputs.episode_start.shape)
    return ActionDistribution(
        ctx.env.action_space, outputs.policy, masks, ctx.config.squash_actions
    ), outputs


def act(ctx: Context, learner: Learner, obs: PyTree, history: History, noise: PyTree) -> Decision:
    """Sample an action for each of B observations."""
    policy, outputs = _one_step(ctx, learner, obs, history)
    action = policy.sample(take(noise, None))
    log_prob, action = policy.log_prob(action)[0], take(action, 0)

    history = history.replace(
        carry=outputs.carry, episode_start=jnp.zeros_like(history.episode_start)
    )
    if ctx.config.memory_feedback:
        history = history.replace(last_action=action)
    return Decision(
        action=action,
        env_action=to_env_action(_bounds(ctx, learner), action, ctx.config.squash_actions),
        log_prob=log_prob,
        value=outputs.value[0],
        history=history,
    )


def value_of(ctx: Context, learner: Learner, obs: PyTree, history: History) -> jax.Array:
    """The critic's values of B observations. The history does not advance."""
    return _one_step(ctx, learner, obs, history)[1].value[0]


def _one_step(
    ctx: Context, learner: Learner, obs: PyTree, history: History
) -> tuple[ActionDistribution, Outputs]:
    inputs = Inputs(
        obs=obs,
        episode_start=history.episode_start,
        last_action=history.last_action,
        last_reward=history.last_reward,
    )
    return forward(ctx, learner, history.carry, take(inputs, None))


def _bounds(ctx: Context, learner: Learner) -> PyTree:
    """The action space under the caller's environment parameters, which may move a Box's bounds."""
    space = ctx.env.action_space
    has_box = any(isinstance(leaf, spaces.Box) for leaf in jax.tree.leaves(space))
    if learner.env_params is None or not has_box:
        return space
    return ctx.env.action_space_for(learner.env_params)
