"""Playing whole episodes with a policy in a JAX environment.

Each episode has an environment of its own, so short ones get no more weight than long ones.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.nodes import Node
from jppo.base.types import PyTree, float_dtype
from jppo.compile import programs
from jppo.envs.info import read_info
from jppo.envs.randomization import Drawn
from jppo.envs.spaces import PLAYER
from jppo.evaluation.results import Evaluation, sides_of
from jppo.math.collectives import fetch
from jppo.math.scans import while_loop
from jppo.math.trees import select, take
from jppo.multiagent.sources import stepper_of
from jppo.policy.acting import History, decide, first_history
from jppo.policy.policy import Policy
from jppo.policy.stepping import Envs


class Episodes(Envs):
    """N episodes under way. One that has ended stands still. The policy holds the `seats`.

    Under `greedy=None` it samples if `samples` is set, so that one program serves both ways.
    """

    playing: jax.Array
    key: jax.Array
    samples: jax.Array
    seats: jax.Array | None
    opponent: Policy | None
    opponent_history: History | None


class Transition(Node):
    """One step of N environments, in JAX or NumPy arrays. It counts only where they were `playing`.

    `action` is as the environment got it. `scene` is what a picture of the step is rendered from.
    A `faulty` step was not finite, and ends its episode. On a host, `is_cut` marks the last step of
    an episode that is given up, and `score`, `game_over` and `lost` are those of `HostStep`. No
    step of an episode that is `lost` counts. `costs` has those of the policy's model, as NaN where
    the environment gives none.

    Agents that act at once have a row each. In a game of turns, `reward` has an axis of seats,
    and `scene` is the pair of those before and after the move. On a host, `seats` are the policy's.
    """

    obs: PyTree
    action: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    next_obs: PyTree
    playing: Any
    faulty: Any
    costs: dict[str, Any]
    score: Any = None
    game_over: Any = None
    is_cut: Any = None
    lost: Any = None
    seats: Any = None
    scene: PyTree = None


# Episodes under way, and their results so far.
Tally = tuple[Episodes, Evaluation]
# An evaluation that can be given up: it yields None now and then, and last of all its result.
PendingEvaluation = Iterator[Evaluation | None]
STEPS_PER_YIELD = 100


@programs.jit("count")
def start(policy: Policy, key: jax.Array, count: int, opponent: Policy | None = None) -> Episodes:
    """In a game of turns the policy takes each seat in turn, and the `opponent` all others."""
    model, keys = policy.model, jax.random.split(key, count + 1)
    with model.precision():
        obs, env_state = jax.vmap(model.env.reset, (0, None))(keys[1:], policy.env_params_in_use)
    obs, source = stepper_of(model).start(obs)
    columns = count * model.env.num_agents
    return Episodes(
        obs=obs,
        source=source,
        env_state=env_state,
        history=first_history(model, columns),
        playing=jnp.ones(count, bool),
        key=keys[0],
        samples=jnp.zeros((), bool),
        seats=None if opponent is None else jnp.arange(count) % model.env.players,
        opponent=opponent,
        opponent_history=None if opponent is None else first_history(opponent.model, columns),
    )


@programs.jit("greedy")
def advance(
    policy: Policy, running: Episodes, greedy: bool | None, moves: PyTree = None
) -> tuple[Episodes, Transition]:
    """`moves` are flags of the rows in which someone else acts, and the actions there."""
    model, keys = policy.model, jax.random.split(running.key, len(running.playing) + 2)
    stepper, obs = stepper_of(model), running.obs
    own, theirs = stepper.of_actors(running.history, obs), running.opponent_history
    decision = decide(policy, obs, own, None if greedy else keys[1])
    if greedy is None:
        decision = select(running.samples, decision, decide(policy, obs, own, None))
    if theirs is not None:
        assert running.opponent is not None
        reply = decide(running.opponent, obs, stepper.of_actors(theirs, obs), keys[1])
        action = select(obs[PLAYER] == running.seats, decision.env_action, reply.env_action)
        decision = decision.replace(env_action=action)
    if moves is not None:
        actions = jax.tree.map(lambda x, y: x.astype(y.dtype), moves[1], decision.env_action)
        decision = decision.replace(env_action=select(moves[0], actions, decision.env_action))
    with model.precision():
        after, outcome = stepper.step(
            running, decision, model.env, policy.env_params_in_use, keys[2:]
        )

    # Some environments break if stepped after their end, so the last one is taken again.
    playing, step, actors = (
        running.playing & ~outcome.over,
        outcome.step,
        math.prod(model.env.actors),
    )
    moved = (after.obs, after.source), (obs, running.source)
    next_obs, source = select(jnp.repeat(playing, actors), *moved)
    after = running.replace(
        obs=next_obs,
        source=source,
        env_state=select(playing, step.state, running.env_state),
        history=after.history,
        playing=playing,
        key=keys[0],
        opponent_history=theirs and stepper.observe(theirs, obs, reply.history, outcome),
    )
    reward, was_playing = (
        step.reward.reshape(outcome.reward.shape),
        jnp.repeat(running.playing, actors),
    )
    if model.env.team:  # an absent agent's entry is pay, or else anything
        reward = jnp.where(
            was_playing, jnp.where(running.source.present, reward, outcome.reward), 0
        )
        was_playing &= running.source.present
    return after, Transition(
        obs=obs,
        action=decision.env_action,
        reward=reward,
        terminated=outcome.terminated,
        truncated=outcome.truncated & ~outcome.faulty,
        next_obs=outcome.final_obs,
        playing=was_playing,
        faulty=outcome.faulty,
        costs={name: _cost(outcome.info, key, len(outcome.faulty)) for name, key in model.costs},
        scene=(running.env_state, step.state) if model.env.in_turns else running.env_state,
    )


def _cost(info: PyTree, key: str, count: int) -> jax.Array:
    try:
        return read_info(info, [key])[key]
    except InputError:  # it is another environment than the policy's own
        return jnp.full(count, jnp.nan, float_dtype())


@programs.jit("count")
def start_tally(
    policy: Policy, key: jax.Array, count: int, opponent: Policy | None = None
) -> Tally:
    env, running = policy.model.env, start(policy, key, count, opponent)
    each = jnp.full((count, env.num_agents), jnp.nan, float_dtype())
    return running, Evaluation(
        returns=jnp.zeros(count, float_dtype()),
        lengths=jnp.zeros(count, jnp.int32),
        finished=jnp.zeros(count, bool),
        sampled=jnp.zeros(count, bool),
        costs={name: jnp.zeros(count, float_dtype()) for name, _ in policy.model.costs} or None,
        env_params=running.env_state.params if isinstance(running.env_state, Drawn) else None,
        agent_returns=each if env.team or env.in_turns else None,
        seats=running.seats,
        _sides=sides_of(env),
    )


@programs.jit("greedy")
def score(policy: Policy, tally: Tally, limit: int, greedy: bool | None) -> Tally:
    """Play the episodes on to their ends, or until they are `limit` steps long."""

    def goes_on(tally: Tally) -> jax.Array:
        return tally[0].playing.any() & (tally[1].lengths.max() < limit)

    return while_loop(goes_on, lambda tally: tallied(policy, tally, greedy)[0], tally)


def tallied(
    policy: Policy, tally: Tally, greedy: bool | None, moves: PyTree = None
) -> tuple[Tally, Transition]:
    """`advance`, with the step added to the results."""
    (before, found), (running, step) = tally, advance(policy, tally[0], greedy, moves)
    after = _with_rewards(found, step)
    after = after.replace(
        lengths=found.lengths + before.playing,
        finished=~running.playing,
        sampled=jnp.full_like(before.playing, running.samples if greedy is None else not greedy),
        costs=found.costs and _with_costs(found, after, step),
    )
    return (running, after), step


def _with_rewards(found: Evaluation, step: Transition) -> Evaluation:
    if (each := found.agent_returns) is None:
        reward = jnp.where(step.playing, jnp.where(step.faulty, jnp.nan, step.reward), 0)
        return found.replace(returns=found.returns + reward)
    reward, playing, faulty = (
        x.reshape(len(each), -1) for x in (step.reward, step.playing, step.faulty)
    )
    counts = playing
    if found.seats is None:  # an agent that is out of the game may still be paid
        counts |= ~jnp.isnan(each) & (reward != 0)
    each = jnp.where(counts, jnp.nan_to_num(each) + reward, each)
    own = jnp.nanmean(each, axis=1)
    if found.seats is not None:
        own = each[jnp.arange(len(each)), found.seats]
    own = jnp.where(faulty.any(axis=1), jnp.nan, own)
    returns = jnp.where(counts.any(axis=1), own, found.returns)
    return found.replace(returns=returns, agent_returns=each)


def _with_costs(before: Evaluation, after: Evaluation, step: Transition) -> dict[str, jax.Array]:
    """A team's is the mean over the agents that took part, and a seat's that of its own moves."""
    assert before.costs is not None
    counts, were, are = step.playing, jnp.ones((), int), jnp.ones((), int)
    if before.seats is not None:
        counts &= step.obs[PLAYER] == before.seats
    elif before.agent_returns is not None and after.agent_returns is not None:
        were, are = (jnp.isfinite(x).sum(1) for x in (before.agent_returns, after.agent_returns))
    added = {name: jnp.where(counts, x, 0) for name, x in step.costs.items()}
    return {
        name: (were * x + added[name].reshape(len(x), -1).sum(axis=1)) / jnp.maximum(are, 1)
        for name, x in before.costs.items()
    }


def play_to_end(play: Callable[[Tally, int], Tally], tally: Tally, limit: int) -> PendingEvaluation:
    """`play` is `score` for one policy, or for each of many."""
    for length in range(STEPS_PER_YIELD, limit + STEPS_PER_YIELD, STEPS_PER_YIELD):
        tally = play(tally, min(length, limit))
        if fetch(tally[1].finished).all():
            break
        yield None
    yield fetch(tally[1])


def sampling(tally: Tally, samples: bool) -> Tally:
    """Episodes that have just started, to be played in that way under `greedy=None`."""
    return (tally[0].replace(samples=~tally[0].samples), tally[1]) if samples else tally


def played_steps(transitions: Iterable[Transition]) -> Any:
    """The steps that count, episode after episode, as one `Transition` of `[N, ...]` arrays."""
    steps = jax.tree.map(lambda *column: np.stack(column, axis=1), *transitions)
    if steps.lost is not None and steps.lost.any():
        is_lost, ended = np.zeros(len(steps.lost), bool), steps.game_over | steps.is_cut
        for time in reversed(range(ended.shape[1])):
            is_lost = steps.lost[:, time] | (is_lost & ~ended[:, time])
            steps.playing[is_lost, time] = False
    is_last = np.cumsum(steps.playing[:, ::-1], axis=1)[:, ::-1] == 1
    is_cut = is_last if steps.is_cut is None else is_last | steps.is_cut
    return take(steps.replace(is_cut=is_cut), steps.playing)
