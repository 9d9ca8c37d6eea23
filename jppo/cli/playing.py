"""`jppo play`: a person against a policy in the terminal, or an episode to watch."""

import contextlib
import sys
import time
from argparse import Namespace
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.cli.tools import playing_options, policy_of
from jppo.config.parsers import parse_argument, real
from jppo.envs.base import Env
from jppo.envs.spaces import ACTION_MASK, OBSERVATION, PLAYER, Discrete
from jppo.evaluation.conditions import Conditions
from jppo.evaluation.episodes import Transition
from jppo.math.trees import take
from jppo.runs.policies import opened

_MARKS = "XO"


def play(args: Namespace) -> None:
    pause = parse_argument("--pause", real(0, 3600), args.pause)
    with contextlib.redirect_stdout(sys.stderr):  # some suites print when they are imported
        policy, options = policy_of(args), playing_options(args)
    with opened(policy, 1, **options) as (runner, *_):
        env = runner.env
    is_played = env.in_turns and not args.watch
    if is_played and not isinstance(env.action_space, Discrete):
        raise InputError(
            f"A move of {env.name} is not one choice, so it can only be shown: add --watch."
        )
    if args.seat >= env.players:
        raise InputError(f"--seat counts from 0, and {env.name} has {env.players}.")

    def person(obs: PyTree, mask: np.ndarray) -> int:
        print(f"\n{_view(obs, args.seat, mask)}")
        return _ask(np.flatnonzero(mask).tolist())

    conditions = Conditions(opponent=policy if env.in_turns else None)
    if is_played:
        seated = {"players": person, "seat": args.seat, "is_opponent_greedy": not args.sample}
        conditions = Conditions(opponent=policy, **seated)
    with opened(policy, 1, conditions=conditions, **options) as (runner, policy, seed, limit):
        paid = np.zeros(env.num_agents)
        for count, step in enumerate(runner.transitions(policy, seed, not args.sample, limit), 1):
            paid += np.ravel(step.reward)
            _show(env, step, count, args.seat if is_played else None)
            time.sleep(0 if is_played else pause)
    if env.in_turns:
        last = take(step.next_obs, 0)
        print(f"\n{_view(last, int(last[PLAYER]), None)}")
    if is_played:
        margin = paid[args.seat] - np.delete(paid, args.seat).max()
        print("You win." if margin > 0 else "You lose." if margin < 0 else "It is a draw.")
    print(f"Returns after {count:,} steps: {_text(paid)}")


def _ask(legal: list[int]) -> int:
    while True:
        try:
            answer = input(f"Your move ({', '.join(map(str, legal))}, or q to quit): ").strip()
        except EOFError:
            answer = "q"
        if answer.lower() == "q":
            raise SystemExit(0)
        if answer in map(str, legal):
            return int(answer)
        print(f"{answer!r} is not a legal move.")


def _show(env: Env, step: Transition, count: int, person: int | None) -> None:
    obs, action = step.obs, step.action if env.team else take(step.action, 0)
    if not env.in_turns:
        seen = "" if env.team else f"sees {_text(take(obs, 0))}, "
        print(f"{count:>5}: {seen}takes {_text(action)}, gets {_text(step.reward)}", flush=True)
    elif (seat := int(obs[PLAYER][0])) != person:
        print(f"\n{_view(take(obs, 0), seat, None)}\n" * (person is None), end="")
        print(f"Seat {seat} plays {_text(action)}.", flush=True)


def _view(obs: PyTree, seat: int, mask: np.ndarray | None) -> str:
    """A board if the observation starts with planes of the mover's stones and of the other's."""
    if isinstance(obs, dict):
        obs = {name: x for name, x in obs.items() if name not in (ACTION_MASK, PLAYER)}
        obs = obs[OBSERVATION] if obs.keys() == {OBSERVATION} else obs
    is_planes = getattr(obs, "ndim", 0) == 3 and 2 <= obs.shape[2] <= 17 and seat < len(_MARKS)
    if not (is_planes and np.isin(obs[..., :2], (0, 1)).all() and not obs[..., :2].all(2).any()):
        return f"Seat {seat} sees {_text(obs)}"
    cells = np.where(obs[..., 0], _MARKS[seat], np.where(obs[..., 1], _MARKS[1 - seat], "."))
    rows = cells.astype(object)
    if mask is not None and len(mask) == rows.shape[1]:  # a move is a column
        rows = np.vstack([rows, np.where(mask, np.arange(len(mask)), "")])
    elif mask is not None and len(mask) - rows.size in (0, 1):  # a cell, or else a pass
        for move in np.flatnonzero(mask[: rows.size]):
            rows.flat[move] = move
    lines = ["".join(f"{cell:>{len(str(cells.size)) + 1}}" for cell in row) for row in rows]
    return "\n".join(lines + [f"You are {_MARKS[seat]}."] * (mask is not None))


def _text(tree: Any) -> str:
    def text(x: Any) -> str:
        x = np.squeeze(x)
        return np.array2string(x + 0, 10_000, 3, suppress_small=True, threshold=200).replace(
            "\n", ""
        )

    return str(jax.tree.map(text, tree)).replace("'", "")
