"""Stepping vmapped environments for one rollout."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jppo.core.collectives import varying
from jppo.core.trees import merge_leading, select, split_leading, take
from jppo.core.types import PyTree, float_dtype
from jppo.envs.info import read_info
from jppo.networks.actions import draw_noise
from jppo.networks.base import Inputs
from jppo.ppo.acting import act, first_history, forward, value_of
from jppo.ppo.context import Context
from jppo.ppo.rollout import History, Rollout, Totals, add_up, breaks
from jppo.ppo.state import Collector, Learner, State, as_key, as_words

# Up to this many bytes for each step, holding a value for all steps beats handling it in the scan.
_SMALL = 256


def start_envs(ctx: Context, learner: Learner, keys: jax.Array) -> Collector:
    """One fresh environment for each of `keys`."""
    keys = jax.vmap(jax.random.split)(keys)
    obs, env_state = jax.vmap(ctx.env.reset, (0, None))(keys[:, 0], env_params_of(ctx, learner))
    history = first_history(ctx, len(keys))
    collector = Collector(
        env_state=env_state,
        obs=obs,
        history=history,
        totals=Totals.zeros(history.episode_start),
        key=as_words(keys[:, 1]),
    )
    return varying(collector, ctx.axis_name)


def collect(ctx: Context, state: State) -> tuple[State, Rollout]:
    """Take `num_steps` steps in every environment, resetting those whose episodes end."""
    learner, start = state.learner, state.collector
    env_params = env_params_of(ctx, learner)
    key, (action_keys, step_keys, reset_keys) = split_keys(start.key, ctx.config.num_steps)
    noises, get_noise = _draw(functools.partial(draw_noise, ctx.env.action_space), action_keys)
    resets, get_reset = _resets(ctx, reset_keys, env_params)
    keeps_final_obs = not ctx.has_memory and _is_small(take(start.obs, 0))

    def env_step(carry: PyTree, draws: PyTree) -> PyTree:
        (now, dealt), (noise, step_key, reset) = carry, draws
        decision = act(ctx, learner, now.obs, now.history, get_noise(noise))
        step = jax.vmap(ctx.env.step, (0, 0, 0, None))(
            step_key, now.env_state, decision.env_action, env_params
        )
        ended = step.terminated | step.truncated
        if step.reset_obs is None:
            obs, env_state = select(ended, get_reset(reset, dealt), (step.obs, step.state))
        else:
            obs, env_state = step.reset_obs, step.state
        history = decision.history.observe(reward=step.reward, ended=ended)

        record = {
            "obs": now.obs,
            "actions": decision.action,
            "log_probs": decision.log_prob,
            "rewards": step.reward,
            "terminated": step.terminated,
            "truncated": step.truncated,
            "info": read_info(step.info, ctx.config.info_keys),
        }
        # A critic without memory runs after the scan, once over the whole rollout.
        value = decision.value if ctx.has_memory else None
        final = step.obs
        if not keeps_final_obs:
            final = _value_if_truncated(ctx, learner, step.obs, history, step.truncated)
        after = now.replace(env_state=env_state, obs=obs, history=history)
        return varying((after, dealt + ended), ctx.axis_name), (record, value, final)

    def chunk(carry: PyTree, draws: PyTree) -> PyTree:
        after, steps = jax.lax.scan(env_step, carry, draws)
        return after, (steps, carry[0].history if ctx.has_memory else None)

    chunks = ctx.config.num_steps // ctx.chunk_length if ctx.has_memory else 1
    draws = split_leading((noises, step_keys, resets), chunks)
    first = varying((start, jnp.zeros_like(start.totals.episode_length)), ctx.axis_name)
    (end, _), (steps, histories) = jax.lax.scan(chunk, first, draws)
    record, values, final_values = merge_leading(steps)

    if not ctx.has_memory:
        inputs = Inputs(obs=record["obs"], episode_start=record["truncated"])  # flags are unread
        values = forward(ctx, learner, (), inputs)[1].value
    if keeps_final_obs:
        final_values = _value_where_truncated(ctx, learner, final_values, record["truncated"])
    rollout = Rollout(**record, values=values, next_values=final_values, history=histories)
    return conclude(ctx, state.replace(collector=end.replace(key=key)), rollout)


def conclude(ctx: Context, state: State, rollout: Rollout) -> tuple[State, Rollout]:
    """Add the totals and the `next_values` to the steps that led to `state`.

    So far `rollout.next_values` need be right only where a step was truncated.
    """
    learner, end = state.learner, state.collector
    last = value_of(ctx, learner, end.obs, end.history)
    following = jnp.concatenate([rollout.values[1:], last[None]])
    next_values = jnp.where(rollout.truncated, rollout.next_values, following)
    totals, each = add_up(end.totals, rollout.rewards, breaks(rollout), learner.hyperparams.gamma)
    rollout = rollout.replace(
        next_values=jnp.where(rollout.terminated, 0, next_values), totals=each
    )
    return state.replace(collector=end.replace(totals=totals)), rollout


def env_params_of(ctx: Context, learner: Learner) -> PyTree:
    return ctx.env.params if learner.env_params is None else learner.env_params


def _is_small(tree: PyTree) -> bool:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) <= _SMALL


def split_keys(words: jax.Array, num_steps: int) -> tuple[jax.Array, list[jax.Array]]:
    """Each environment's next key, and `[T, B]` keys for its actions, steps and resets."""
    keys = jax.vmap(lambda key: jax.random.split(key, 4), out_axes=1)(as_key(words))
    per_step = jax.vmap(lambda key: jax.random.split(key, num_steps), out_axes=1)
    return as_words(keys[0]), [*jax.vmap(per_step)(keys[1:])]


def _draw(
    draw: Callable[[jax.Array], PyTree], keys: jax.Array
) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """What to scan over for `draw` of each of `[T, B]` keys, and how to finish one step of it.

    A random draw inside the scan costs many small operations for each step. Outside it, it costs
    memory for every step. The results are the same.
    """
    if not _is_small(jax.eval_shape(draw, keys[0, 0])):
        return keys, jax.vmap(draw)
    return jax.vmap(jax.vmap(draw))(keys), lambda drawn: drawn


def _resets(
    ctx: Context, keys: jax.Array, env_params: PyTree
) -> tuple[PyTree, Callable[[PyTree, jax.Array], PyTree]]:
    """What to scan over for fresh first states, and how to get those of one step.

    That takes a row of the former, and how many each environment has had in this rollout. Where
    resets are costly, each has a pool of its own, and repeats a state only once that is used up.
    """

    def reset(key: jax.Array) -> PyTree:
        return ctx.env.reset(key, env_params)

    if ctx.env.steps_per_reset is None:
        drawn, finish = _draw(reset, keys)
        return drawn, lambda row, dealt: finish(row)
    size, envs = math.ceil(len(keys) / ctx.env.steps_per_reset), keys.shape[1]
    pool = jax.vmap(reset)(keys[:size].ravel())
    return None, lambda row, dealt: take(pool, dealt % size * envs + jnp.arange(envs))


def _value_if_truncated(
    ctx: Context, learner: Learner, final_obs: PyTree, history: History, truncated: jax.Array
) -> jax.Array:
    """The values of `final_obs` from the carry before the reset, if any step was truncated."""
    history = history.replace(episode_start=jnp.zeros_like(truncated))
    zeros = varying(jnp.zeros(truncated.shape), ctx.axis_name)
    # A loop of one turn or none. Unlike `cond`, it still skips the work under `vmap`.
    return jax.lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (carry[0] & False, value_of(ctx, learner, final_obs, history)),
        (truncated.any(), zeros),
    )[1]


def _value_where_truncated(
    ctx: Context, learner: Learner, final_obs: PyTree, truncated: jax.Array
) -> jax.Array:
    """Without memory: the values of `[T, B]` final observations, where `truncated`.

    Each turn values one truncation of every environment, and most rollouts need one turn or none.
    """
    steps, envs = jnp.indices(truncated.shape)

    def turn(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        pending, values = carry
        first = pending.argmax(axis=0)
        obs = take(final_obs, (first, envs[0]))
        value = value_of(ctx, learner, obs, first_history(ctx, len(first)))
        valued = pending & (steps == first[None])
        return pending & ~valued, jnp.where(valued, value[None], values)

    start = (truncated, jnp.zeros_like(truncated, float_dtype()))
    return jax.lax.while_loop(lambda carry: carry[0].any(), turn, start)[1]
