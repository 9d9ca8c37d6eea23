"""`Search`: rounds of trials that Optuna proposes, and the leaders' trial on new seeds."""

import math
import time
from collections.abc import Sequence
from typing import Any

from jppo.base.errors import InputError
from jppo.experiments.matching import Matcher
from jppo.experiments.specs import shown
from jppo.experiments.tuning.budget import FEWER, MOST_CONFIRMED, Budget, Cost
from jppo.experiments.tuning.result import Tuned, config_file
from jppo.experiments.tuning.rounds import Rounds
from jppo.experiments.tuning.spaces import dimensions_of, usual_space
from jppo.experiments.tuning.trials import (
    ASKED,
    COMPLETE,
    FAILED,
    FILE,
    STOPPED,
    Score,
    Trial,
    Trials,
    mean_of,
)
from jppo.policy.parts import PARTS
from jppo.runs.progress import say
from jppo.runs.storage import files

BEST = "best.yaml"
# Far from the seeds that people report their results on.
_FIRST_SEED, _SEEDS_OF_A_SEARCH = 1_000_000_000, 1_000_000


class Search:
    """The trials of one round have the same seed, and no two experiments do."""

    def __init__(self, rounds: Rounds, budget: Budget, space: Any, seed: int) -> None:
        self._rounds, self._budget, self._start = rounds, budget, time.monotonic()
        self._base, self._seed, self._may_keep = rounds.spec({}), seed, space is None
        given = None if space is None else dimensions_of(space)
        rounds.dispatcher.check([[self._base]], budget.trials if self._base.is_host else 1, None)
        checked = rounds.dispatcher.checked[self._base.program]
        self._space = given or dimensions_of(usual_space(self._base, checked))
        # With that written out, the config that was given shares the trials' program.
        self._untuned = {
            x: checked.chosen[x] for x in self._space.keys() & checked.chosen & {"init_std"}
        }

    def open(self) -> None:
        """Raises unless the folder is new, or has this same search."""
        rounds, out = self._rounds, self._rounds.out
        if not (out / FILE).exists() and (out / BEST).exists():
            raise InputError(f"{out / BEST} is not that of a search. Choose another folder.")
        self._trials = trials = Trials.read(out)
        self._start, self._cost = self._start - trials.seconds, Cost(*trials.cost)
        objects = [{k: x} for k, own in self._space.items() if k in PARTS for x in own.choices]
        self._matcher = Matcher(trials.manifest, out, rounds.options)
        self._matcher.match([self._base, *map(rounds.spec, objects)], [])
        space = {name: x.text for name, x in self._space.items()}
        terms = {"seed": self._seed, "metric": rounds.metric, "space": space}
        changes = [text for _, text in self._matcher.changes]
        changes += [f"its {k} was {x!r:.200}" for k, x in trials.terms.items() if x != terms[k]]
        if changes and trials.in_state(ASKED) != trials.trials:
            raise InputError(f"{out} holds another search: {changes[0]}. Choose another folder.")
        trials.terms, trials.trials = terms, [] if changes else trials.trials

    def explore(self) -> None:
        trials, rounds = self._trials, self._rounds
        while True:
            start = self._spent
            if not trials.in_state(ASKED):
                size = self._budget.next_round(trials.sizes, start, self._cost)
                if not size:
                    return
                trials.ask(self._space, size, self._seed)
                self._write()
            self._train(trials.in_state(ASKED))
            seconds, each = self._spent - start, rounds.each or self._cost.each
            self._cost = self._budget.measured(self._cost, trials.sizes, seconds, each)
            self._write()
            best = [f"the best scores {_number(x.score):.4g} on one seed" for x in self._leaders()]
            news = best[0] if best else "none has a score yet"
            self._say(f"{len(trials.trials):,} trials after {trials.seconds:.0f} s: {news}.")

    def confirm(self) -> Tuned:
        trials, rounds, seeds = self._trials, self._rounds, self._budget.seeds
        leaders = [*{repr(x): x for x in map(self._setting, self._leaders())}.values()]
        if not leaders:
            cause = next((f" The first cause: {x.error}" for x in trials.trials if x.error), "")
            raise InputError(
                f"Every trial has failed, has diverged or has ended no episode.{cause}"
            )
        done, count = (
            len(trials.trials),
            self._budget.confirmed(trials.sizes, self._spent, self._cost),
        )
        count = trials.confirmed.setdefault(str(done), count)
        leaders = leaders[: min(count, MOST_CONFIRMED - 1)]
        settings, first = (
            leaders + [self._untuned] * (count > 1),
            self._seed_of(500_000 + done * seeds),
        )
        self._write()
        found = rounds.scores(
            f"confirmation-{done}", settings, range(first, first + seeds), last=0.05
        )
        if all(isinstance(x, str) for x in found[: len(leaders)]):
            raise InputError(f"The leaders have failed on new seeds: {found[0]}")
        scores = [[Score()] * seeds if isinstance(x, str) else x for x in found]
        worst = min((x.value for own in scores for x in own if x.value is not None), default=None)
        means = [mean_of(own, worst) for own in scores]
        best = max(range(len(settings if self._may_keep else leaders)), key=lambda i: means[i].rank)
        setting = leaders[best] if best < len(leaders) else {}
        spec = rounds.spec(setting)
        files.write_bytes(rounds.out / BEST, config_file(spec, setting))
        self._write()
        parts = {name: getattr(spec.parts, name) for name in spec.parts.names()}
        tuned = Tuned(
            config=spec.config,
            parts=parts | ({} if spec.env_params is None else {"env_params": spec.env_params}),
            setting=setting,
            score=_number(means[best]),
            scores=[*map(_number, scores[best])],
            untuned=_number(means[-1]) if count > 1 else math.nan,
            is_over_limit=means[best].excess > 0,
            trials=self._table(),
        )
        self._say(str(tuned))
        return tuned

    def _train(self, trials: list[Trial]) -> None:
        chosen = trials
        if self._budget.stops_early and len(trials) >= FEWER:
            for trial, score in zip(trials, self._scores(trials, is_shorter=True), strict=True):
                trial.early = score
            chosen = sorted((x for x in trials if x.early), key=_ranks, reverse=True)
            if len(set(map(_ranks, chosen))) > 1:  # or else that run was too short to tell
                chosen = chosen[: math.ceil(len(trials) / FEWER)]
        for trial, score in zip(chosen, self._scores(chosen, is_shorter=False), strict=True):
            trial.score = score
        if all(trial.error for trial in self._trials.trials):
            raise InputError(f"Every trial has failed. The first cause: {trials[0].error}")
        for trial in trials:
            trial.state = FAILED if trial.error else COMPLETE if trial.score else STOPPED

    def _scores(self, trials: Sequence[Trial], *, is_shorter: bool) -> list[Score | None]:
        """A trial that fails gets its `error`."""
        if not trials:
            return []
        name = f"round-{trials[0].round}{'-early' * is_shorter}"
        settings, seed = (
            [*map(self._setting, trials)],
            self._seed_of(2 * trials[0].round + is_shorter),
        )
        found = self._rounds.scores(name, settings, [seed], is_shorter=is_shorter)
        for trial, x in zip(trials, found, strict=True):
            trial.error = x if isinstance(x, str) else None
        return [None if isinstance(x, str) else x[0] for x in found]

    @property
    def _spent(self) -> float:
        return time.monotonic() - self._start

    def _seed_of(self, index: int) -> int:
        return _FIRST_SEED + self._seed * _SEEDS_OF_A_SEARCH + index

    def _setting(self, trial: Trial) -> dict[str, Any]:
        return {name: x.value_of(trial.drawn[name]) for name, x in self._space.items()}

    def _leaders(self) -> list[Trial]:
        scored = (x for x in self._trials.trials if x.score and x.score.value is not None)
        return sorted(scored, key=_ranks, reverse=True)

    def _table(self) -> Any:
        import pandas

        return pandas.DataFrame(
            {
                "trial": trial.number,
                "round": trial.round,
                **{name: shown(x) for name, x in self._setting(trial).items()},
                "state": trial.state,
                "early_score": _number(trial.early),
                "score": _number(trial.score),
                "error": trial.error,
            }
            for trial in self._trials.trials
        )

    def _write(self) -> None:
        self._matcher.note_state()
        self._trials.seconds, self._trials.cost = self._spent, self._cost
        self._trials.write(self._rounds.out)

    def _say(self, line: str) -> None:
        if self._rounds.options.progress:
            say(line)


def _ranks(trial: Trial) -> tuple[Any, ...]:
    """Of two that reach the same score, the one that was ahead earlier is better."""
    return (trial.score or Score()).rank, (trial.early or Score()).rank


def _number(score: Score | None) -> float:
    return math.nan if score is None or score.value is None else score.value
