"""What an agent is paid while it is out of the game belongs to its last action.

That step's reward becomes the discounted sum of its pay until it comes back or the episode is over.
If neither has happened when the rollout ends, the step stays open. It is then learned from in the
rollout in which it closes, as the first of its column, which is free since the agent was out.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jppo.agent.acting import replay_until, values_of
from jppo.agent.history import History, first_history
from jppo.core.trees import select, take, zero_where
from jppo.core.types import PyTree, Scalar
from jppo.networks.base import Values
from jppo.train.state import OpenMoves, State
from jppo.train.trainer import Trainer


class Settled(NamedTuple):
    """A rollout's `record`, values and history, and the steps that stay open.

    `waiting` marks the rows from such a step on.
    """

    record: dict[str, PyTree]
    values: Values
    history: History | None
    waiting: jax.Array
    open_moves: OpenMoves


class _Absence(NamedTuple):
    """Its discounted pay, whether it outlasts the rollout, and whether its episode blows up."""

    pay: jax.Array
    is_open: jax.Array
    is_spoiled: jax.Array


def settle(
    trainer: Trainer,
    state: State,
    record: dict[str, PyTree],
    values: Values,
    history: History | None,
) -> Settled:
    """`record` holds the pay of absent agents in rows that are not `valid`, and led to `state`.

    Its `may_pay` marks the columns that are absent next and may be paid, by default all absent.
    """
    before, policy = state.collector.open_moves, trainer.policy(state.learner)._tuned()
    assert before is not None
    gamma, (steps, columns) = trainer.hyperparams(state.learner).gamma, record["valid"].shape
    assert before.discount is not None
    assert state.collector.present is not None
    first, after = _absences(record, record.get("may_pay", ~state.collector.present), gamma)

    # After a truncation the critic stands for what follows, so only a termination waits for pay.
    after = zero_where(~record["terminated"], after)
    record = record | {
        "rewards": zero_where(~record["valid"], record["rewards"] + gamma * after.pay),
        "faulty": record["faulty"] | after.is_spoiled,
    }
    last = after.is_open.argmax(axis=0), jnp.arange(columns)
    stays, closes = before.is_open & first.is_open, before.is_open & ~first.is_open
    paid = before.paid + before.discount * first.pay
    opened = OpenMoves(
        is_open=after.is_open.any(axis=0),
        move=take({name: record[name] for name in before.move}, last),
        paid=record["rewards"][last],
        discount=gamma ** (steps - last[0]).astype(paid.dtype),
        history=None,
    )
    kept = before.replace(paid=paid, discount=before.discount * gamma**steps, history=None)
    waiting = stays[None] | (jnp.cumsum(after.is_open, axis=0) > 0)

    closed = before.move | {"rewards": paid, "faulty": first.is_spoiled}
    closed |= {"valid": closes, "terminated": closes}
    rows = _with_first(closes, closed, {name: record[name] for name in closed})
    record = record | rows
    record |= zero_where(waiting, {x: rows[x] for x in ("valid", "terminated", "rewards", "info")})
    own_history = before.history or first_history(policy.model, columns)
    values = _with_first(closes, values_of(policy, before.move["obs"], own_history), values)

    open_moves = select(stays, kept, opened)
    if history is not None:
        history = _with_first(before.is_open, before.history, history)
        ended = record["terminated"] | record["truncated"] | ~record["valid"]
        taken = (record[name] for name in ("obs", "actions", "rewards"))
        reached = replay_until(policy, take(history, 0), *taken, ended=ended, waiting=waiting)
        open_moves = open_moves.replace(history=reached)
    return Settled(record, values, history, waiting, zero_where(~open_moves.is_open, open_moves))


def _absences(
    record: dict[str, PyTree], may_pay: jax.Array, gamma: Scalar
) -> tuple[_Absence, _Absence]:
    """Each column's absence from the first row on, `[B]`, and that after each row, `[T, B]`."""
    valid, (steps, envs) = record["valid"], record["over"].shape
    has_fault = record["faulty"].reshape(steps, envs, -1).any(axis=-1)
    over, has_fault = (x.repeat(valid.shape[1] // envs, 1) for x in (record["over"], has_fault))

    def back(later: _Absence, now: PyTree) -> tuple[_Absence, _Absence]:
        reward, valid, over, has_fault = now
        after = zero_where(over, later)
        here = _Absence(reward + gamma * after.pay, after.is_open, after.is_spoiled | has_fault)
        return zero_where(valid, here), after

    end = _Absence(jnp.zeros_like(record["rewards"][0]), may_pay, jnp.zeros_like(may_pay))
    return jax.lax.scan(back, end, (record["rewards"], valid, over, has_fault), reverse=True)


def _with_first(flags: jax.Array, row: PyTree, rows: PyTree) -> PyTree:
    """`rows` with `row` in place of its first one, in the columns of `flags`."""
    first = select(flags, row, take(rows, 0))
    return jax.tree.map(lambda x, xs: jnp.asarray(xs).at[0].set(x), first, rows)
