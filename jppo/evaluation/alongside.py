"""Episodes of a JAX environment in which Python asks players for their moves before each step."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jppo.base.types import PyTree
from jppo.compile.programs import Jit
from jppo.envs import spaces
from jppo.evaluation import episodes
from jppo.evaluation.casting import Cast
from jppo.evaluation.episodes import STEPS_PER_YIELD, PendingEvaluation, Tally, Transition
from jppo.math.trees import split_leading
from jppo.policy.policy import Policy


class Alongside:
    """A function that may keep a state plays one episode after another."""

    def __init__(self, cast: Cast) -> None:
        self._cast, self._step = cast, Jit(_step)

    def steps(
        self, policy: Policy, tally: Tally, seed: int, samples: bool, limit: int
    ) -> Iterator[tuple[Tally, Transition, bool]]:
        """After each step: the episodes under way, the step, and whether it was their last."""
        env, count = policy.model.env, len(tally[0].playing)
        parts = _one_by_one(tally) if count > 1 and self._cast.needs_order(samples) else [tally]
        weights, step = jax.device_put(policy), None
        for i, part in enumerate(parts):
            (lineup := self._cast.lineup(samples, len(part[0].playing))).restart([seed, i])
            blank = jax.device_get(spaces.example(env.action_space, _active(part).shape))
            for length in range(1, limit + 1):
                obs, seats = jax.tree.map(np.asarray, (part[0].obs, part[0].seats))
                moves = lineup.act(obs, _active(part), seats, blank)
                step = step or self._step.compile(weights, part, moves)
                part, made = step(weights, part, moves)
                made = jax.tree.map(np.asarray, made.replace(scene=None)).replace(scene=made.scene)
                lineup.observe(made.reward, made.terminated | made.truncated | ~made.playing)
                is_last = length == limit or not np.asarray(part[0].playing).any()
                yield part, made.replace(is_cut=np.full_like(made.playing, is_last)), is_last
                if is_last:
                    break

    def score(self, steps: Iterator[tuple[Tally, Transition, bool]]) -> PendingEvaluation:
        found = []
        for time, (tally, _, is_last) in enumerate(steps, 1):
            found += [jax.device_get(tally[1])] if is_last else []
            if time % STEPS_PER_YIELD == 0:
                yield None
        yield jax.tree.map(lambda *parts: np.concatenate(parts), *found)


def _step(policy: Policy, tally: Tally, moves: PyTree) -> tuple[Tally, Transition]:
    return episodes.tallied(policy, tally, None, moves)


def _active(tally: Tally) -> np.ndarray:
    playing, present = np.asarray(tally[0].playing), getattr(tally[0].source, "present", None)
    return (
        playing
        if present is None
        else playing.repeat(present.size // playing.size) & np.asarray(present)
    )


def _one_by_one(tally: Tally) -> Iterator[Tally]:
    (running, found), count = tally, len(tally[0].playing)
    common: dict[str, Any] = {"samples": running.samples, "opponent": running.opponent}
    rows = running.replace(key=jax.random.split(running.key, count), **dict.fromkeys(common)), found
    pick = jax.jit(lambda rows, i: jax.tree.map(lambda x: x[i], split_leading(rows, count)))
    for i in range(count):
        running, found = pick(rows, i)
        yield running.replace(key=running.key[0], **common), found
