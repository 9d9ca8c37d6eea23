"""A pytree as named NumPy arrays, and those in an Orbax folder."""

import logging
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import numpy as np

from jppo.core.keys import is_typed_key
from jppo.core.types import PyTree

Arrays = dict[str, np.ndarray]


def name_of(path: tuple[Any, ...]) -> str:
    """Such as `learner.params.value.bias`."""
    return ".".join(escape(jax.tree_util.keystr((key,), simple=True)) for key in path)


def escape(key: str) -> str:
    """A user's key as a part of a name, which becomes a path."""
    return quote(key, safe="[]'").replace(".", "%2E")


def to_arrays(tree: PyTree) -> Arrays:
    return {
        name_of(path): np.asarray(jax.random.key_data(x) if is_typed_key(x) else x)
        for path, x in jax.tree.leaves_with_path(tree)
    }


def from_arrays(arrays: Mapping[str, np.ndarray], like: PyTree, prefix: str = "") -> PyTree:
    """The tree of the shapes and dtypes of `like`, from the arrays under `prefix`."""

    def fill(path: tuple[Any, ...], x: Any) -> Any:
        name = ".".join(filter(None, (prefix, name_of(path))))
        if name not in arrays:
            raise ValueError(f"it has no {name}")
        found = arrays[name]
        if is_typed_key(x):
            return jax.random.wrap_key_data(jax.numpy.asarray(found), impl=x.dtype._impl)
        if found.shape != x.shape:
            raise ValueError(f"its {name} has shape {found.shape}, and not {x.shape}")
        return found.astype(x.dtype, copy=False)

    return jax.tree.map_with_path(fill, like)


def write_arrays(folder: Path, arrays: Arrays) -> dict[str, Any]:
    """Returns what `read_arrays` needs: each file's checksum, and the arrays that Orbax refuses."""
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(folder.absolute(), {n: x for n, x in arrays.items() if x.size})
    except ValueError as error:  # how TensorStore reports the system's errors
        raise OSError(str(error).partition(" [")[0]) from error
    for marker in folder.glob("commit_success.txt"):  # it names the folder, and runs get shared
        marker.write_bytes(b"")
    written = sorted(path for path in folder.rglob("*") if path.is_file())
    return {
        "crc32": {path.relative_to(folder).as_posix(): _checksum(path) for path in written},
        "empty": {n: [x.shape, x.dtype.name] for n, x in arrays.items() if not x.size},
    }


def read_arrays(folder: Path, index: Mapping[str, Any]) -> Arrays:
    for name, checksum in index["crc32"].items():
        if _checksum(folder / name) != checksum:
            raise ValueError(f"{name} does not match its checksum")
    with _checkpointer() as checkpointer:
        stored = checkpointer.restore(folder.absolute())
    empty = {name: np.zeros(*like) for name, like in index["empty"].items()}
    return {name: np.asarray(x) for name, x in stored.items()} | empty


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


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
