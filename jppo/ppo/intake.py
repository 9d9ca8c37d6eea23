"""Checking and completing a rollout, which may be a user's, before it is learned from."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.core.trees import take, zero_where
from jppo.core.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.arrange import arrange
from jppo.ppo.acting import as_samples, first_history
from jppo.ppo.config import check_normalizable
from jppo.ppo.context import Context
from jppo.ppo.rollout import History, Rollout, Totals, add_up, breaks
from jppo.ppo.sizes import Sizes
from jppo.ppo.state import Learner

_FLOATS = ("log_probs", "rewards", "values", "next_values")
_FLAGS = ("terminated", "truncated", "valid")


def check_rollout(ctx: Context, rollout: Rollout, num_devices: int, is_share: bool) -> Rollout:
    """`rollout` with canonical dtypes and a history of `[chunks, B]`, or an error for its fault.

    It holds the envs of all `num_devices`, or if `is_share` those of one.
    """
    shape = jnp.shape(rollout.rewards)
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            f"rollout.rewards has shape {shape}, but must be [steps, envs] and not empty. "
            "One episode is [steps, 1]."
        )
    for name in (*_FLOATS, *_FLAGS):
        if (x := getattr(rollout, name)) is not None and jnp.shape(x) != shape:
            raise ValueError(f"rollout.{name} has shape {jnp.shape(x)}, but rewards has {shape}.")
    obs = as_observations(ctx, rollout.obs, "rollout.obs", shape)
    actions = arrange(rollout.actions, ctx.env.action_space, "rollout.actions", shape)
    for name in ("totals", "info", "extras"):
        for path, x in jax.tree.leaves_with_path(getattr(rollout, name)):
            if jnp.shape(x)[:2] != shape:
                raise ValueError(
                    f"rollout.{name}{jax.tree_util.keystr(path)} has shape {jnp.shape(x)}, but "
                    f"must start with [steps, envs] = {shape}."
                )

    envs = shape[1] * num_devices if is_share else shape[1]
    Sizes(
        num_steps=shape[0],
        num_envs=envs,
        num_minibatches=ctx.config.num_minibatches,
        num_devices=num_devices,
        chunk_length=ctx.chunk_length,
    ).check(mend=" rollout.pad_to(num_steps) adds steps that count for nothing.")
    check_normalizable(ctx.config, shape[0] * envs)
    return rollout.replace(
        obs=obs,
        actions=as_samples(ctx, actions),
        history=_check_history(ctx, rollout.history, shape[1]),
        **{name: jnp.asarray(getattr(rollout, name), float_dtype()) for name in _FLOATS},
        **{n: jnp.asarray(x, bool) for n in _FLAGS if (x := getattr(rollout, n)) is not None},
    )


def as_observations(ctx: Context, obs: PyTree, what: str, leading: tuple[int, ...]) -> PyTree:
    """`obs` as `collect` has them. The dtype matters: uint8 is scaled, and floats aren't."""
    space = ctx.env.observation_space

    def cast(path: Any, leaf: spaces.Leaf, x: jax.Array) -> jax.Array:
        dtype = spaces.dtype(leaf)
        rounds = jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.integer)
        if rounds and not isinstance(x, jax.core.Tracer) and (np.asarray(x) % 1 > 0).any():
            raise ValueError(
                f"{what}{jax.tree_util.keystr(path)} holds fractions, but the environment gives "
                f"{dtype}, so they would be lost. Pass observations as it gives them."
            )
        return x.astype(dtype)

    return jax.tree.map_with_path(cast, space, arrange(obs, space, what, leading))


def _check_history(ctx: Context, history: History | None, envs: int) -> History | None:
    if history is None or not ctx.has_memory:
        return None
    if history.episode_start.ndim == 1:
        history = take(history, None)
    expected = jax.eval_shape(lambda: first_history(ctx, envs))
    found = jax.eval_shape(lambda: take(history, 0))
    if jax.tree.map(jnp.shape, found) != jax.tree.map(jnp.shape, expected):
        raise ValueError(f"rollout.history is not one of this network for {envs} envs.")
    return history


def complete(ctx: Context, learner: Learner, rollout: Rollout) -> Rollout:
    """A checked rollout with its padding erased, and with its totals."""
    if (valid := rollout.valid) is not None:
        erased = zero_where(~valid, rollout.replace(history=None))
        rollout = erased.replace(history=rollout.history)
    if rollout.totals is None:
        zeros, gamma = Totals.zeros(rollout.rewards[0]), learner.hyperparams.gamma
        rollout = rollout.replace(totals=add_up(zeros, rollout.rewards, breaks(rollout), gamma)[1])
    return rollout
