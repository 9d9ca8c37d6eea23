"""`Evaluator`: when and how a run under way is evaluated, and what that adds to its log."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.evaluation.casting import has_players
from jppo.evaluation.conditions import Conditions
from jppo.evaluation.results import Evaluation
from jppo.evaluation.runners import MAX_STEPS, EpisodeRunner, open_runner
from jppo.evaluation.sweeps import RunByRun, SweepRunner
from jppo.policy.parts import Parts
from jppo.runs import cluster
from jppo.runs.goals import Goal
from jppo.runs.jobs.base import Job
from jppo.runs.jobs.hosted import HostJob
from jppo.runs.options import RunOptions
from jppo.runs.policies import as_opponent
from jppo.runs.signals import StopSignals
from jppo.sweeps.scores import MetricColumns

# Evaluation has random numbers of its own, and always the same, so that scores can be compared.
EVALUATION_SEED = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """An evaluation is due at each multiple of any of the `intervals`, which count updates."""

    job: Job
    runner: EpisodeRunner | SweepRunner | RunByRun
    intervals: tuple[int, ...]
    greedy: bool | None
    opponent: Any

    def is_due(self, updates: int) -> bool:
        return any(updates % interval == 0 for interval in self.intervals)

    def compile(self, state: PyTree) -> None:
        if isinstance(self.runner, EpisodeRunner):
            self.runner.compile(self.job.policy(state), self.greedy)

    def evaluate(self, state: PyTree, signals: StopSignals) -> Evaluation | None:
        """That of a state, exported or not, or None if a signal to any node cuts it short."""
        pending = self.runner.score(self.job.policy(state), EVALUATION_SEED, self.greedy, MAX_STEPS)
        found = None
        while True:
            try:
                with signals.interruptible(with_grace=False):
                    found = found or next(pending)
            except BaseException:
                if not signals.number or jax.process_count() > 1:
                    raise
            signal, is_unfinished = cluster.largest(signals.number, found is None)
            if signal or not is_unfinished:
                return None if is_unfinished else found

    def columns(self, state: PyTree, metrics: MetricColumns, signals: StopSignals) -> MetricColumns:
        """What to add to `metrics`, whose last update gave `state`. Empty if it is cut short."""
        if (found := self.evaluate(state, signals)) is None:
            return {}
        for name, key in self.job.model.costs:
            if np.isnan(found.mean_costs()[name])[~np.isnan(found.mean_length)].any():
                raise InputError(
                    f"The algorithm limits the cost {name!r}, but an evaluation's environment did "
                    f"not give info[{key!r}] as a number at every step. Give an eval_env with it."
                )
        columns = {}
        for name, mean in found.metrics().items():
            if name in metrics:
                raise InputError(f"A stage returns {name!r}, which evaluations log. Rename it.")
            columns[name] = np.full_like(metrics["learning_rate"], np.nan)
            columns[name][-1] = mean
        return columns

    def close(self) -> None:
        self.runner.close()


def open_evaluator(job: Job, goal: Goal, parts: Parts, options: RunOptions) -> Evaluator | None:
    """None if the run is not evaluated."""
    if options.eval_randomize and "randomize" not in parts.names():
        raise InputError("eval_randomize needs randomize=, or --randomize.")
    if not options.eval_every:
        return None
    conditions = Conditions(
        randomize=parts.randomize if options.eval_randomize else None,
        opponent=as_opponent(options.eval_opponent, parts=vars(parts)),
    )
    env, count = options.eval_env, options.eval_episodes or 1
    runner: EpisodeRunner | SweepRunner | RunByRun
    if job.layout is None:
        more = job.placement.open_more if isinstance(job, HostJob) and job.placement else None
        runner = open_runner(
            job.model, env, count, trained_in=parts.env, conditions=conditions, open_own=more
        )
    elif has_players(job.model, conditions):
        runner = RunByRun(job.model, count, conditions)
    else:
        runner = SweepRunner(job.model, job.layout, count, conditions)
    intervals = [job.in_updates(options.eval_every), job.config.num_updates]
    if goal.ranks_by_evaluation(job.population):
        intervals.append(job.updates_per_generation)
    return Evaluator(
        job=job,
        runner=runner,
        intervals=tuple(intervals),
        greedy=options.eval_greedy,
        opponent=conditions.opponent,
    )


def is_evaluated(last: MetricColumns) -> bool:
    """Whether the one update in `last` had an evaluation."""
    return any(not np.isnan(last.get(f"eval_{x}", np.nan)).all() for x in ("length", "dropped"))


def without_evaluation(last: MetricColumns) -> MetricColumns:
    return {n: x for n, x in last.items() if not (n.startswith("eval_") and np.isnan(x).all())}
