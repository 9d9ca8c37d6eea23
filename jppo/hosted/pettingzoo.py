"""The adapter for PettingZoo: a name, a function that makes one environment, or one."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.envs.arguments import as_meant
from jppo.envs.suites.parts import refuse_kwargs
from jppo.hosted.base import HostEnvs
from jppo.hosted.games import Games
from jppo.hosted.parallel import Teams

_PARTNERS = "its players are partners, and jppo would rate each against the others"


def names() -> list[str]:
    return sorted(_specs())


def obstacle(name: str) -> str | None:
    if _has_partners(name):
        return _PARTNERS
    _, spec = _specs()[name]
    try:
        if isinstance(spec.entry_point, str):
            importlib.import_module(spec.entry_point.partition(":")[0])
    except ImportError as error:
        return f"needs the package {error.name}"
    return None


def maker(name: str, kwargs: Mapping[str, Any]) -> Callable[[], Any]:
    """The family before a name, as in `mpe/simple_spread_v4`, may be left out."""
    specs, full_name = _specs(), f"pettingzoo/{name}"
    if not (found := [own for own in specs if name in (own, own.partition("/")[2])]):
        raise unknown("environment", full_name, [f"pettingzoo/{own}" for own in specs])
    if _has_partners(name):
        raise InputError(f"Environment {full_name} is not supported: {_PARTNERS}.")
    make = functools.partial(_make, full_name, *specs[found[0]])
    if any(isinstance(x, str) for key, x in kwargs.items() if key != "render_mode"):
        with contextlib.closing(make({})) as plain:  # only it shows its class
            game = plain.unwrapped
            kwargs = as_meant(kwargs, type(game), type(getattr(game, "env", game)))
    return functools.partial(make, kwargs)


def _make(name: str, api: str, spec: Any, kwargs: Mapping[str, Any]) -> Any:
    import pettingzoo

    try:
        return pettingzoo.make(api, spec, **kwargs)
    except (ImportError, pettingzoo.env_registry.exceptions.FailedToImport) as error:
        raise InputError(f"Environment {name} could not be made: {error}") from error
    except (TypeError, AssertionError, KeyError, ValueError) as error:
        raise InputError(f"Environment {name} refused {dict(kwargs)}: {error}") from error


def name_of(env: Any) -> str:
    return getattr(env, "metadata", {}).get("name") or type(env.unwrapped).__name__


def of_envs(name: str, envs: list[Any], info_keys: Sequence[str], *, is_ours: bool) -> HostEnvs:
    kind = Games if hasattr(envs[0], "agent_iter") else Teams
    return kind(name, envs, info_keys, is_ours=is_ours)


def adapt(env: Any, kwargs: Mapping[str, Any], info_keys: Sequence[str]) -> HostEnvs:
    """One ready-made environment."""
    refuse_kwargs(kwargs)
    return of_envs(name_of(env), [env], info_keys, is_ours=False)


def _has_partners(name: str) -> bool:
    return name.removeprefix("classic/").startswith("hanabi_v")


def _specs() -> dict[str, tuple[str, Any]]:
    """By name, each environment's API and its spec. One that has both APIs is the parallel one."""
    import pettingzoo

    with contextlib.suppress(ModuleNotFoundError), contextlib.redirect_stdout(sys.stderr):
        importlib.import_module("mpe2")
    registries = {"aec": pettingzoo.aec_registry, "parallel": pettingzoo.parallel_registry}
    return {
        "_v".join(name.rsplit("-v", 1)): (api, spec)
        for api, registry in registries.items()
        for name, spec in registry.items()
    }
