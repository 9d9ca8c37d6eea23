"""Config files in TOML, YAML or JSON."""

import codecs
import contextlib
import json
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from jppo.config import spellings
from jppo.config.config import Config
from jppo.config.plain import PathLike, from_json

_MOST_BYTES = 1_000_000
_MOST_DEPTH = 20
_MOST_VALUES = 500_000  # a file of the largest size can't hold more, except through aliases


def load_config(path: PathLike, **changes: Any) -> Config:
    """The config in a TOML, YAML or JSON file, with `changes` in place of its own values."""
    fields = {name: value for name, value in read_fields(path).items() if name != "seed"}
    return Config(**fields | spellings.as_fields(changes))


def read_fields(path: PathLike) -> dict[str, Any]:
    """The entries of a config file, under the config's own names."""
    path = Path(path).expanduser()
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ValueError(f"A config file's name must end in {', '.join(_PARSERS)}; got {path}.")
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        size = max(path.stat().st_size, len(data))
        raise ValueError(f"{path} has {size:,} bytes, but a config may have {_MOST_BYTES:,}.")
    try:
        entries = parse(_decode(data))
        _check_size(entries)
        if not entries:
            raise ValueError("it sets nothing.")
        if not isinstance(entries, Mapping):
            raise ValueError(f"it must map fields to values, but holds a {type(entries).__name__}")
        if {"format", "kind", "config"} <= entries.keys():  # a run's own `run.json`
            entries = from_json(json.dumps(entries["config"])) | {"seed": entries.get("seed")}
        return spellings.as_fields(entries)
    except RecursionError:
        raise ValueError(f"{path}: it is nested more than {_MOST_DEPTH} levels deep.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes
        text = data.decode("utf-16")
    else:
        text = data.decode("utf-8-sig")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")


def _check_size(entries: Any) -> None:
    level, count = [entries], 0
    for _ in range(_MOST_DEPTH):
        containers = [x for x in level if isinstance(x, dict | list)]
        if (count := count + sum(map(len, containers))) > _MOST_VALUES:
            raise ValueError(f"its aliases expand to more than {_MOST_VALUES:,} values.")
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    if level:
        raise RecursionError


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    entries = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"it sets {key!r} twice. Remove one.")
        entries[key] = value
    return entries


class _Loader(yaml.SafeLoader):
    """YAML as people mean it: `3e-4` is a number, and a repeated key is a mistake."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MOST_VALUES // 100:
            raise ValueError(f"a mapping in it has more than {_MOST_VALUES // 100:,} entries.")


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"),
    "-+.0123456789",
)


def _parse_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError:
        # YAML reads what Python users type: 1_000_000, True, single quotes and trailing commas.
        with contextlib.suppress(yaml.YAMLError):
            if text.lstrip().startswith("{"):
                return _parse_yaml(text.replace("\t", " "))
        raise


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
}
