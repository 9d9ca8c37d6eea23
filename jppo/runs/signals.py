"""Putting off Ctrl-C and SIGTERM until the run is at a point where it can be saved."""

import signal
import threading
from typing import Any


class StopSignals:
    """`number` is that of the signal that has come, or 0. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.number = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            for number in (signal.SIGINT, signal.SIGTERM):
                self._before[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        if self.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number


def leave(number: int) -> BaseException:
    """What the signal would have led to."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
