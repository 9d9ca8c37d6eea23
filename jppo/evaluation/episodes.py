"""Playing whole episodes with a policy in a JAX environment.

Each episode has an environment of its own, so short ones get no more weight than long ones.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.agent.acting import decide
from jppo.agent.history import History, first_history
from jppo.agent.policy import Policy
from jppo.core.nodes import Node
from jppo.core.trees import select, take
from jppo.core.types import PyTree, float_dtype


class Episodes(Node):
    """N episodes under way. One that has ended stands still."""

    obs: PyTree
    env_state: PyTree
    history: History
    playing: jax.Array
    key: jax.Array


class Transition(Node):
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


class Evaluation(Node):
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

    def __repr__(self) -> str:
        if isinstance(self.returns, jax.core.Tracer) or np.ndim(self.returns) != 1:
            return super().__repr__()
        means = f"mean_return={self.mean_return:.6g}, mean_length={self.mean_length:.6g}"
        return f"Evaluation({len(self.returns):,} episodes, {means})"


@functools.partial(jax.jit, static_argnames="count")
def start(policy: Policy, key: jax.Array, count: int) -> Episodes:
    model, keys = policy.model, jax.random.split(key, count + 1)
    obs, env_state = jax.vmap(model.env.reset, (0, None))(keys[1:], policy.env_params_in_use)
    return Episodes(
        obs=obs,
        env_state=env_state,
        history=first_history(model, count),
        playing=jnp.ones(count, bool),
        key=keys[0],
    )


@functools.partial(jax.jit, static_argnames="greedy")
def advance(policy: Policy, running: Episodes, greedy: bool) -> tuple[Episodes, Transition]:
    model, keys = policy.model, jax.random.split(running.key, len(running.playing) + 2)
    decision = decide(policy, running.obs, running.history, None if greedy else keys[1])
    step = jax.vmap(model.env.step, (0, 0, 0, None))(
        keys[2:], running.env_state, decision.env_action, policy.env_params_in_use
    )
    # Some environments break if stepped after their end, so the last one is taken again.
    playing = running.playing & ~(step.terminated | step.truncated)
    obs, env_state = select(playing, (step.obs, step.state), (running.obs, running.env_state))
    history = decision.history.observe(reward=step.reward, ended=~playing)
    after = Episodes(obs=obs, env_state=env_state, history=history, playing=playing, key=keys[0])
    return after, Transition(
        obs=running.obs,
        action=decision.env_action,
        reward=step.reward,
        terminated=step.terminated,
        truncated=step.truncated,
        next_obs=step.obs,
        playing=running.playing,
        scene=running.env_state,
    )


@functools.partial(jax.jit, static_argnames=("count", "greedy"))
def score(policy: Policy, key: jax.Array, count: int, greedy: bool, limit: int) -> Evaluation:
    """Play `count` episodes to their ends, or for `limit` steps."""

    def goes_on(carry: PyTree) -> jax.Array:
        running, _, lengths = carry
        return running.playing.any() & (lengths.max() < limit)

    def play(carry: PyTree) -> PyTree:
        running, returns, lengths = carry
        running, step = advance(policy, running, greedy)
        return running, returns + jnp.where(step.playing, step.reward, 0), lengths + step.playing

    zeros = jnp.zeros(count, float_dtype()), jnp.zeros(count, jnp.int32)
    running, returns, lengths = jax.lax.while_loop(
        goes_on, play, (start(policy, key, count), *zeros)
    )
    return Evaluation(returns=returns, lengths=lengths, finished=~running.playing)


def played_steps(transitions: Iterable[Transition]) -> Any:
    """The steps that count, episode after episode, as one `Transition` of `[N, ...]` arrays."""
    steps = jax.tree.map(lambda *column: np.stack(column, axis=1), *transitions)
    is_last = np.cumsum(steps.playing[:, ::-1], axis=1)[:, ::-1] == 1
    is_cut = is_last if steps.is_cut is None else is_last | steps.is_cut
    return take(steps.replace(is_cut=is_cut), steps.playing)
