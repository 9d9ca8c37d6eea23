"""The suites that jppo knows, and which of them a name or an object belongs to."""

import contextlib
import difflib
import importlib
import importlib.util
import sys
import textwrap
import warnings
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.base.optional import missing
from jppo.config.documents import refuse_import as refuse_import


@dataclass(frozen=True)
class Suite:
    """`name` is also the prefix of its environments, and the extra that installs its `package`."""

    name: str
    package: str
    is_host: bool = False

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    @property
    def adapter(self) -> ModuleType:
        if not self.is_installed:
            raise missing(f"The suite {self.name}", self.name)
        package = "jppo.hosted" if self.is_host else "jppo.envs.suites"
        return importlib.import_module(f"{package}.{self.name}")

    def obstacle(self, name: str) -> str | None:
        """Why the environment `name` can't just be made, in one line, if anything is in the way."""
        with warnings.catch_warnings(action="ignore"):
            reason = getattr(self.adapter, "obstacle", lambda name: None)(name)
        return reason and textwrap.shorten(reason, 200)

    def full_name(self, name: str) -> str:
        return name if self is GYMNAX else f"{self.name}/{name}"


GYMNAX = Suite("gymnax", "gymnax")
GYMNASIUM = Suite("gymnasium", "gymnasium", is_host=True)
ENVPOOL = Suite("envpool", "envpool", is_host=True)
PETTINGZOO = Suite("pettingzoo", "pettingzoo", is_host=True)
# An object belongs to the first of these that one of its classes comes from.
SUITES = {
    suite.name: suite
    for suite in (
        GYMNAX,
        Suite("brax", "brax"),
        Suite("playground", "mujoco_playground"),
        Suite("jumanji", "jumanji"),
        Suite("pgx", "pgx"),
        Suite("navix", "navix"),
        Suite("craftax", "craftax"),
        Suite("jaxmarl", "jaxmarl"),
        ENVPOOL,
        PETTINGZOO,
        GYMNASIUM,
    )
}


def split_name(name: str) -> tuple[Suite, str]:
    """The suite of `name`, and what that suite calls it. A name with no prefix is gymnax's."""
    prefix, slash, rest = name.partition("/")
    if not slash:
        return GYMNAX, name
    if prefix in SUITES:
        return SUITES[prefix], rest
    if name in GYMNAX.adapter.names():  # a user's own registration
        return GYMNAX, name
    if prefix == "ALE" or name in GYMNASIUM.adapter.names():
        raise unknown("environment", name, [GYMNASIUM.full_name(name)])
    raise unknown("suite", prefix, SUITES)


def unknown_env(full_name: str) -> InputError:
    """The error for a name that its suite lacks. It points to the suites that have that name."""
    suite, name = split_name(full_name)
    known = [suite.full_name(own) for own in suite.adapter.names()]
    if not difflib.get_close_matches(full_name, known, cutoff=0.9):  # importing them takes seconds
        with contextlib.redirect_stdout(sys.stderr):
            found = [other.full_name(name) for other in SUITES.values() if _has(other, name)]
        if found:
            return InputError(
                f"Unknown environment {full_name!r}. Did you mean {' or '.join(map(repr, found))}?"
            )
    prefixes = ", ".join(f"{other}/" for other in SUITES if other != GYMNAX.name)
    advice = f" A task of another suite needs its prefix: {prefixes}." * (suite is GYMNAX)
    return InputError(f"{unknown('environment', full_name, known)}{advice}")


def _has(suite: Suite, name: str) -> bool:
    if name.lower().startswith(f"{suite.name}-"):  # as all of NAVIX's and Craftax's do
        return True
    return suite.is_installed and name in suite.adapter.names()


def suite_of(env: Any) -> Suite | None:
    """The suite of an object or a class. A function is taken to make Gymnasium environments."""
    classes = (env if isinstance(env, type) else type(env)).__mro__
    packages = {cls.__module__.partition(".")[0] for cls in classes}
    is_factory = callable(env) and not hasattr(env, "reset")
    found = (suite for suite in SUITES.values() if suite.package in packages)
    return next(found, GYMNASIUM if is_factory else None)


def is_host(name: str | None, env: Any) -> bool:
    """Whether Python steps `env`, or if that is None the environment called `name`."""
    suite = split_name(name)[0] if env is None and name else suite_of(env)
    return suite is not None and suite.is_host
