"""A pytree as named NumPy arrays, and those in an Orbax folder."""

import logging
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import numpy as np

from jppo.core.types import PyTree

Arrays = dict[str, np.ndarray]


def name_of(path: tuple[Any, ...]) -> str:
    """Such as `learner.params.value.bias`. A user's keys are escaped, since names become paths."""
    parts = (jax.tree_util.keystr((key,), simple=True) for key in path)
    return ".".join(quote(part, safe="[]'").replace(".", "%2E") for part in parts)


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def to_arrays(tree: PyTree) -> Arrays:
    return {
        name_of(path): np.asarray(jax.random.key_data(x) if _is_key(x) else x)
        for path, x in jax.tree.leaves_with_path(tree)
    }


def from_arrays(arrays: Mapping[str, np.ndarray], like: PyTree, prefix: str = "") -> PyTree:
    """The tree of the shapes and dtypes of `like`, from the arrays under `prefix`."""

    def fill(path: tuple[Any, ...], x: Any) -> Any:
        name = ".".join(filter(None, (prefix, name_of(path))))
        if name not in arrays:
            raise ValueError(f"it has no {name}")
        found = arrays[name]
        if _is_key(x):
            return jax.random.wrap_key_data(found, impl=x.dtype._impl)
        if found.shape != x.shape:
            raise ValueError(f"its {name} has shape {found.shape}, and not {x.shape}")
        return found.astype(x.dtype, copy=False)

    return jax.tree.map_with_path(fill, like)


def write_arrays(folder: Path, arrays: Arrays) -> dict[str, Any]:
    """Returns the index that `read_arrays` needs."""
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(folder.absolute(), {n: x for n, x in arrays.items() if x.size})
    except ValueError as error:  # how TensorStore reports the system's errors
        raise OSError(str(error).partition(" [")[0]) from error
    return {
        name: {"shape": x.shape, "dtype": x.dtype.name, "crc32": checksum(x)}
        for name, x in arrays.items()
    }


def read_arrays(folder: Path, index: Mapping[str, Any]) -> Arrays:
    with _checkpointer() as checkpointer:
        stored = checkpointer.restore(folder.absolute())
    arrays = {}
    for name, entry in index.items():
        if 0 in entry["shape"]:  # Orbax refuses these
            arrays[name] = np.zeros(entry["shape"], entry["dtype"])
            continue
        arrays[name] = np.asarray(stored[name], entry["dtype"]).reshape(entry["shape"])
        if checksum(arrays[name]) != entry["crc32"]:
            raise ValueError(f"{name} does not match its checksum")
    return arrays


def checksum(x: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8))


def _checkpointer() -> Any:
    """One that waits for no other host, since only the first one writes."""
    import orbax.checkpoint as ocp  # slow to import

    logging.getLogger("absl").addFilter(_is_news)
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _is_news(record: logging.LogRecord) -> bool:
    return "skipping cross-host" not in str(record.msg).lower()
