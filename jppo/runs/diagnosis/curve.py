"""`Curve`: how a run's return went, and how much of that is noise."""

import math
from dataclasses import dataclass

import numpy as np

# The median size of a second difference of standard normal noise.
_OF_UNIT_NOISE = 0.6745 * math.sqrt(6)


@dataclass(frozen=True)
class Curve:
    """Each of its `points` is the mean return of at least as many episodes as there are envs.

    Fewer would mislead, since short episodes end first. `spans` are the updates that each took.
    """

    points: np.ndarray
    spans: np.ndarray

    @classmethod
    def of(cls, returns: np.ndarray, episodes: np.ndarray, envs: int) -> "Curve | None":
        """None if there are too few points to tell a trend."""
        points, ends, total, count = [], [0], 0.0, 0
        for i, (mean, ended) in enumerate(zip(returns.tolist(), episodes.tolist(), strict=True)):
            if math.isfinite(mean):
                total, count = total + mean * ended, count + ended
            if count >= envs:
                points.append(total / count)
                ends.append(i + 1)
                total, count = 0.0, 0
        return cls(np.array(points), np.diff(ends)) if len(points) >= 3 else None

    @property
    def noise(self) -> float:
        """The standard deviation of a point around the trend."""
        return float(np.median(np.abs(np.diff(self.points, 2)))) / _OF_UNIT_NOISE

    @property
    def window(self) -> int:
        return math.ceil(self.spans.sum() / 10)

    @property
    def smooth(self) -> np.ndarray:
        """Means over a tenth of the run."""
        each = np.repeat(self.points, self.spans)
        return np.convolve(each, np.ones(self.window) / self.window, "valid")

    def at(self, progress: float) -> float:
        return float(np.interp(progress, np.linspace(0, 1, len(self.smooth)), self.smooth))

    @property
    def start(self) -> float:
        return float(min(self.points[:2].mean(), self.smooth[0]))

    @property
    def end(self) -> float:
        return float(self.smooth[-1])

    @property
    def has_risen(self) -> bool:
        return self.end - self.start > 3 * self.noise
