"""Showing a run as it learns: a bar in a terminal, and plain lines in a pipe."""

import contextlib
import math
import sys
import time
from collections import deque
from collections.abc import Mapping

from tqdm import tqdm

from jppo.ppo.config import Config

_PARTS = 20


class Progress(contextlib.AbstractContextManager["Progress"]):
    """Takes each update's metrics. The return shown is over the episodes of the last 5%."""

    def __init__(self, config: Config, *, visible: bool) -> None:
        self._config = config
        self._in_lines = visible and not sys.stderr.isatty()
        self._every = math.ceil(config.num_updates / _PARTS)
        self._recent: deque[tuple[float, int]] = deque(maxlen=self._every)
        self._updates = 0
        self._started = time.perf_counter()
        self.skipped = 0
        self._bar = tqdm(
            total=config.actual_timesteps,
            unit=" steps",
            unit_scale=True,
            dynamic_ncols=True,
            disable=self._in_lines or not visible,
        )

    def update(self, metrics: Mapping[str, float]) -> None:
        self._updates += 1
        self._recent.append((float(metrics["episode_return"]), int(metrics["episodes"])))
        self.skipped += int(metrics["skipped_updates"])
        self._bar.set_postfix_str(f"return {self._recent_return()}", refresh=False)
        self._bar.update(self._config.batch_size)
        is_due = self._updates % self._every == 0 or self._updates == self._config.num_updates
        if self._in_lines and is_due:
            print(
                f"step {self._steps():,} of {self._config.actual_timesteps:,}: "
                f"return {self._recent_return()}",
                flush=True,
            )

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def summary(self) -> str:
        seconds = time.perf_counter() - self._started
        episodes = sum(count for _, count in self._recent)
        return (
            f"Took {self._steps():,} steps in {seconds:.1f} s. Mean return of the {episodes:,} "
            f"episodes that ended in the last 5%: {self._recent_return()}"
        )

    def _steps(self) -> int:
        return self._updates * self._config.batch_size

    def _recent_return(self) -> str:
        ended = [(mean, count) for mean, count in self._recent if count]
        if not ended:
            return "none"
        mean = sum(mean * count for mean, count in ended) / sum(count for _, count in ended)
        return f"{mean:.1f}" if abs(mean) >= 10 else f"{mean:.3g}"
