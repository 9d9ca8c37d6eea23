"""Showing a run as it learns: a bar in a terminal or a notebook, and plain lines in a pipe."""

import math
import sys
import time
import warnings
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jppo.runs.history import MetricHistory
from jppo.runs.jobs.base import Job

_PARTS = 20
_SECONDS_BETWEEN_LINES = 60


class Progress:
    """The return shown is over the episodes of the last 5% of the run."""

    def __init__(self, job: Job, *, visible: bool) -> None:
        self._job, self._visible = job, visible
        self._total, self._steps_each = job.config.num_updates, job.steps_per_update
        self.window = math.ceil(self._total / _PARTS)
        self._bar: Any = None

    def say(self, *lines: str) -> None:
        if self._visible:
            print(*lines, sep="\n", flush=True)

    def introduce(self, resumed_after: int | None) -> None:
        job, kind = self._job, jax.devices()[0].device_kind
        self.say(f"{job.model.env.name} on {job.num_devices} x {kind}", *job.describe())
        if resumed_after is not None:
            step = resumed_after * self._steps_each
            self.say(f"Going on from step {step:,}." if step else "No checkpoint yet: starting.")

    def begin(self, updates: int) -> None:
        """Start the clock, with `updates` done."""
        self._first = self._updates = updates
        self._started = self._last_line = time.perf_counter()
        if self._visible and (_in_notebook() or sys.stderr.isatty()):
            self._bar = _bar_class()(
                total=self._total * self._steps_each,
                initial=updates * self._steps_each,
                unit=" steps",
                unit_scale=True,
                dynamic_ncols=True,
            )

    def show(self, updates: int, history: MetricHistory) -> None:
        before, self._updates, now = self._updates, updates, time.perf_counter()
        if self._bar is not None:
            self._bar.set_postfix_str(self._news(history), refresh=False)
            self._bar.update((updates - before) * self._steps_each)
        elif (
            updates // self.window > before // self.window
            or updates == self._total
            or now - self._last_line > _SECONDS_BETWEEN_LINES
        ):
            self._last_line, news = now, self._news(history)
            if rate := (updates - self._first) / (now - self._started):
                left = tqdm.format_interval((self._total - updates) / rate)
                news += f", {rate * self._steps_each:,.0f} steps/s, {left} left"
            self.say(
                f"step {updates * self._steps_each:,} of {self._total * self._steps_each:,}: {news}"
            )

    def end(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def summary(self, history: MetricHistory) -> str:
        steps, seconds = self._updates * self._steps_each, time.perf_counter() - self._started
        text = f"Reached step {steps:,} after {seconds:.1f} s."
        if "episodes" not in history.columns(0):
            return text
        mean, episodes = history.recent_return(self.window)
        return (
            f"{text} Mean return of the {episodes:,} episodes that ended in the last 5%: "
            f"{_short(mean)}"
        )

    def _news(self, history: MetricHistory) -> str:
        columns, parts = history.columns(), []
        if "episodes" in columns:
            parts.append(f"return {_short(history.recent_return(self.window)[0])}")
        else:
            losses = (name for name in columns if name.endswith("loss"))
            parts += [f"{name} {_short(columns[name][-1])}" for name in losses]
        if "eval_return" in columns:
            means = columns["eval_return"].reshape(len(columns["eval_return"]), -1).mean(axis=1)
            parts += [f"evaluation {_short(mean)}" for mean in means[~np.isnan(means)][-1:]]
        return ", ".join(parts)


def _short(x: float) -> str:
    return "none" if math.isnan(x) else f"{x:.1f}" if abs(x) >= 10 else f"{x:.3g}"


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _bar_class() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # without ipywidgets it warns, and then draws in text
        from tqdm import auto

    return auto.tqdm
