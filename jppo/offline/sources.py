"""Reading and writing datasets. Sizes come from headers first, and no file can run code."""

import contextlib
import json
import math
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jppo import migrations
from jppo.base.errors import InputError
from jppo.base.paths import local_path
from jppo.compile import footprint
from jppo.compile.devices import are_cpus
from jppo.envs import spaces
from jppo.envs.base import Env
from jppo.hosted.make import env_of
from jppo.offline import minari
from jppo.offline.columns import flatten, from_table, infer_spaces, to_columns, under_standard_names
from jppo.offline.dataset import Dataset, Spaces
from jppo.offline.episodes import (
    refuse_hidden_time_limits,
    says_nothing_of_episodes,
    tells_time_limits,
)
from jppo.offline.hdf5 import dtype_of, open_hdf5
from jppo.offline.naming import Columns, describes_steps, is_column, root_of

# The entry of an .npz file in which `save_dataset` keeps its format and the spaces, as JSON.
_ABOUT = "jppo"


class RawData(NamedTuple):
    """Columns, and any spaces stated with them. Those from jppo or Minari have exact episodes."""

    columns: Columns
    spaces: Spaces | None = None
    is_exact: bool = False


def load_dataset(
    source: Any, *, env: Any = None, env_kwargs: Any = None, clip_actions: bool = False
) -> Dataset:
    """Check logged steps, and bring them into one layout.

    The columns have D4RL's names: `observations`, `actions`, `rewards`, `terminals`, and optionally
    `timeouts` and `next_observations`. A dict observation is `observations/KEY`. The usual other
    names, such as `obs` and `truncations`, work too. Any other column goes to `extras`.

    - `dones` without `terminals` are terminations, except where `timeouts` is set. Episodes also
      end where `is_last`, `is_first`, `episode_starts` or `episode_id` say so, and wherever a row
      does not start from the next observation of the row before. An unfinished one is truncated.
    - Without `next_observations`, the last row of a truncated episode serves only as a final
      observation, as does that of every episode in RLDS's layout. One episode may give its final
      observation as one more row of `observations`.
    - Without spaces, non-negative integer actions are discrete, and others are a Box from -1 to 1,
      or wider if the data is. Give `env` if the data might lack some actions.
    - Reading runs no code, unpickles nothing, downloads nothing, and follows no link in an HDF5
      file. It needs three times the size of the arrays in memory. HDF5 and Minari need the extra
      `offline`.

    Args:
        source: A mapping of arrays, an .npz or HDF5 file of those, a local Minari dataset (its id,
            its folder or the object), a `Dataset`, or a list of these, such as one of episodes.
        env: An environment or its name, for the spaces. Without one they are those that the
            source states, or else are read off the data.
        clip_actions: Clip Box actions to their bounds, however far outside they are. Otherwise only
            those within 5% of the range are.
    """
    is_list = isinstance(source, list | tuple)
    if not (entries := list(source) if is_list else [source]):
        raise InputError("The list of datasets is empty.")
    tables, stated, exact, parts = [], [], [], []
    for i, entry in enumerate(entries):
        with _naming(i, entry, is_list):
            found = _read(entry)
            tables.append(under_standard_names(found.columns))
            stated.append(found.spaces)
            exact.append(found.is_exact)
            if found.is_exact and found.spaces is None and env is None:
                raise InputError(
                    f"The Minari dataset {entry} states no spaces, and jppo never makes an "
                    "environment that a file names. Name it yourself, with env= or --env."
                )
    known = None if env is None else _spaces_of(env, env_kwargs or {}, tables[0])
    known = known or next(filter(None, stated), None) or infer_spaces(tables)
    for i, (entry, table) in enumerate(zip(entries, tables, strict=True)):
        with _naming(i, entry, is_list):
            parts.append(from_table(table, known, clip_actions=clip_actions, is_exact=exact[i]))
            if odd := parts[i].extras.keys() ^ parts[0].extras.keys():
                raise InputError(f"It differs from the first in having a column {min(odd)!r}.")
    dataset = jax.tree.map_with_path(_concatenate, *parts) if len(parts) > 1 else parts[0]
    if not len(dataset):
        raise InputError(
            "No row of the data has a next observation: there is no column 'next_observations', "
            "and every row is cut off by a timeout or the data's end."
        )
    if not all(map(tells_time_limits, tables)):
        refuse_hidden_time_limits(dataset)
    if not (is_list or exact[0]) and says_nothing_of_episodes(tables[0]):
        warnings.warn(
            "Nothing in the data ends an episode, so all of it is taken as one. If there are more, "
            "mark their last rows in a column 'timeouts', or give a list of episodes.",
            stacklevel=2,
        )
    return dataset


@contextlib.contextmanager
def _naming(index: int, entry: Any, is_list: bool) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not is_list:
            raise
        path = f" ({entry})" if isinstance(entry, str | os.PathLike) else ""
        raise InputError(f"Entry {index} of the list{path}: {error}") from error


def _concatenate(path: Any, *columns: np.ndarray) -> np.ndarray:
    """Text is stored as bytes, so its rows may differ in length, and are padded with zeros."""
    if all(x.dtype == np.uint8 and x.ndim > 1 for x in columns):
        width = max(x.shape[-1] for x in columns)
        pads = ([(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])] for x in columns)
        columns = tuple(np.pad(x, p) if p[-1][1] else x for x, p in zip(columns, pads, strict=True))
    if len(shapes := {x.shape[1:] for x in columns}) > 1:
        raise InputError(f"The rows of the column {path[-1].key!r} differ in shape: {shapes}.")
    return np.concatenate(columns)


def save_dataset(dataset: Dataset, path: str | os.PathLike[str]) -> None:
    """Write `dataset` with its spaces as a new .npz file, under D4RL's names."""
    path = local_path(path, "path")
    about = json.dumps({"format": migrations.FORMAT, "spaces": dataset.spaces.to_plain()})
    with path.open("xb") as file:
        try:
            with zipfile.ZipFile(file, "w") as archive:
                for name, column in (to_columns(dataset) | {_ABOUT: np.array(about)}).items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, column, allow_pickle=False)
        except BaseException:
            path.unlink()
            raise


def _spaces_of(env: Any, kwargs: Mapping[str, Any], columns: Columns) -> Spaces:
    """Those of `env`, with a mask if the `columns` have one, and with lists as long as theirs."""
    seen = {k.partition("/")[2]: x for k, x in columns.items() if root_of(k) == "observations"}
    has_mask = any(name.startswith(spaces.ACTION_MASK) for name in seen)
    lists = {
        name.rpartition("/")[0]: math.prod(x.shape[1:])
        for name, x in seen.items()
        if name.rpartition("/")[2] == spaces.IS_ITEM
    }
    # Data that lacks a list is then refused for the columns that it lacks.
    env = env_of(env, kwargs, read_masks=has_mask, max_items=lists or 1)
    require_one_agent(env)
    return Spaces(env.observation_space, env.action_space)


def require_one_agent(env: Env) -> None:
    if env.team or env.in_turns:
        raise InputError(f"A dataset holds the steps of one agent, but {env.name} has several.")


def _read(source: Any) -> RawData:
    if isinstance(source, Dataset):
        return RawData(to_columns(source), source.spaces, is_exact=True)
    if hasattr(source, "iterate_episodes"):
        return _read_minari(source)
    if isinstance(source, Mapping):
        return RawData(flatten(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"A dataset is a mapping of arrays, a path or a Minari id; got {source!r}."
        )
    path = local_path(source, "A dataset")
    try:
        if path.is_file():
            return _read_file(path)
        return _read_minari(minari.open_folder(minari.find_folder(path)))
    except (InputError, PermissionError):
        raise
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _read_file(path: Path) -> RawData:
    with path.open("rb") as file:
        magic = file.read(4)
    if not magic:
        raise InputError(f"{path} is empty.")
    if magic[:2] == b"PK":
        return _read_npz(path)
    if magic != b"\x89HDF" and path.suffix not in (".h5", ".hdf5"):
        raise InputError(f"{path} is neither an .npz nor an HDF5 file.")
    return _read_hdf5(path)


def _check_fits(source: object, headers: Iterable[tuple[tuple[int, ...], np.dtype]]) -> None:
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers)
    # The file's arrays and the dataset made of them, and on a CPU also the copy that JAX takes.
    needed = size * (3 if are_cpus() else 2)
    if (memory := footprint.main_memory_bytes()) is not None and needed > memory:
        raise InputError(
            f"{source} holds {size / 1e9:,.1f} GB, and loading it takes about "
            f"{needed / 1e9:,.1f} GB, but there are {memory / 1e9:,.1f} GB. Use a part of it. "
            f"{footprint.OVERRIDE_ADVICE}"
        )


def _readable(path: Path, headers: Mapping[str, tuple[tuple[int, ...], np.dtype]]) -> list[str]:
    """The names of the columns to read, if they fit."""
    names, roots = [], set(map(root_of, headers))
    for name, (shape, dtype) in headers.items():
        if dtype.hasobject and describes_steps(name, roots):
            raise InputError(
                f"The column {name!r} of {path} holds Python objects, which jppo never unpickles. "
                "Save it as an array of numbers."
            )
        if dtype.hasobject and is_column(name, shape):
            warnings.warn(
                f"The column {name!r} holds Python objects, and is left out.", stacklevel=2
            )
        elif is_column(name, shape):
            names.append(name)
    _check_fits(path, (headers[name] for name in names))
    return names


def _read_npz(path: Path) -> RawData:
    headers = {}
    with zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(name) as member:
                major, _ = np.lib.format.read_magic(member)
                read = (
                    np.lib.format.read_array_header_1_0
                    if major == 1
                    else np.lib.format.read_array_header_2_0
                )
                shape, _, dtype = read(member)
                headers[name.removesuffix(".npy")] = (shape, dtype)
    names = _readable(path, headers)
    with np.load(path, allow_pickle=False) as arrays:
        about = json.loads(arrays[_ABOUT].item()) if _ABOUT in headers else None
        if about:
            migrations.check_format(about["format"], path)
        stated = Spaces.from_plain(about["spaces"]) if about else None
        return RawData({name: arrays[name] for name in names}, stated, is_exact=bool(about))


def _read_hdf5(path: Path) -> RawData:
    with open_hdf5(path) as (file, names):
        roots = set(map(root_of, names))
        headers = {
            name: (file[name].shape or (), dtype_of(file[name], describes_steps(name, roots)))
            for name in names
        }
        return RawData(
            {n: np.asarray(file[n][()], headers[n][1]) for n in _readable(path, headers)}
        )


def _read_minari(dataset: Any) -> RawData:
    if (stated := minari.spaces_of(dataset)) is not None:
        leaves = jax.tree.leaves((stated.observation, stated.observation, stated.action))
        rows = dataset.total_steps
        _check_fits(dataset.id, (((rows, *s.shape), spaces.dtype(s)) for s in leaves))
    return RawData(minari.columns_of(dataset), stated, is_exact=True)
