"""A worker's warnings and log records, which the main process shows as it would show its own."""

import logging
import logging.handlers
import warnings
from typing import Any

# What the `warnings` module has shown already.
_SHOWN: dict[Any, Any] = {}


def log_levels() -> dict[str, int]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {name: x.level for name, x in loggers.items() if isinstance(x, logging.Logger)}


class Outbox(logging.handlers.QueueHandler):
    """In a worker, it takes the place of the handlers that the user's script has set up."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)
        self.messages = list[Any]()
        logging.root.handlers[:] = [self]
        warnings.showwarning = self._warn  # type: ignore[assignment]

    def set_levels(self, levels: dict[str, int]) -> None:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)

    def enqueue(self, record: logging.LogRecord) -> None:
        logger: Any = logging.getLogger(record.name)
        while logger.parent is not None and not logger.handlers:
            logger = logger.parent
        plain = {k: x for k, x in vars(record).items() if isinstance(x, str | int | float | None)}
        # Handlers that a module sets up at its import exist here too, and have had the record.
        self.messages.append((plain, logger.parent is not None))

    def _warn(self, message: Any, kind: type[Warning], file: str, line: int, *_: Any) -> None:
        known = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        self.messages.append((str(message), known, file, line))


def show(messages: list[Any]) -> None:
    for message in messages:
        match message:
            case (dict(fields), True):
                if logging.root.handlers:
                    logging.root.handle(logging.makeLogRecord(fields))
            case (dict(fields), False):
                logging.getLogger(fields["name"]).handle(logging.makeLogRecord(fields))
            case (text, kind, file, line):
                warnings.warn_explicit(text, kind, file, line, registry=_SHOWN)
