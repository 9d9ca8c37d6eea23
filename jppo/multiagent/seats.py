"""From the moves as they were played to a column of steps for each seat.

A player's step runs from its move to its own next move, or to the end of the game. A move whose
step has not closed when the rollout ends stays open, and is the seat's first in the next rollout.
"""

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree
from jppo.envs.spaces import PLAYER
from jppo.math.trees import merge_leading, select, split_leading, take, zero_where
from jppo.multiagent.state import OpenMoves
from jppo.policy.acting import first_history, values_of
from jppo.policy.networks.base import Values
from jppo.policy.policy import Policy
from jppo.ppo.collect import Trajectories
from jppo.ppo.trainer import Trainer

_OF_A_MOVE = ("obs", "actions", "log_probs", "info", "extras")
_OF_AN_END = ("terminated", "truncated", "faulty")
_OPEN = -1


def by_seat(
    trainer: Trainer,
    policy: Policy,
    before: OpenMoves,
    played: Trajectories,
    upcoming: tuple[PyTree, Values],
) -> tuple[Trajectories, Values, OpenMoves]:
    """The closed moves as `[T, B * seats]`, their next values, and the moves that stay open.

    They are those that were open `before`, and those `played`, which are `[T, B]`. The record's
    `rewards` have an axis of seats, and any `valid` marks the moves to learn from. `movers` are the
    histories that the moves were made with. The final observations are those of `next_player`.
    Any `is_out` has an axis of seats too, and marks those whose game had terminated before a time
    limit ended it. `upcoming` is the observation after the last move, and its values.
    """
    record, values, finals, _ = played
    model, (steps, envs, seats) = policy.model, record["rewards"].shape

    def in_front(open_rows: PyTree, played: PyTree) -> PyTree:
        """The open moves as further steps, one for each seat, before the T that were played."""
        return jax.tree.map(
            lambda x, y: jnp.concatenate([split_leading(x, envs).swapaxes(0, 1), y]),
            open_rows,
            played,
        )

    own_seat = jnp.tile(jnp.arange(seats, dtype=jnp.int32), envs)
    history = before.history or first_history(model, envs * seats)
    moves = in_front(before.move, {name: record[name] for name in _OF_A_MOVE})
    histories = before.history and in_front(before.history, record["movers"])
    values = in_front(values_of(policy, before.move["obs"], history), values)
    is_seat = jax.nn.one_hot(in_front(own_seat, record["obs"][PLAYER]), seats, dtype=bool)
    is_learned = jnp.ones((steps, envs), bool) if record["valid"] is None else record["valid"]
    is_move = is_seat & in_front(before.is_open, is_learned)[..., None]
    paid_before = jnp.where(jax.nn.one_hot(own_seat, seats, dtype=bool), before.paid[:, None], 0)
    rewards = in_front(paid_before, record["rewards"])
    over = in_front(own_seat < 0, record["terminated"] | record["truncated"])
    paid, closed_by = _follow(is_move, rewards, over, upcoming[0][PLAYER])

    # Each column takes its closed moves in their order, and keeps the one that is still open.
    is_move, paid, closed_by = (x.reshape(len(x), -1) for x in (is_move, paid, closed_by))
    is_closed, is_open = is_move & (closed_by != _OPEN), is_move & (closed_by == _OPEN)
    columns, (time, valid) = jnp.arange(envs * seats), _times_of(is_closed, steps)
    env, last_time = columns // seats, is_open.argmax(axis=0)
    open_moves = OpenMoves(
        is_open=is_open.any(axis=0),
        move=_at(moves, last_time, env),
        paid=paid[last_time, columns],
        history=histories and _at(histories, last_time, env),
    )

    # What closed a step is a later move, the upcoming one, or the end of the game at some time.
    closer = jnp.maximum(closed_by[time, columns[None]], 0)
    end_time = closer - (len(is_move) + 1 + seats)
    ends = _at({name: record[name] for name in (*_OF_AN_END, "next_player")}, end_time, env[None])
    flags = {name: ends[name] & (end_time >= 0) & valid for name in _OF_AN_END}
    if (is_out := record.get("is_out")) is not None:
        is_out = _at(is_out.reshape(steps, -1), end_time, columns[None])
        flags["terminated"] |= flags["truncated"] & is_out

    def closing(of_moves: PyTree, of_upcoming: PyTree, of_ends: PyTree) -> PyTree:
        table = jax.tree.map(
            lambda x, y, z: jnp.concatenate([x, y[None], z]), of_moves, of_upcoming, of_ends
        )
        return _at(table, jnp.where(end_time >= 0, closer - seats, closer), env[None])

    own_values = _at(values, time, env[None])
    # At a time limit, only the player who would move next has a final observation of its own.
    has_none = flags["terminated"] | (flags["truncated"] & (ends["next_player"] != own_seat[None]))
    next_values = select(has_none, own_values, closing(values, upcoming[1], finals))
    found = _at(moves, time, env[None]) | flags
    found["info"], found["rewards"] = zero_where(~valid, (found["info"], paid[time, columns[None]]))
    if record["next_obs"] is not None:
        found["next_obs"] = closing(moves["obs"], upcoming[0], record["next_obs"])
    starts = slice(None, None, trainer.config.chunk_length)
    histories = histories and zero_where(~valid[starts], _at(histories, time[starts], env[None]))
    found |= {"valid": valid, "_has_no_next_obs": has_none}
    return Trajectories(found, own_values, next_values, histories), next_values, open_moves


def _follow(
    is_move: jax.Array, rewards: jax.Array, over: jax.Array, upcoming_seat: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For each of `[S, B, seats]`, what the seat is paid from that time until its step closes.

    The second result says what closes it: the time of its next move, S for the upcoming move,
    S + 1 + the time at which the game ends, or `_OPEN`.
    """
    length, _, seats = is_move.shape

    def back(later: PyTree, now: PyTree) -> tuple[PyTree, PyTree]:
        (paid, closed_by), (time, is_move, reward, over) = later, now
        paid = reward + zero_where(over, paid)
        closed_by = jnp.where(over[:, None], length + 1 + time, closed_by)
        return (zero_where(is_move, paid), jnp.where(is_move, time, closed_by)), (paid, closed_by)

    is_upcoming = jax.nn.one_hot(upcoming_seat, seats, dtype=bool)
    last = jnp.zeros_like(rewards[0]), jnp.where(is_upcoming, length, _OPEN).astype(jnp.int32)
    times = jnp.arange(length, dtype=jnp.int32)
    return jax.lax.scan(back, last, (times, is_move, rewards, over), reverse=True)[1]


def _times_of(flags: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """For each column, the times of its first `count` flags, and which of those it really has."""
    times, columns = jnp.indices(flags.shape)
    rows = jnp.where(flags, jnp.cumsum(flags, axis=0) - 1, count)
    found = jnp.zeros_like(times[:count]).at[rows, columns].set(times, mode="drop")
    return found, times[:count] < flags.sum(axis=0)[None]


def _at(tree: PyTree, time: jax.Array, env: jax.Array) -> PyTree:
    """`leaf[time, env]` for leaves `[S, B, ...]`, as one row lookup. A time below 0 counts as 0."""
    envs = jax.tree.leaves(tree)[0].shape[1]
    return take(merge_leading(tree), jnp.maximum(time, 0) * envs + env)
