"""`Trials`: Optuna's study, and the file `search.json` from which it is made again."""

import collections
import contextlib
import dataclasses
import json
import math
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jppo.experiments.manifest import Manifest, reading
from jppo.experiments.tuning.spaces import Dimension, optuna_module
from jppo.runs.storage import files

FILE = "search.json"
ASKED, STOPPED, COMPLETE, FAILED = "asked", "stopped early", "complete", "failed"
_RANDOM_TRIALS = 8
# Optuna only ranks, so any number below all returns will do.
_OVER_THE_LIMIT, _WITHOUT_A_SCORE = -1e200, -1e300


@dataclasses.dataclass
class Score:
    """`value` is None for a run that has diverged, or in which no episode has ended.

    Less `excess` over the cost limits outranks any value.
    """

    value: float | None = None
    excess: float = 0.0

    @property
    def rank(self) -> tuple[bool, float, float]:
        return self.value is not None, -self.excess, self.value or 0.0

    @property
    def objective(self) -> float:
        if self.value is None:
            return _WITHOUT_A_SCORE
        return _OVER_THE_LIMIT * (1 + self.excess) if self.excess else self.value


@dataclasses.dataclass(kw_only=True)
class Trial:
    """`drawn` is what Optuna has chosen. `early` is the score of a shorter run."""

    number: int
    round: int
    drawn: dict[str, Any]
    state: str = ASKED
    early: Score | None = None
    score: Score | None = None
    error: str | None = None


@dataclasses.dataclass(kw_only=True)
class Trials:
    """All that a search keeps.

    Attributes:
        manifest: Has the config and the objects that are tuned, to compare a resume's with.
        terms: All else that a resume must keep.
        seconds: Those that the search has taken so far.
        cost: What its last round took.
        confirmed: For the number of trials as text, how many settings were then confirmed.
    """

    manifest: Manifest = dataclasses.field(default_factory=Manifest)
    terms: dict[str, Any] = dataclasses.field(default_factory=dict)
    trials: list[Trial] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    cost: Sequence[float] = ()
    confirmed: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, out: Path) -> "Trials":
        if not (path := out / FILE).is_file():
            return cls()
        with reading(path):
            entries = json.loads(path.read_bytes())
            found = cls(**entries | {"manifest": Manifest.of(entries["manifest"], path)})
            scores = ("early", "score")
            each = entries["trials"]
            found.trials = [Trial(**x | {k: x[k] and Score(**x[k]) for k in scores}) for x in each]
            return found

    def write(self, out: Path) -> None:
        trials = [*map(dataclasses.asdict, self.trials)]
        files.write_json(
            out / FILE, vars(self) | {"manifest": self.manifest.entries(), "trials": trials}
        )

    def ask(self, space: Mapping[str, Dimension], count: int, seed: int) -> None:
        """Add a round. It follows from the trials so far, so a resume asks for the same ones."""
        optuna, first = optuna_module(), len(self.trials)
        distributions = {name: x.distribution for name, x in space.items()}
        with _quiet(optuna):
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS,
                multivariate=True,
                constant_liar=True,  # which spreads the trials of one round apart
                seed=(seed * 1_000_003 + first) % 2**32,
            )
            study = optuna.create_study(direction="maximize", sampler=sampler)
            for trial in self.trials:
                study.enqueue_trial(trial.drawn)
                _tell(optuna, study, study.ask(distributions), trial)
            drawn = [study.ask(distributions).params for _ in range(count)]
        number = self.trials[-1].round + 1 if self.trials else 1
        self.trials += [Trial(number=first + i, round=number, drawn=x) for i, x in enumerate(drawn)]

    @property
    def sizes(self) -> list[int]:
        """Those of its rounds."""
        return [*collections.Counter(trial.round for trial in self.trials).values()]

    def in_state(self, state: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.state == state]


def _tell(optuna: Any, study: Any, asked: Any, trial: Trial) -> None:
    if trial.state == STOPPED and trial.early is not None:
        asked.report(trial.early.objective, 1)
        study.tell(asked, state=optuna.trial.TrialState.PRUNED)
    elif trial.score is not None and trial.score.value is not None:
        study.tell(asked, trial.score.objective)
    else:  # as complete it would outrank all that were stopped, and as failed be forgotten
        asked.report(_WITHOUT_A_SCORE, 1)
        study.tell(asked, state=optuna.trial.TrialState.PRUNED)


@contextlib.contextmanager
def _quiet(optuna: Any) -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            yield
    finally:
        optuna.logging.set_verbosity(before)


def mean_of(scores: Sequence[Score], worst: float | None) -> Score:
    """A seed without a score counts as the `worst`."""
    if all(score.value is None for score in scores):
        return Score()
    values = [worst if score.value is None else score.value for score in scores]
    excess = statistics.median(score.excess for score in scores)
    return Score(math.fsum(x or 0.0 for x in values) / len(values), excess)
