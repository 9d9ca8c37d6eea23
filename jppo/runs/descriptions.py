"""The descriptions of a run's parts, as its record holds them, and how two of them differ."""

import dataclasses
import functools
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jppo.compile import identity
from jppo.config.config import Config
from jppo.config.plain import to_plain
from jppo.describing.code import digest, is_library
from jppo.describing.objects import Entries, describe
from jppo.describing.values import alike
from jppo.envs import catalog, spaces
from jppo.envs.base import Env
from jppo.policy.parts import NETWORK_PARTS, PARTS, Parts
from jppo.runs.storage.record import Record
from jppo.train.trainers import algorithm_of

DESCRIBED = (*PARTS, "env_kwargs", "schedules", "eval_env", "eval_opponent")
# Of one part: the `code`, `values` and `names` of its `Entries`, the paths of its `state`, the
# versions of its `libraries`, and for an environment in JAX the digest of its `program`.
Description = dict[str, Any]


def objects_of(config: Any, parts: Parts, eval_env: Any) -> dict[str, Any]:
    """By the name of each part, what a record can't hold as plain values."""
    found = {name: getattr(parts, name) for name in parts.names()}
    if isinstance(config, Config) and config.algorithm:
        found["algorithm"] = algorithm_of(config, parts.algorithm)
    if isinstance(env := parts.env, functools.partial):  # as the command line binds env_kwargs
        own = {k: x for k, x in env.keywords.items() if k not in config.env_kwargs}
        found["env"] = functools.partial(env.func, *env.args, **own)
    for name in ("env_kwargs", "schedules"):
        values = getattr(config, name).items()
        found[name] = {k: x for k, x in values if "$object" in repr(to_plain(x))} or None
    found["eval_env"] = None if isinstance(eval_env, str) else eval_env
    return {name: x for name, x in found.items() if x is not None}


def registered(name: str | None) -> Any:
    """What the user may have registered with a suite as `name`, once that has been made."""
    suite, own = catalog.split_name(name) if name else (None, "")
    if suite is catalog.GYMNASIUM:
        import gymnasium

        if (spec := gymnasium.registry.get(own.rpartition(":")[2])) is None:
            return None
        maker, given = spec.entry_point, [spec.kwargs, spec.max_episode_steps]
        if isinstance(maker, str):
            module, _, attribute = maker.partition(":")
            maker = (
                None if is_library(module) else getattr(sys.modules.get(module), attribute, None)
            )
        return {"entry_point": maker, "arguments": given}
    makers = getattr(suite.adapter, "makers", lambda name: ())(own) if suite else ()
    return next((x for x in makers if not is_library(getattr(x, "__module__", "jppo"))), None)


class Watch:
    """Describes parts, and finds their state: whatever in them changes while they are in use.

    A counter or a log differs at each resume, and says nothing about what a part is.
    """

    def __init__(self, objects: Mapping[str, Any], *, with_weights: bool = False) -> None:
        """Call this before the objects are first used. To a resume, weights don't matter."""
        self._objects, self._with_weights = dict(objects), with_weights
        self._last = {name: self._entries(name) for name in objects}

    def descriptions(
        self, more: Mapping[str, Any], envs: Mapping[str, Env], versions: Mapping[str, str]
    ) -> dict[str, Description]:
        """Those of the objects and of `more`. `envs` are the adapted forms of some of them."""
        more = {name: x for name, x in more.items() if x is not None}
        self._objects |= more
        programs = {name: _program(env) for name, env in envs.items() if name in self._objects}
        found = {}
        for name in self._objects:
            now = self._entries(name)
            # Code that was not there at first has been imported on use.
            state = {x for x in _changed(self._last.get(name, now), now) if x not in now.code}
            self._last[name] = now
            description = {
                **{kind: getattr(now, kind) for kind in ("code", "values", "names")},
                "state": [],
                "libraries": _libraries(now.packages, versions),
                "program": programs.get(name),
            }
            found[name] = _with_state(description, state | now.passing)
        return found

    def revised(self, record: Record) -> Record:
        """`record`, in which all that has changed since it was described counts as state."""
        descriptions = {
            name: _with_state(x, _changed(self._last[name], self._entries(name)))
            for name, x in (record.descriptions or {}).items()
        }
        is_same = descriptions == (record.descriptions or {})
        return record if is_same else dataclasses.replace(record, descriptions=descriptions)

    def _entries(self, name: str) -> Entries:
        part = self._objects[name]
        leaves = jax.tree.leaves(part) if name in NETWORK_PARTS and not self._with_weights else ()
        return describe(part, [x for x in leaves if "float" in str(getattr(x, "dtype", ""))])


def carried_on(stored: Description | None, now: Description) -> Description:
    """`now`, with the state that was found in the `stored` description of the same part."""
    is_same = stored is not None and difference(stored, now) is None
    return _with_state(now, set(stored["state"])) if stored and is_same else now


def difference(before: Description, now: Description) -> str | None:
    """In what two descriptions differ, as a phrase about the part, or None if they don't."""
    if before["program"] is not None and before["program"] == now["program"]:
        return None
    state = {*before["state"], *now["state"]}
    found = (text for path, text in _differences(before, now) if not _is_within(path, state))
    return next(found, None)


def _differences(before: Description, now: Description) -> Iterator[tuple[str, str]]:
    """Other versions of the libraries may hold the same things under other paths and names."""
    shared = before["libraries"].keys() & now["libraries"].keys()
    is_strict = all(before["libraries"][name] == now["libraries"][name] for name in shared)
    has_other_python = before["libraries"]["python"] != now["libraries"]["python"]

    def is_same_code(one: list[Any], other: list[Any]) -> bool:
        if None in (one[1], other[1]):  # without the source, only one Python's code compares
            return one[0] == other[0] or has_other_python
        return one[0] == other[0] or one[1] == other[1]

    for one, other in ((before["code"], now["code"]), (now["code"], before["code"])):
        for path, code in one.items():
            places = [other[path]] if path in other else [] if is_strict else other.values()
            if not any(is_same_code(code, x) for x in places):
                yield path, f"the code of {_shown(path)} differs"
    for path, old in before["values"].items():
        if not alike(old, new := now["values"].get(path, old)):
            is_plain = all(isinstance(x, str) and x[:1] != "#" for x in (old, new))
            yield path, f"{_shown(path)} {f'was {old}, and is {new}' if is_plain else 'differs'}"
    if is_strict:
        names = {path for path, _ in before["names"].items() ^ now["names"].items()}
        for path in sorted(names | (before["values"].keys() ^ now["values"].keys()), key=len):
            yield path, f"{_shown(path)} differs"


def _shown(path: str) -> str:
    return "PART" + path.replace(".super.", ".").replace(".class.", ".")


def _changed(before: Entries, now: Entries) -> set[str]:
    one, other = (
        {(path, repr(x)) for kind in (e.code, e.values, e.names) for path, x in kind.items()}
        for e in (before, now)
    )
    return {path for path, _ in one ^ other}


def _with_state(description: Description, paths: set[str]) -> Description:
    paths = paths | set(description["state"])
    outermost = [x for x in paths if not x or not _is_within(x, paths, proper=True)]
    return description | {"state": sorted(outermost)}


def _is_within(path: str, outer: set[str], *, proper: bool = False) -> bool:
    ends = [i for i, mark in enumerate(path) if mark in ".[("] + [len(path)] * (not proper)
    return any(path[:end] in outer for end in ends)


def _libraries(packages: set[str], versions: Mapping[str, str]) -> dict[str, str]:
    met = {
        name: str(getattr(sys.modules.get(name), "__version__", "")) for name in sorted(packages)
    }
    python = ".".join(map(str, sys.version_info[:2]))
    return {**met, **versions, "jppo": _own_source(), "python": python}


@functools.cache
def _own_source() -> str:
    """jppo's code changes more often than the number of its version."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in files)):08x}"


def _program(env: Env) -> str | None:
    """Two environments that compile alike are the same, whatever else their objects hold."""

    def play(key: jax.Array, action: Any, params: Any) -> Any:
        obs, state = env.reset(key, params)
        step = env.step(key, state, action, params)
        return obs, state, {f.name: getattr(step, f.name) for f in dataclasses.fields(step)}

    if env.is_detached:
        return None
    try:
        lowered = jax.jit(play).lower(jax.random.key(0), env.example_action(), env.params)
    except Exception:  # it may need its parameters as constants
        return None
    if (text := identity.text_of(lowered)) is None:
        return None
    return digest((text, describe(env.params).values, spaces.to_plain(env.action_space)))
