"""The command line.

A mistake gets one line and the exit status 2, and a run that fails gets one line and 1. A bug, in
jppo or in the user's code, gets a traceback.
"""

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Iterator, Sequence

from jppo.base.errors import InputError
from jppo.cli.parser import parse


def main(argv: Sequence[str] | None = None) -> int:
    """The options are read before JAX is imported, so help and a mistyped one need no wait."""
    try:
        args = parse(argv)
        with _as_own_process() if argv is None else contextlib.nullcontext():
            from jppo.cli.running import run
        return run(args)
    except InputError as error:
        show("error:", error)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        show("interrupted")
        return 130
    finally:
        _flush()


@contextlib.contextmanager
def _as_own_process() -> Iterator[None]:
    """Around the imports: settings that shorten a small run, and would be rude in a library.

    They save looking for garbage among modules and traced programs, and writing a traceback into
    each operation.
    """
    gc.disable()
    yield
    import jax

    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()
    atexit.register(gc.freeze)
    if "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
        jax.config.update("jax_traceback_in_locations_limit", 0)


def show(*words: object) -> None:
    with contextlib.suppress(OSError):
        print("jppo:", *(str(word).strip() for word in words), file=sys.stderr)


def _flush() -> None:
    """Python would end with the status 120 if it were left with output for a closed pipe."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
