"""`Rounds`: training settings as an experiment in a search's folder, and scoring their runs."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jppo.base.errors import InputError
from jppo.experiments.comparing.runs import score_of
from jppo.experiments.conducting import Experiment
from jppo.experiments.executing.dispatcher import Dispatcher
from jppo.experiments.reading import DIVERGED, DONE, FAILED, StoredRun, read_runs
from jppo.experiments.specs import Spec, resolve
from jppo.experiments.tuning.budget import SHORTER
from jppo.experiments.tuning.trials import Score
from jppo.runs.options import RunOptions
from jppo.sweeps.plans import Setting

# One seed's score is noisy, so it takes more of a run's end than a report does.
_LAST = 0.15


@dataclasses.dataclass(kw_only=True)
class Rounds:
    """`arguments` has the parts, and `each` is the seconds that a whole run has last added."""

    config: Any
    arguments: Mapping[str, Any]
    options: RunOptions
    dispatcher: Dispatcher
    out: Path
    metric: str | None
    each: float = 0.0

    def spec(self, setting: Setting, *, is_shorter: bool = False) -> Spec:
        spec = resolve(self.config, setting, self.arguments)
        steps = max(spec.config.total_timesteps // SHORTER, spec.config.batch_size)
        return self.spec({**setting, "total_timesteps": steps}) if is_shorter else spec

    def scores(
        self,
        name: str,
        settings: Sequence[Setting],
        seeds: Sequence[int],
        *,
        is_shorter: bool = False,
        last: float = _LAST,
    ) -> list[list[Score] | str]:
        """For each setting, the score of each seed, or the cause of its failure."""
        start, found, specs = time.monotonic(), dict[int, list[Score] | str](), dict[int, Spec]()
        for i, setting in enumerate(settings):
            try:
                specs[i] = self.spec(setting, is_shorter=is_shorter)
            except InputError as error:  # such as sizes that don't divide
                found[i] = str(error)
        out = self.out / name
        experiment = Experiment(
            out=out, options=self.options, dispatcher=self.dispatcher, is_split=False
        )
        try:
            entries = experiment.prepare([*specs.values()], seeds)
        except InputError:
            if not (refused := self._refused(specs)):
                raise
            specs = {i: spec for i, spec in specs.items() if i not in refused}
            found, entries = found | refused, experiment.prepare([*specs.values()], seeds)
        if specs:
            experiment.carry_out(is_talking=False)
            runs = {run.name: run for run in read_runs([out])}
            for i, spec in specs.items():
                found[i] = self._scored(
                    [runs[str(out / entries[spec.key].run(x))] for x in seeds], last
                )
            if not is_shorter and experiment.has_work:
                self._time([*runs.values()], time.monotonic() - start, experiment.is_batched)
        return [found[i] for i in range(len(settings))]

    def _refused(self, specs: Mapping[int, Spec]) -> dict[int, list[Score] | str]:
        found: dict[int, list[Score] | str] = {}
        for i, spec in specs.items():
            try:
                self.dispatcher.check([[spec]], 1, None)
            except InputError as error:
                found[i] = str(error)
        return found

    def _scored(self, runs: Sequence[StoredRun], last: float) -> list[Score] | str:
        scores = []
        for run in runs:
            if run.status == FAILED:
                return run.error or FAILED
            if run.status not in (DONE, DIVERGED):
                raise InputError(f"The run {run.name} was stopped. Call again to go on.")
            if (metric := self.metric or run.goal) is None:
                raise InputError(
                    "The agents are rivals, so their mean return is no score. Give one side's as "
                    "the metric, as in episode_return/SIDE."
                )
            value, excess = score_of(run.metrics, metric, last)
            is_known = run.status == DONE and not math.isnan(value)
            scores.append(Score(value, excess) if is_known else Score())
        return scores

    def _time(self, runs: Sequence[StoredRun], seconds: float, is_batched: bool) -> None:
        training = sum(run.metrics["seconds"][-1] for run in runs if len(run.steps))
        self.each = (training if is_batched else seconds) / len(runs)
