"""`Handle`: one worker, as the process that asks it sees it."""

import collections
import contextlib
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jppo.hosted.base import LostConnection
from jppo.hosted.tape import nameless_file
from jppo.hosted.workers import messages
from jppo.hosted.workers.forking import HURRIED, Forker
from jppo.hosted.workers.worker import Failed

Request = tuple[str, tuple[Any, ...]]
_PACKAGE = str(Path(__file__).parents[2])


class Fault(Exception):
    """The worker is of no more use. The message goes on from "The worker"."""


class WorkerTraceback(Exception):
    """As the cause of an error, it shows where that was raised in the worker."""


class Handle:
    """Its `requests` are sent one by one, and the first is under way.

    Attributes:
        indices: Those of its environments.
        stalled: The seconds for which it has been seen to make no progress.
        failures: How many times in a row it has failed.
        sound_steps: Its steps since then. Those before it in its tape count as negative.
        has_finished: Whether one of its episodes has ended well since then.
    """

    def __init__(self, forker: Forker, indices: range, files: Sequence[int]) -> None:
        self._forker, self.indices, self._files = forker, indices, files
        self.requests = collections.deque[Request]()
        self.failures = self.sound_steps = self.progress = 0
        self.has_finished = False
        self.start()

    def start(self) -> None:
        self._log = nameless_file()
        self.number, self.line = self._forker.fork([self._log.fileno(), *self._files])

    def ask(self, *requests: Request) -> None:
        """In place of any that are left."""
        self.requests = collections.deque(requests)
        self.send_next()

    def send_next(self) -> None:
        self.stalled = 0.0
        if self.requests:
            with contextlib.suppress(ConnectionError):  # `receive` will find it dead
                self.line.send(self.requests[0])

    def receive(self) -> Any:
        """The answer to the first request. The worker's errors and messages are given here."""
        try:
            answer, said = self.line.recv()
        except (EOFError, ConnectionError):
            raise self.died() from None
        messages.show(said)
        if not isinstance(answer, Failed):
            return answer
        if isinstance(answer.error, LostConnection):
            self.end()
            raise Fault(f"lost its simulator. {answer.error}")
        raise answer.error from WorkerTraceback(f"\n{answer.traceback}")

    def died(self) -> Fault:
        place, code = self._last_words(), self.end()
        if code >= 0:
            return Fault(f"ended with the status {code}.{place}")
        name = next((x.name for x in signal.Signals if x == -code), f"the signal {-code}")
        hint = ", as when the memory runs out" if name == "SIGKILL" else ""
        return Fault(f"was ended by {name}{hint}.{place}")

    def hung(self, limit: float) -> Fault:
        self._forker.show_place(self.number)
        time.sleep(0.1)
        place, _ = self._last_words(), self.end()
        return Fault(f"took more than {limit:.3g} s for one step or reset (env_timeout).{place}")

    def end(self) -> int:
        """End the process, and give its exit code."""
        self.release()
        return self._forker.end([self.number], HURRIED)[0]

    def release(self) -> None:
        self.line.close()
        self._log.close()

    def _last_words(self) -> str:
        """The environment's own lines of the traceback that the worker has left, if any."""
        text = os.pread(self._log.fileno(), 2**16, 0).decode(errors="replace")
        lines = [line for line in text.partition(_PACKAGE)[0].splitlines() if ", line " in line]
        return "".join(f"\n{line}" for line in lines[::-1])
