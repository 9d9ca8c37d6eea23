"""`SweepRunner`: whole episodes with all the policies of a sweep at once."""

import functools
from typing import Any

import jax
import numpy as np

from jppo.compile import programs
from jppo.evaluation import episodes
from jppo.evaluation.conditions import Conditions
from jppo.evaluation.runners import open_runner, opponent_in
from jppo.evaluation.ways import greedy_or_sampled, resolve_greedy
from jppo.math.collectives import fetch
from jppo.math.trees import take
from jppo.policy.model import Model
from jppo.policy.policy import Policy
from jppo.sweeps.layout import Layout


class SweepRunner:
    """It scores as an `EpisodeRunner` does, each policy under its own environment's parameters."""

    def __init__(self, model: Model, layout: Layout, count: int, conditions: Conditions) -> None:
        self.env = conditions.applied_to(model.env)
        self._model, self._layout, self._count = model.replace(env=self.env), layout, count
        self._opponent = opponent_in(self.env, conditions.opponent)

    def score(
        self, policies: Policy, seed: int, greedy: bool | None, limit: int
    ) -> episodes.PendingEvaluation:
        layout, greedy = self._layout, resolve_greedy(policies.model, greedy)
        policies = layout.place(fetch(policies)).replace(model=self._model)
        score = functools.partial(_score_all, layout, greedy, policies)

        def play(samples: bool, seed: int) -> episodes.PendingEvaluation:
            start = _start_all(layout, policies, self._count, self._opponent, np.uint32(seed))
            for found in episodes.play_to_end(score, episodes.sampling(start, samples), limit):
                yield layout.cut(found)

        return greedy_or_sampled(play, seed, greedy)

    def close(self) -> None:
        """It holds nothing outside JAX."""


class RunByRun:
    """The same for a sweep in whose episodes Python has to ask a player for its moves."""

    def __init__(self, model: Model, count: int, conditions: Conditions) -> None:
        self._runner = open_runner(model, None, count, conditions=conditions)
        self.env, self.close = self._runner.env, self._runner.close

    def score(
        self, policies: Policy, seed: int, greedy: bool | None, limit: int
    ) -> episodes.PendingEvaluation:
        policies, each = fetch(policies), []
        for run in range(len(policies.steps.low)):
            for found in self._runner.score(take(policies, run), seed, greedy, limit):
                each += [] if found is None else [found]
                yield None
        yield jax.tree.map(lambda *rows: np.stack(rows), *each)


@programs.jit("layout", "count")
def _start_all(
    layout: Layout, policies: Policy, count: int, opponent: Policy | None, seed: Any
) -> episodes.Tally:
    start = layout.spread(
        lambda policy, key, other: episodes.start_tally(policy, key, count, other)
    )
    return start(policies, jax.random.key(seed), opponent)


@programs.jit("layout", "greedy")
def _score_all(
    layout: Layout, greedy: bool | None, policies: Policy, tally: episodes.Tally, limit: int
) -> Any:
    score = layout.spread(lambda row, limit: episodes.score(row[0], row[1], limit, greedy))
    return score((policies, tally), limit)
