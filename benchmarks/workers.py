"""Trainers in processes of their own, since peers need other packages."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
REJAX_PYTHON = str(ROOT / ".venv-rejax/bin/python")
BRAX_PYTHON = str(ROOT / ".venv-brax/bin/python")
TIANSHOU_PYTHON = str(ROOT / ".venv-tianshou/bin/python")

# A function that does one run, and facts about it. If it returns a float, those are its seconds.
Prepared = tuple[Callable[[], object], dict[str, Any]]


class Worker(contextlib.AbstractContextManager):
    """`python -m MODULE NAME ARGUMENT`, run in the checkout `root`. It prepares, then waits."""

    def __init__(
        self, python: str, module: str, name: str, argument: Any, root: Path = ROOT
    ) -> None:
        if not Path(python).exists():
            sys.exit(f"{python} is missing. Run `make benchmark-setup`, or leave the peers out.")
        self.name = name
        self._process = subprocess.Popen(
            [python, "-m", f"benchmarks.{module}", name, json.dumps(argument)],
            cwd=root,
            env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},  # two share one GPU
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.facts = self._reply()

    def seconds(self) -> float:
        """Time one run."""
        print(file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        line = self._process.stdout.readline()
        if not line:
            raise ChildProcessError(
                f"{self.name} ended with status {self._process.wait()}; see above."
            )
        return json.loads(line)

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def serve(preparers: dict[str, Callable[[Any], Prepared]]) -> None:
    """A worker's side: print the facts, and then for each line read, the seconds of one run."""
    name, argument = sys.argv[1:]
    replies, sys.stdout = sys.stdout, sys.stderr  # whatever a library prints is no reply
    run, facts = preparers[name](json.loads(argument))
    print(json.dumps(facts), file=replies, flush=True)
    for _ in sys.stdin:
        print(json.dumps(timed(run)), file=replies, flush=True)


def timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    own = run()
    return own if isinstance(own, float) else time.perf_counter() - start
