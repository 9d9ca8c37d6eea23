"""The tables that benchmarks fill, and their JSON files.

A row is printed when it is measured. If the environment variable `BENCHMARK_RESULTS` names a
folder, it also replaces the row of its name in the table's file there, with how it was measured.
"""

import contextlib
import dataclasses
import json
import math
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workers import ROOT

VARIABLE = "BENCHMARK_RESULTS"


@dataclasses.dataclass(frozen=True)
class Table:
    """The first `keys` of the `columns`, which " | " separates, name a row.

    A cell is text, None, a number, a list of those, or what `mean`, `median` or `interval` gives.
    `packages` are those whose versions matter, besides JAX.
    """

    name: str
    columns: str
    method: str
    keys: int = 1
    packages: tuple[str, ...] = ()

    def add(self, *cells: Any, versions: dict[str, str] | None = None) -> None:
        """`versions` are those of a peer, which may have an environment of its own."""
        cells = json.loads(json.dumps(cells, default=lambda x: x.tolist()))
        named = zip(self.columns.split(" | "), cells, strict=True)
        print(" | ".join(f"{name}: {shown(x)}" for name, x in named if x is not None), flush=True)
        if folder := os.environ.get(VARIABLE):
            self.save(Path(folder), {"cells": cells} | conditions(self.packages, versions))

    def save(self, folder: Path, row: dict[str, Any]) -> None:
        path, columns = folder / f"{self.name}.json", self.columns.split(" | ")
        before = json.loads(path.read_text("utf-8")) if path.exists() else {}
        kept = before["rows"] if before.get("columns") == columns else []
        rows = {tuple(x["cells"][: self.keys]): x for x in [*kept, row]}
        head = json.dumps({"method": self.method, "columns": columns}, ensure_ascii=False)
        lines = ",\n".join(json.dumps(x, ensure_ascii=False) for x in rows.values())
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{head[:-1]}, "rows": [\n{lines}\n]}}\n', "utf-8")


def mean(samples: Any) -> dict[str, Any]:
    return _summary(np.mean, samples)


def median(samples: Any) -> dict[str, Any]:
    return _summary(np.median, samples)


def ratio(above: Any, below: Any) -> dict[str, Any]:
    """The median of the ratios of neighbouring turns."""
    return median(np.divide(above, below))


def interval(value: float, low: float, high: float) -> dict[str, Any]:
    return {"value": float(value), "low": float(low), "high": float(high)}


def _summary(middle: Any, samples: Any) -> dict[str, Any]:
    each = [float(f"{x:.5g}") for x in np.ravel(samples)]
    return interval(middle(each), np.min(each), np.max(each)) | {"samples": each}


def shown(cell: Any) -> str:
    """Numbers get three digits, or four from 1,000 on. A range follows in brackets.

    >>> shown([interval(-1234.5, -2e5, 0.012345), "text", 999.7])
    '−1,234 (−200,000 to 0.0123), text, 1,000'
    """  # noqa: RUF002
    if cell is None or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, list):
        return ", ".join(map(shown, cell))
    if isinstance(cell, dict):
        value, low, high = (shown(cell[name]) for name in ("value", "low", "high"))
        return value if low == high else f"{value} ({low} to {high})"
    if not math.isfinite(cell):
        return str(cell)
    rounded = float(f"{cell:.{3 if abs(cell) < 1000 else 4}g}")
    text = f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"
    return re.sub("^-", "\N{MINUS SIGN}", text)


def conditions(packages: tuple[str, ...], versions: dict[str, str] | None) -> dict[str, Any]:
    found = {"Python": platform.python_version()}
    for name in ("jax", *packages):
        with contextlib.suppress(metadata.PackageNotFoundError):  # a peer that is left out
            found[name] = metadata.version(name)
    git = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True)
    return {
        "script": sys.modules["__main__"].__spec__.name,
        "arguments": sys.argv[1:],
        "machine": machine(),
        "versions": found | (versions or {}),
        "commit": git.stdout.decode().strip(),
    }


def machine() -> str:
    from jppo.compile.devices import usable_cores

    info = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    name = [*re.findall(r"model name\s*: (.+)", info), platform.processor() or platform.machine()]
    vectors = " with AVX-512" if "avx512f" in info else " with AVX2" * ("avx2" in info)
    return f"{usable_cores()} core{'s' * (usable_cores() > 1)} of {name[0]}{vectors}"
