"""Reading and writing datasets. Sizes come from headers first, and nothing is ever unpickled."""

import json
import math
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jppo.core.footprint import device_bytes
from jppo.core.optional import require
from jppo.envs import catalog, spaces
from jppo.envs.host.make import open_envs
from jppo.envs.make import make_env
from jppo.offline.columns import KNOWN, Columns, flatten, from_columns, is_column, to_columns
from jppo.offline.dataset import Dataset, Spaces

# The entry of an .npz file in which `save_dataset` keeps its format and the spaces, as JSON.
_ABOUT = "jppo"
_FORMAT = 1
# The file's arrays, the dataset made of them, and its copy on the device.
_COPIES = 3

Source = tuple[Columns, Spaces | None]


def load_dataset(source: Any, *, env: Any = None, env_kwargs: Any = None) -> Dataset:
    """Check logged steps, and bring them into one layout.

    Args:
        source: A mapping of arrays under D4RL's names, an .npz or HDF5 file of those, a local
            Minari dataset (its id, its folder or the object), a `Dataset`, or a list of these.
        env: An environment or its name, for the spaces. Without one they are those that the
            source states, or else are read off the data.
    """
    known = None if env is None else spaces_of(env, env_kwargs or {})
    if not isinstance(source, list):
        columns, stated = _read(source)
        return from_columns(columns, known or stated)
    if not source:
        raise ValueError("The list of datasets is empty.")
    sources = [_read(part) for part in source]
    known = known or next((stated for _, stated in sources if stated), None)
    parts = [to_columns(from_columns(columns, known)) for columns, _ in sources]
    if any(part.keys() != parts[0].keys() for part in parts):
        raise ValueError(f"The datasets differ in their columns: {[list(p) for p in parts]}.")
    return from_columns(jax.tree.map(lambda *columns: np.concatenate(columns), *parts), known)


def save_dataset(dataset: Dataset, path: str | os.PathLike[str]) -> None:
    """Write `dataset` with its spaces as a new .npz file, under D4RL's names."""
    about = json.dumps({"format": _FORMAT, "spaces": dataset.spaces.to_plain()})
    with Path(path).open("xb") as file:
        try:
            with zipfile.ZipFile(file, "w") as archive:
                for name, column in (to_columns(dataset) | {_ABOUT: np.array(about)}).items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, column, allow_pickle=False)
        except BaseException:
            Path(path).unlink()
            raise


def spaces_of(env: Any, kwargs: Mapping[str, Any]) -> Spaces:
    name, env = (env, None) if isinstance(env, str) else (None, env)
    if catalog.is_host(name, env):
        envs = open_envs(name, kwargs, env, 1)
        envs.close()
        env = envs.spec
    env = make_env(name, kwargs, env)
    return Spaces(env.observation_space, env.action_space)


def _read(source: Any) -> Source:
    if isinstance(source, Dataset):
        return to_columns(source), source.spaces
    if hasattr(source, "iterate_episodes"):
        return _read_minari(source)
    if isinstance(source, Mapping):
        return flatten(source), None
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"A dataset is a mapping of arrays, a path or a Minari id; got {source!r}."
        )
    path = Path(source).expanduser()
    if not path.is_file():
        return _read_minari(_find_minari(path))
    with path.open("rb") as file:
        magic = file.read(4)
    if not magic:
        raise ValueError(f"{path} is empty.")
    if magic[:2] != b"PK" and magic != b"\x89HDF" and path.suffix not in (".h5", ".hdf5"):
        raise ValueError(f"{path} is neither an .npz nor an HDF5 file.")
    try:
        return _read_npz(path) if magic[:2] == b"PK" else _read_hdf5(path)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _check_fits(source: object, headers: Iterable[tuple[tuple[int, ...], np.dtype]]) -> None:
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers)
    if (memory := device_bytes(1)) is not None and _COPIES * size > memory:
        raise ValueError(
            f"{source} holds {size / 1e9:,.1f} GB, and loading it takes about "
            f"{_COPIES * size / 1e9:,.1f} GB, but there are {memory / 1e9:,.1f} GB. Use a part of "
            "it."
        )


def _readable(path: Path, headers: Mapping[str, tuple[tuple[int, ...], np.dtype]]) -> list[str]:
    """The names of the columns to read, if they fit."""
    names = []
    for name, (shape, dtype) in headers.items():
        if dtype.hasobject and name.partition("/")[0] in KNOWN:
            raise ValueError(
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


def _read_npz(path: Path) -> Source:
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
        if about and about["format"] > _FORMAT:
            raise ValueError(
                f"{path} has format {about['format']}, from a newer jppo. Upgrade jppo."
            )
        return {name: arrays[name] for name in names}, about and Spaces.from_plain(about["spaces"])


def _read_hdf5(path: Path) -> Source:
    h5py, headers = require("h5py", "Reading HDF5", "offline"), {}

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            headers[name] = (item.shape or (), item.dtype)

    with h5py.File(path, "r") as file:
        file.visititems(note)
        return {name: np.asarray(file[name]) for name in _readable(path, headers)}, None


def _find_minari(path: Path) -> Any:
    """The dataset in the folder `path`, or with that id among the local ones."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")
    for folder in (path, path / "data", root / path / "data"):
        if (folder / "metadata.json").is_file():
            return require("minari", "Reading Minari datasets", "offline").MinariDataset(folder)
    raise ValueError(f"{path} is neither a file nor a Minari dataset, here or in {root}.")


def _read_minari(dataset: Any) -> Source:
    stated = Spaces(
        spaces.from_gym(dataset.observation_space), spaces.from_gym(dataset.action_space)
    )
    leaves = jax.tree.leaves((stated.observation, stated.observation, stated.action))
    _check_fits(dataset.id, (((dataset.total_steps, *s.shape), spaces.dtype(s)) for s in leaves))
    episodes = []
    for episode in dataset.iterate_episodes():
        steps, ends = len(episode), np.arange(len(episode)) == len(episode) - 1
        obs = flatten(episode.observations, "observations")
        infos = flatten(episode.infos or {}, "infos")
        named = {
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminals": episode.terminations,
            "timeouts": ends,
        }
        episodes.append(
            flatten(named)
            | {name: x[:-1] for name, x in obs.items()}
            | {f"next_{name}": x[1:] for name, x in obs.items()}
            # An episode's first info comes from its reset.
            | {name: x[-steps:] for name, x in infos.items() if x.ndim and len(x) - steps in (0, 1)}
        )
    if not episodes:
        raise ValueError(f"The Minari dataset {dataset.id} is empty.")
    shared = [name for name in episodes[0] if all(name in episode for episode in episodes)]
    return {
        name: np.concatenate([episode[name] for episode in episodes]) for name in shared
    }, stated
