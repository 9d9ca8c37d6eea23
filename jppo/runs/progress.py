"""Showing a run as it learns: a bar in a terminal or a notebook, and plain lines in a pipe."""

import contextlib
import math
import sys
import time
import warnings
from typing import Any

import numpy as np
from tqdm import tqdm

from jppo.evaluation.results import sides_of
from jppo.runs import cluster
from jppo.runs.history import MetricHistory
from jppo.runs.jobs.base import Job
from jppo.sweeps.labels import runs_by_setting

_PARTS = 20
_SECONDS_BETWEEN_LINES = 60


def say(*lines: str) -> None:
    """Print on the first node. A closed pipe or terminal is no reason for a run to end."""
    if cluster.is_first():
        with contextlib.suppress(OSError):
            print(*lines, sep="\n", flush=True)


class Progress:
    """The return shown is over the episodes of the last 5% of the run, or else the last known.

    In a sweep every run counts alike, and settings are shown as a range, never as one mean.
    Rivals are shown side by side.
    """

    def __init__(self, job: Job, *, visible: bool) -> None:
        self._job, self._visible = job, visible
        self._total, self._steps_each = job.config.num_updates, job.steps_per_update
        self.window = math.ceil(self._total / _PARTS)
        self._bar: Any = None
        self._settings = runs_by_setting(job.labels or [{}])
        # What is shown before each return, and how the name of its metric ends.
        self._sides = [(f"{x} ", f"/{x}") for x, _ in sides_of(job.model.env)] or [("", "")]

    def say(self, *lines: str) -> None:
        if self._visible:
            say(*lines)

    def introduce(self, overview: list[str], resumed_after: int | None) -> None:
        self.say(*overview)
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
        if restarts := int(np.sum(history.columns().get("env_restarts", 0))):
            text += f" Environments were restarted {restarts:,} times."
        if "episodes" not in history.columns(0):
            return text
        if rates := self._rates(history):
            return f"{text} In the last evaluation, from all seats: {rates}"
        returns = self._returns(history)
        if dropped := int(history.columns(self.window).get("dropped_episodes", np.zeros(1)).sum()):
            returns += f" ({dropped:,} more blew up, and count against it)"
        if not (episodes := int(history.columns(self.window)["episodes"].sum())):
            return f"{text} No episode ended in the last 5%. The last known return: {returns}"
        if self._job.labels:
            return f"{text} Mean return in the last 5%, with each run counted alike: {returns}"
        ended = f"{episodes:,} episode{'s' * (episodes > 1)}"
        return f"{text} Mean return of the {ended} that ended in the last 5%: {returns}"

    def _news(self, history: MetricHistory) -> str:
        columns, parts = history.columns(), []
        if self._job.model.env.in_turns:
            return self._rates(history) or "not evaluated yet"
        if "episodes" in columns:
            parts.append(f"return {self._returns(history)}")
            for name, _ in self._job.model.costs:
                parts += [f"{name} {x}" for x in self._latest(history, f"episode_{name}")]
        else:
            losses = (name for name in columns if name.endswith("loss"))
            parts += [f"{name} {_short(columns[name][-1])}" for name in losses]
        if "eval_return" in columns:
            sides = (
                (side, self._latest(history, f"eval_return{end}")) for side, end in self._sides
            )
            parts += [f"evaluation {side}{x}" for side, found in sides for x in found]
        return ", ".join(parts)

    def _returns(self, history: MetricHistory) -> str:
        return ", ".join(
            side + self._by_setting(history.recent(f"episode_return{end}", self.window))
            for side, end in self._sides
        )

    def _rates(self, history: MetricHistory) -> str:
        """Those of a game's last evaluation, with its return, or nothing."""
        if "eval_score" not in history.columns(0):
            return ""
        names = ("win_rate", "draw_rate", "loss_rate", "return")
        latest = ((name.replace("_", " "), self._latest(history, f"eval_{name}")) for name in names)
        return ", ".join(f"{name} {x}" for name, found in latest for x in found)

    def _latest(self, history: MetricHistory, metric: str) -> list[str]:
        """The last value that a metric had, if any."""
        rows = history.by_run().get(metric, np.zeros((0, 1)))
        return [self._by_setting(row) for row in rows[~np.isnan(rows).all(axis=1)][-1:]]

    def _by_setting(self, values: np.ndarray) -> str:
        """The mean of each run's value, or the range of such means over the settings."""
        known = (values[runs][~np.isnan(values[runs])] for runs in self._settings.values())
        means = [x.mean() for x in known if len(x)] or [math.nan]
        if len(self._settings) == 1 or math.isnan(means[0]):
            return _short(means[0])
        return f"{_short(min(means))} to {_short(max(means))} over {len(means):,} settings"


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
