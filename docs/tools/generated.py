"""The parts of the reference that are read from the package, each as Markdown."""

import argparse
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import Field, fields
from html import escape
from typing import Any

import jppo
from jppo.cli.commands import COMMANDS
from jppo.cli.options import Group, Option
from jppo.config import limits, presets
from jppo.config.hyperparams import HYPERPARAMS
from jppo.config.offline import DEFAULTS

# A field is listed under the first topic whose pattern is found in its name.
TOPICS = {
    "Environment": "^env|horizon|info_|reward_terms|read_masks|privileged",
    "Method": "^algorithm",
    "Sizes": "^num_|timesteps|reset_",
    "Optimizer": "learning_rate|anneal|schedules|_kl$|grad_norm|adam",
    "Advantages": "gamma|gae|advantage",
    "Loss": "clip_eps|dual_clip|^value_|entropy",
    "Normalization": "normalize|obs_clip|^reward_",
    "Actions": "action|_std$",
    "Memory": "memory|chunk",
    "Several agents": "agent|central|opponent|snapshot",
    "Network": "encoder|hidden|layer|activation|dtype|precision|torso|critic|actor|channels",
    "Other fields": "",
}
# A shipped method's public name is also that of its file, so its entry is under its full name.
METHODS = {
    f"jppo.algorithms.{name}": f"{function.__module__}.{name}"
    for name, function in jppo.algorithms.SHIPPED.items()
}


def config_fields() -> Iterator[str]:
    left = list(fields(jppo.Config))
    for topic, pattern in TOPICS.items():
        if found := [field for field in left if re.search(pattern, field.name)]:
            yield f"### {topic}"
            yield from (_field(jppo.Config, x, is_marked=x.name in HYPERPARAMS) for x in found)
            left = [field for field in left if field not in found]


def offline_fields() -> Iterator[str]:
    for field in fields(jppo.OfflineConfig):
        yield _field(jppo.OfflineConfig, field, is_marked=False)
    yield "Each algorithm fills in these fields, if they are None:"
    for name, values in DEFAULTS.items():
        yield _definition(f"**`{name}`**", ", ".join(f"`{k}={x!r}`" for k, x in values.items()))


def _field(config: Any, field: Field[Any], is_marked: bool) -> str:
    sentences = [field.metadata["help"], _accepted(field)]
    sentences += [f"It needs {x}." for names, x, _ in config._REQUIREMENTS if field.name in names]
    term = f"**`{field.name}`**{' †' * is_marked} = `{field.default!r}` {{ #{field.name} }}"
    return _definition(term, " ".join(sentences))


def _accepted(field: Field[Any]) -> str:
    """What the field's parser says of a value that is out of every range."""
    try:
        field.metadata["parser"](math.inf)
    except ValueError as error:
        rule = re.sub(rf" and at most {2**62:,}| \(did you mean .*\)", "", str(error))
        return f"It {rule}." if re.match("must be (one of|.*number)", rule) else ""
    return ""


def size_limits() -> Iterator[str]:
    most = {
        "Layers in `hidden_sizes`": limits.MOST_LAYERS,
        "Copies of a Python environment": limits.MOST_HOST_ENVS,
        "Their workers": limits.MOST_WORKERS,
        "Runs in a sweep": limits.MOST_RUNS,
        "Updates of a pure function, such as `make_train`'s": limits._MOST_SCANNED_UPDATES,
    }
    yield "| Size | Limit |\n|---|--:|\n" + "\n".join(f"| {k} | {x:,} |" for k, x in most.items())


def preset_names() -> Iterator[str]:
    yield "The presets are " + ", ".join(f"`{name}`" for name in presets.names()) + "."


def shipped_methods() -> Iterator[str]:
    for path in METHODS.values():
        yield f"::: {path}"


def commands() -> Iterator[str]:
    for name, (operands, summary, options) in COMMANDS.items():
        yield f"## jppo {name}"
        yield f"{summary[0].upper()}{summary[1:]}."
        yield f"```text\njppo {name} {operands} [--OPTION VALUE ...]\n```"
        yield from _options(options)


def _options(options: Sequence[Option | Group]) -> Iterator[str]:
    for option in options:
        if isinstance(option, Group):
            if option.title != "config":  # those have a page of their own
                yield from _options(option.options)
        elif (help := option.arguments.get("help")) != argparse.SUPPRESS:
            term = f"**`{_usage(option)}`**"
            yield _definition(term, help) if help else term


def _usage(option: Option) -> str:
    flag, arguments = option
    value = arguments.get("metavar") or "|".join(arguments.get("choices", ()))
    if not flag.startswith("-"):
        return value
    if arguments.get("action") is argparse.BooleanOptionalAction:
        return f"{flag}, --no-{flag[2:]}"
    return f"{flag} [{value}]" if arguments.get("nargs") == "?" else f"{flag} {value}".strip()


def _definition(term: str, help: str) -> str:
    """Help is plain text for a terminal, so what looks like code is marked as code here."""
    code = r"`[^`]*`|'[^' ]*\*'|--[a-z][\w-]*|\[\[.*\]|\b[a-z]+_\w+(?:\(\)|=[\w']*)?"
    pieces = re.split(f"({code})", help)
    pieces[0::2] = [escape(text, quote=False) for text in pieces[0::2]]
    pieces[1::2] = [f"`{text.strip('`')}`" for text in pieces[1::2]]
    return f"{term}\n:   {''.join(pieces)}"


SECTIONS: dict[str, Callable[[], Iterator[str]]] = {
    "config fields": config_fields,
    "offline fields": offline_fields,
    "limits": size_limits,
    "presets": preset_names,
    "shipped methods": shipped_methods,
    "commands": commands,
}
