"""Numbers, text and arrays as a description holds them."""

import enum
import os
import re
import time
import zlib
from typing import Any

import jax
import numpy as np

from jppo.describing.code import digest
from jppo.math.randomness import is_typed_key

SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice)
# Of a larger array, only about this many elements are read.
_MOST_NUMBERS = 2**21


def label(key: Any) -> str:
    """Text for a key that holds no address."""
    if isinstance(key, tuple | frozenset):
        labels = list(map(label, key))
        return f"({', '.join(labels if isinstance(key, tuple) else sorted(labels))})"
    if isinstance(key, enum.Enum):
        return key.name
    is_plain = isinstance(key, (*SCALARS, np.generic))
    return repr(key) if is_plain else getattr(key, "__name__", type(key).__name__)


def of_scalar(x: Any) -> str:
    if isinstance(x, os.PathLike | str):
        text = os.fspath(x)
        return f"#{digest(os.path.basename(text) if os.path.isabs(text) else text)}"
    if isinstance(x, bytes):
        return f"#{digest(x)}"
    return f"{x:.12g}" if isinstance(x, float) else repr(x)


def is_passing(path: str, x: Any) -> bool:
    """Whether `x` tells of when or where this process runs."""
    now = time.time()
    if isinstance(x, int | float):
        return now - 86_400 < x <= now or (x == os.getpid() and "pid" in path)
    if not isinstance(x, os.PathLike | str):
        return False
    if os.path.isabs(text := os.fspath(x)) and not os.path.isfile(text):
        return True
    today = time.strftime("%Y[-_.]?%m[-_.]?%d")
    return bool(re.search(rf"(?<!\d)({today}|{now // 1e5:.0f}\d{{5}}|{os.getpid():03}\b)", text))


def of_array(x: Any) -> Any:
    """Floats become three sums, which are `alike` in spite of another machine's rounding."""
    x = np.asarray(jax.random.key_data(x) if is_typed_key(x) else x)
    if x.dtype.kind == "O":
        return str(x.shape)
    is_float = jax.numpy.issubdtype(x.dtype, np.floating)
    if not x.shape:
        return f"{float(x):.6g}" if is_float else of_scalar(x.item())
    numbers = x.ravel()[:: 2 * (x.size // _MOST_NUMBERS) + 1]
    if not is_float:
        return f"#{digest((x.shape, zlib.crc32(numbers.tobytes())))}"
    numbers = np.arcsinh(np.nan_to_num(numbers.astype(float), nan=1e300))
    total = np.sum(numbers * np.exp(1j * (np.arange(len(numbers)) ** 2 % 1_000_003)))
    sums = np.sqrt(np.sum(numbers**2)), total.real, total.imag
    return {"shape": list(x.shape), "sums": [float(f"{x:.9g}") for x in sums]}


def alike(one: Any, other: Any) -> bool:
    """Whether two of `Entries.values` stand for the same."""
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return bool(one == other)
    close = np.allclose(one["sums"], other["sums"], 0, 1e-6 * one["sums"][0])
    return close and one["shape"] == other["shape"]
