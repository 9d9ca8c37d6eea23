"""Writing files so that a crash leaves either the old one or the new one, and JSON of any value."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

# The format of a run's record and of its checkpoints. `docs/runs.md` describes it.
FORMAT = 1
_PACKAGES = ("jppo", "jax", "jaxlib", "flax", "optax", "numpy", "orbax-checkpoint", "gymnax")
_SUITES = ("gymnasium", "brax", "playground", "jumanji", "pgx", "navix", "craftax", "envpool")


class NewerFormat(ValueError):
    """A later release wrote this."""


def check_format(found: int, path: Path) -> None:
    if found > FORMAT:
        raise NewerFormat(
            f"{path} has format {found}, from a newer jppo. This one reads up to format {FORMAT}. "
            "Upgrade jppo."
        )


def versions() -> dict[str, str]:
    """Those of the installed packages that can bear on a result."""
    found = {}
    for name in (*_PACKAGES, *_SUITES):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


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


def read_json(path: Path) -> Any:
    return from_json(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, to_json(value).encode())


def write_bytes(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def rename(old: Path, new: Path) -> None:
    """Atomically, and so that it outlasts a power cut."""
    old.replace(new)
    if hasattr(os, "O_DIRECTORY"):
        folder = os.open(new.parent, os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
