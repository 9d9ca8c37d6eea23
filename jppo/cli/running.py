"""Running a command whose options have been read, and ending it if it fails."""

import pkgutil
import traceback
import warnings
from argparse import Namespace
from typing import Any

import jax

from jppo.base.errors import InputError
from jppo.cli import show
from jppo.compile import footprint
from jppo.compile.devices import check_nodes_alike
from jppo.hosted.base import EnvironmentFailure
from jppo.runs import cluster
from jppo.runs.loop import Diverged
from jppo.runs.process import setup
from jppo.runs.writer import StorageFailure

# Each is imported only when it is the command.
_COMMANDS = {
    "train": "training:train",
    "sweep": "training:sweep",
    "experiment": "experiments:experiment",
    "compare": "experiments:compare",
    "tune": "experiments:tune",
    "distill": "distilling:distill",
    "offline": "training:offline",
    "eval": "tools:evaluate",
    "play": "playing:play",
    "rate": "tools:rate",
    "record": "tools:record",
    "plot": "tools:plot",
    "diagnose": "tools:diagnose",
    "track": "experiments:track",
    "export": "tools:export",
    "import": "tools:import_sb3",
    "envs": "tools:list_envs",
}


def run(args: Namespace) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run(args)
    except KeyboardInterrupt as error:
        show("interrupted")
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
        show("error:", message, *getattr(error, "__notes__", ()))
        cluster.leave_at_once(status)
        if status == 2:
            raise SystemExit(2) from None
        return status
    return 0


def _run(args: Namespace) -> None:
    command = pkgutil.resolve_name(f"jppo.cli.{_COMMANDS[args.command]}")
    setup()
    by_hand = [getattr(args, name, None) for name in ("coordinator", "num_hosts", "host_index")]
    if getattr(args, "distributed", False) or by_hand != [None] * 3:
        cluster.join(*by_hand)
        check_nodes_alike()
    command(args)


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


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    show("warning:", message)
