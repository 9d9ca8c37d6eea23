"""The command line.

A mistake gets one line and the exit status 2, and a run that fails gets one line and 1. A bug, in
jppo or in the user's code, gets a traceback.
"""

import contextlib
import gc
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from jppo.base.errors import InputError
from jppo.cli import distilling, experiments, playing, tools, training
from jppo.cli.parser import parse
from jppo.compile import footprint
from jppo.compile.devices import check_nodes_alike
from jppo.hosted.base import EnvironmentFailure
from jppo.runs import cluster
from jppo.runs.loop import Diverged
from jppo.runs.process import setup
from jppo.runs.writer import StorageFailure

_COMMANDS = {
    "train": training.train,
    "sweep": training.sweep,
    "experiment": experiments.experiment,
    "compare": experiments.compare,
    "tune": experiments.tune,
    "distill": distilling.distill,
    "offline": training.offline,
    "eval": tools.evaluate,
    "play": playing.play,
    "rate": tools.rate,
    "record": tools.record,
    "plot": tools.plot,
    "diagnose": tools.diagnose,
    "track": experiments.track,
    "export": tools.export,
    "import": tools.import_sb3,
    "envs": tools.list_envs,
}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is the command's own
        _spare_the_collector()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run(argv)
    except KeyboardInterrupt as error:
        _show("interrupted")
        if not hasattr(error, "__notes__"):  # a run adds one when all nodes stop together
            cluster.leave_at_once(130)
        return 130
    except Exception as error:
        if (verdict := _explain(error)) is None:
            if jax.distributed.is_initialized():
                traceback.print_exc()
                cluster.leave_at_once(1)
            raise
        message, status = verdict
        _show("error:", message, *getattr(error, "__notes__", ()))
        cluster.leave_at_once(status)
        if status == 2:
            raise SystemExit(2) from None
        return status
    finally:
        _flush()
    return 0


def _spare_the_collector() -> None:
    """Looking for garbage among modules and traced programs takes a tenth of a short run."""
    gc.freeze()
    gc.set_threshold(10_000)


def _run(argv: Sequence[str] | None) -> None:
    args = parse(argv)
    setup()
    by_hand = [getattr(args, name, None) for name in ("coordinator", "num_hosts", "host_index")]
    if getattr(args, "distributed", False) or by_hand != [None] * 3:
        cluster.join(*by_hand)
        check_nodes_alike()
    _COMMANDS[args.command](args)


def _explain(error: Exception) -> tuple[str, int] | None:
    """The line and the exit status for `error`, or None if it is a bug, which gets a traceback."""
    cause = (str(error) or type(error).__name__).splitlines()[0]
    if footprint.is_out_of_memory(error):
        has_advice = footprint.LESS_MEMORY in getattr(error, "__notes__", ())
        return f"Ran out of memory ({cause[:200]}). {footprint.LESS_MEMORY * (not has_advice)}", 1
    if isinstance(error, EnvironmentFailure | Diverged | StorageFailure):
        return str(error), 1
    if isinstance(error, InputError | OSError):
        return str(error), 2
    if cluster.is_lost_contact(error):
        return f"This node has lost contact with another node, which has probably died ({cause})", 1
    return None


def _show(*words: object) -> None:
    with contextlib.suppress(OSError):
        print("jppo:", *(str(word).strip() for word in words), file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _show("warning:", message)


def _flush() -> None:
    """Python would end with the status 120 if it were left with output for a closed pipe."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
