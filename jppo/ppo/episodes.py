"""Playing whole episodes with a policy in a JAX environment.

Each episode has an environment of its own, so short ones get no more weight than long ones.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jppo.core.trees import select
from jppo.core.types import PyTree, float_dtype
from jppo.ppo.acting import first_history
from jppo.ppo.collect import env_params_of
from jppo.ppo.policy import Policy, decide
from jppo.ppo.rollout import History


class Games(struct.PyTreeNode, kw_only=True):
    """N episodes under way. One that has ended stands still."""

    obs: PyTree
    env_state: PyTree
    history: History
    playing: jax.Array
    key: jax.Array


class Move(struct.PyTreeNode, kw_only=True):
    """One step of N environments, in JAX or NumPy arrays. It counts only where they were `playing`.

    `action` is as the environment got it. `scene` is what a picture of the step is drawn from.
    On a host, `is_cut` marks the last step of an episode that is given up.
    """

    obs: PyTree
    action: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    next_obs: PyTree
    playing: Any
    is_cut: Any = None
    scene: PyTree = None


class Evaluation(struct.PyTreeNode, kw_only=True):
    """The `returns` and `lengths` of N episodes, and whether each `finished` in time."""

    returns: jax.Array
    lengths: jax.Array
    finished: jax.Array

    @property
    def mean_return(self) -> jax.Array:
        return self.returns.mean(axis=-1)

    @property
    def mean_length(self) -> jax.Array:
        return self.lengths.mean(axis=-1)


@functools.partial(jax.jit, static_argnames="episodes")
def start(policy: Policy, key: jax.Array, episodes: int) -> Games:
    ctx, keys = policy.ctx, jax.random.split(key, episodes + 1)
    obs, env_state = jax.vmap(ctx.env.reset, (0, None))(
        keys[1:], env_params_of(ctx, policy.learner)
    )
    return Games(
        obs=obs,
        env_state=env_state,
        history=first_history(ctx, episodes),
        playing=jnp.ones(episodes, bool),
        key=keys[0],
    )


@functools.partial(jax.jit, static_argnames="greedy")
def move(policy: Policy, games: Games, greedy: bool) -> tuple[Games, Move]:
    ctx, keys = policy.ctx, jax.random.split(games.key, len(games.playing) + 2)
    decision = decide(policy, games.obs, games.history, None if greedy else keys[1])
    step = jax.vmap(ctx.env.step, (0, 0, 0, None))(
        keys[2:], games.env_state, decision.env_action, env_params_of(ctx, policy.learner)
    )
    # Not every environment can bear a step after its end, so the last one is taken again.
    playing = games.playing & ~(step.terminated | step.truncated)
    obs, env_state = select(playing, (step.obs, step.state), (games.obs, games.env_state))
    history = decision.history.observe(reward=step.reward, ended=~playing)
    after = Games(obs=obs, env_state=env_state, history=history, playing=playing, key=keys[0])
    return after, Move(
        obs=games.obs,
        action=decision.env_action,
        reward=step.reward,
        terminated=step.terminated,
        truncated=step.truncated,
        next_obs=step.obs,
        playing=games.playing,
        scene=games.env_state,
    )


@functools.partial(jax.jit, static_argnames=("episodes", "greedy"))
def score(policy: Policy, key: jax.Array, episodes: int, greedy: bool, limit: int) -> Evaluation:
    """Play `episodes` to their ends, or for `limit` steps."""

    def goes_on(carry: PyTree) -> jax.Array:
        games, _, lengths = carry
        return games.playing.any() & (lengths.max() < limit)

    def play(carry: PyTree) -> PyTree:
        games, returns, lengths = carry
        games, step = move(policy, games, greedy)
        return games, returns + jnp.where(step.playing, step.reward, 0), lengths + step.playing

    zeros = jnp.zeros(episodes, float_dtype()), jnp.zeros(episodes, jnp.int32)
    games, returns, lengths = jax.lax.while_loop(
        goes_on, play, (start(policy, key, episodes), *zeros)
    )
    return Evaluation(returns=returns, lengths=lengths, finished=~games.playing)
