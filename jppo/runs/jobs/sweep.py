"""The job that runs many agents at once."""

from dataclasses import dataclass, replace
from typing import Any

from jppo.base.types import PyTree
from jppo.config.config import Config
from jppo.config.hyperparams import HYPERPARAMS
from jppo.math.trees import take
from jppo.policy.parts import Parts
from jppo.runs.jobs.base import Past, RunLabels, Updates
from jppo.runs.jobs.compiled import SMALLER, CompiledJob
from jppo.sweeps.layout import Layout
from jppo.sweeps.plans import Plan
from jppo.sweeps.sweep import Sweep, split_arguments, without_padding
from jppo.train.program import CAPACITY


@dataclass(kw_only=True, eq=False, repr=False)
class SweepJob(CompiledJob):
    """Its states are padded to fill the devices. All else that it gives has just the real runs."""

    labels: RunLabels
    layout: Layout

    def advance(self, state: PyTree, count: int, past: Past, one_by_one: bool) -> Updates:
        for after, metrics in super().advance(state, count, past, one_by_one):
            yield after, take(metrics, (slice(None), slice(self.layout.runs)))

    def adopt(self, exported: PyTree, updates: int) -> PyTree:
        return self.layout.place(exported)

    def export(self, state: PyTree) -> PyTree:
        return self.layout.cut(super().export(state))

    def finish(self, state: PyTree) -> tuple[PyTree, RunLabels]:
        return without_padding(state, self.layout), self.labels

    def for_plan(self, config: Config, plan: Plan) -> "SweepJob":
        """Without tracing, for as many runs, which differ in the same names.

        `config` may differ from the one that this job was made with only in its hyperparameters.
        """
        arguments = split_arguments(self.trainer, plan.keys, plan.hyperparams, plan.env_params)
        padded = arguments.replace(rows=self.layout.pad(arguments.rows))
        own = {x: value for x in HYPERPARAMS if (value := getattr(config, x)) is not None}
        config = self.config._with_choices(**own, algorithm_kwargs=config.algorithm_kwargs)
        return replace(self, config=config, labels=plan.labels, arguments=lambda: (padded,))


def sweep_job(config: Config, parts: Parts, plan: Plan, runs_per_batch: Any) -> SweepJob:
    sweep = Sweep(config, parts, runs_per_batch)
    trainer = sweep.trainer
    arguments = split_arguments(trainer, plan.keys, plan.hyperparams, plan.env_params)
    layout = sweep.lay_out(arguments, min(trainer.config.num_updates, CAPACITY))
    program, padded = sweep.program(arguments, layout)
    program.check_fits(f"Run fewer seeds and settings at a time. {SMALLER}")
    return SweepJob(
        trainer=trainer,
        config=trainer.config._with_choices(num_devices=layout.num_devices),
        like=without_padding.eval_shape(program.like, layout),
        labels=plan.labels,
        layout=layout,
        program=program,
        arguments=lambda: (padded,),
        shared=lambda: trainer.length,
    )
