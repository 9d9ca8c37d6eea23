"""The command line. A mistake gets one line and the exit status 2, and a run that fails gets 1."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

from jppo.cli import tools, training
from jppo.cli.parser import parse
from jppo.envs.host.vector import EnvironmentFailure
from jppo.runs import hosts
from jppo.runs.loop import Diverged
from jppo.runs.process import run_inline, setup
from jppo.runs.writer import StorageFailure

_COMMANDS = {
    "train": training.train,
    "sweep": training.sweep,
    "offline": training.offline,
    "eval": tools.evaluate,
    "record": tools.record,
    "plot": tools.plot,
    "export": tools.export,
    "envs": tools.list_envs,
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse(argv)
        setup()
        run_inline()
        by_hand = [getattr(args, name, None) for name in ("coordinator", "num_hosts", "host_index")]
        if getattr(args, "distributed", False) or by_hand != [None] * 3:
            hosts.join(*by_hand)
        with warnings.catch_warnings(), hosts.leaving_on_failure():
            warnings.showwarning = _show_warning
            _COMMANDS[args.command](args)
    except (EnvironmentFailure, Diverged, StorageFailure) as error:
        _show_error(error)
        return 1
    except (ValueError, OSError) as error:
        _show_error(error)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print("jppo: interrupted", file=sys.stderr)
        return 130
    return 0


def _show_error(error: Exception) -> None:
    print("jppo: error:", error, *getattr(error, "__notes__", ()), file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"jppo: warning: {message}", file=sys.stderr)
