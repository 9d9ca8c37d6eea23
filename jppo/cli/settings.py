"""From a sweep's `--vary` options to its settings."""

import math
from collections.abc import Sequence
from typing import Any

from jppo.sweeps.plans import Setting, grid, random_search


def read_settings(varied: Sequence[str], samples: int | None, seed: int) -> list[Setting]:
    values = {}
    for text in varied:
        name, _, spec = text.partition("=")
        name = name.strip().replace("-", "_")
        if name in values:
            raise ValueError(f"--vary names {name} twice. Give all its values in one list.")
        if ":" in spec and samples is None:
            raise ValueError(f"--vary {text} is a range, which needs --samples N.")
        try:
            values[name] = _range(spec) if ":" in spec else [float(x) for x in spec.split(",")]
        except ValueError:
            raise ValueError(
                f"--vary takes NAME=A,B,... or NAME=LOW:HIGH[:log] with LOW below HIGH (and above "
                f"0 for log); got {text!r}."
            ) from None
    if samples is not None and not values:
        raise ValueError("--samples needs something to --vary.")
    return grid(values) if samples is None else random_search(values, samples, seed=seed)


def _range(spec: str) -> Any:
    from scipy import stats  # slow to import

    is_log = spec.endswith(":log")
    low, high = map(float, spec.removesuffix(":log").split(":"))
    if not (0 if is_log else -math.inf) < low < high < math.inf:
        raise ValueError(spec)
    return stats.loguniform(low, high) if is_log else stats.uniform(low, high - low)
