"""How long a worker may take before it counts as hung."""

# By default a step may take this many seconds, or this many times the slowest so far.
_LEAST_SECONDS, _TIMES_THE_SLOWEST = 120.0, 50
# For making the environments, and for a reset or a step before any is known to be quick.
_SECONDS_TO_START = 1800.0
_TICK, _CALLS_IN_A_TRIAL = 0.25, 6


class Patience:
    """`timeout` is the user's limit for one environment's step, or None.

    The default limit doubles each time that it ends a worker, in case that was only slow.

    Attributes:
        tick: The seconds between two looks at the workers.
    """

    def __init__(self, timeout: float | None) -> None:
        self._timeout, self.tick = timeout, min(_TICK, (timeout or _LEAST_SECONDS) / 4)
        self._least, self._slowest, self._has_stepped = _LEAST_SECONDS, 0.0, False

    def limit(self, method: str, envs: int) -> float:
        """For a request of that `method`, or for each step of it, in a worker with these `envs`."""
        if method == "take" and self._timeout is not None:
            return self._timeout * envs
        if method == "time" and self._timeout is not None:
            return self._timeout * _CALLS_IN_A_TRIAL + 1
        least = self._least if method == "take" and self._has_stepped else _SECONDS_TO_START
        return max(least, _TIMES_THE_SLOWEST * self._slowest, (self._timeout or 0) * envs)

    def note(self, method: str, seconds: float) -> None:
        """A request or one of its steps has ended well."""
        if method in ("reset", "take"):
            self._slowest = max(self._slowest, seconds)
            self._has_stepped |= method == "take"

    def note_kill(self, method: str) -> None:
        if method == "take":
            self._least = min(2 * self._least, _SECONDS_TO_START)
