"""Playing whole episodes with a policy in a JAX environment.

Each episode has an environment of its own, so short ones get no more weight than long ones.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.agent.acting import decide
from jppo.agent.history import History, first_history
from jppo.agent.policy import Policy
from jppo.core.collectives import fetch
from jppo.core.nodes import Node
from jppo.core.trees import select, take
from jppo.core.types import PyTree, float_dtype
from jppo.envs import faults
from jppo.envs.randomization import Drawn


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
    A `faulty` step was not finite, and ends its episode. On a host, `is_cut` marks the last step of
    an episode that is given up, and `score` and `game_over` are those of `HostStep`.
    """

    obs: PyTree
    action: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    next_obs: PyTree
    playing: Any
    faulty: Any
    score: Any = None
    game_over: Any = None
    is_cut: Any = None
    scene: PyTree = None


class Evaluation(Node):
    """The `returns` and `lengths` of N episodes, and whether each `finished` in time.

    An episode that has blown up has a return of NaN, and is left out of both means.
    `env_params` has by name the parameters that were drawn for the episodes, if any were.
    """

    returns: jax.Array
    lengths: jax.Array
    finished: jax.Array
    env_params: dict[str, jax.Array] | None = None

    @property
    def mean_return(self) -> jax.Array:
        return self._mean(self.returns)

    @property
    def mean_length(self) -> jax.Array:
        return self._mean(self.lengths)

    def _mean(self, x: Any) -> Any:
        is_sound = self.returns == self.returns
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of no episode
            return x.mean(axis=-1, where=is_sound)

    def __repr__(self) -> str:
        if isinstance(self.returns, jax.core.Tracer) or np.ndim(self.returns) != 1:
            return super().__repr__()
        means = f"mean_return={self.mean_return:.6g}, mean_length={self.mean_length:.6g}"
        return f"Evaluation({len(self.returns):,} episodes, {means})"


# Episodes under way, and their results so far.
Tally = tuple[Episodes, Evaluation]
# An evaluation that can be given up: it yields None now and then, and last of all its result.
Pieces = Iterator[Evaluation | None]
STEPS_PER_PIECE = 100


@functools.partial(jax.jit, static_argnames="count")
def start(policy: Policy, key: jax.Array, count: int) -> Episodes:
    model, keys = policy.model, jax.random.split(key, count + 1)
    with model.precision():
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
    with model.precision():
        step = jax.vmap(model.env.step, (0, 0, 0, None))(
            keys[2:], running.env_state, decision.env_action, policy.env_params_in_use
        )
    # Some environments break if stepped after their end, so the last one is taken again.
    faulty = faults.is_faulty(running.obs, step.reward, step.terminated, step.obs, model.allows_inf)
    playing = running.playing & ~(step.terminated | step.truncated | faulty)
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
        faulty=faulty,
        scene=running.env_state,
    )


@functools.partial(jax.jit, static_argnames="count")
def start_tally(policy: Policy, key: jax.Array, count: int) -> Tally:
    returns, lengths = jnp.zeros(count, float_dtype()), jnp.zeros(count, jnp.int32)
    nothing = Evaluation(returns=returns, lengths=lengths, finished=jnp.zeros(count, bool))
    running = start(policy, key, count)
    drawn = running.env_state.params if isinstance(running.env_state, Drawn) else None
    return running, nothing.replace(env_params=drawn)


@functools.partial(jax.jit, static_argnames="greedy")
def score(policy: Policy, tally: Tally, limit: int, greedy: bool) -> Tally:
    """Play the episodes on to their ends, or until they are `limit` steps long."""

    def goes_on(tally: Tally) -> jax.Array:
        return tally[0].playing.any() & (tally[1].lengths.max() < limit)

    def play(tally: Tally) -> Tally:
        running, step = advance(policy, tally[0], greedy)
        reward = jnp.where(step.playing, jnp.where(step.faulty, jnp.nan, step.reward), 0)
        returns, lengths = tally[1].returns + reward, tally[1].lengths + step.playing
        return running, tally[1].replace(
            returns=returns, lengths=lengths, finished=~running.playing
        )

    return jax.lax.while_loop(goes_on, play, tally)


def in_pieces(play: Callable[[Tally, int], Tally], tally: Tally, limit: int) -> Pieces:
    """`play` is `score` for one policy, or for each of many."""
    for length in range(STEPS_PER_PIECE, limit + STEPS_PER_PIECE, STEPS_PER_PIECE):
        tally = play(tally, min(length, limit))
        if fetch(tally[1].finished).all():
            break
        yield None
    yield fetch(tally[1])


def played_steps(transitions: Iterable[Transition]) -> Any:
    """The steps that count, episode after episode, as one `Transition` of `[N, ...]` arrays."""
    steps = jax.tree.map(lambda *column: np.stack(column, axis=1), *transitions)
    is_last = np.cumsum(steps.playing[:, ::-1], axis=1)[:, ::-1] == 1
    is_cut = is_last if steps.is_cut is None else is_last | steps.is_cut
    return take(steps.replace(is_cut=is_cut), steps.playing)
