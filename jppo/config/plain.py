"""Any value of a config as strict JSON, and back."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Unstored:
    """Stands for an object of the class `name`, which JSON could not hold."""

    name: str


def to_plain(value: Any) -> Any:
    """`value` as strict JSON holds it."""
    if isinstance(value, Mapping):
        return {str(name): to_plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(part) for part in value]
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__"):
        return to_plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    name = value.name if isinstance(value, Unstored) else getattr(value, "__name__", None)
    return {"$object": name or type(value).__name__}


def _from_plain(entries: dict[str, Any]) -> Any:
    if entries.keys() == {"$float"}:
        return float(entries["$float"])
    return Unstored(entries["$object"]) if entries.keys() == {"$object"} else entries


def to_json(value: Any) -> str:
    return json.dumps(to_plain(value), indent=2, allow_nan=False) + "\n"


def from_json(text: str | bytes) -> Any:
    return json.loads(text, object_hook=_from_plain)
