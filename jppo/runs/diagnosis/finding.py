"""`Finding`: one cause, its evidence and its remedy."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What `diagnose` has found. `print` shows it as a few sentences.

    Attributes:
        name: Its kind, such as `learning_rate_too_high`.
        message: What was seen, in words and numbers.
        evidence: Those numbers, by name.
        field: The field of the config to change.
        value: The value to try, as in `config.replace(**{finding.field: finding.value})`.
        run: In a sweep, the index of the run.
    """

    name: str
    message: str
    evidence: dict[str, float]
    field: str
    value: Any
    run: int | None = None

    def __str__(self) -> str:
        who = "" if self.run is None else f"Run {self.run}: "
        return f"{who}{self.message} Try {self.field}={self.value!r}."
