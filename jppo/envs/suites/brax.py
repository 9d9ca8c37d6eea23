"""The adapter for Brax. Its parameters are the environment's `sys`."""

from collections.abc import Mapping
from typing import Any

from jppo.envs.arguments import as_meant
from jppo.envs.base import Env
from jppo.envs.suites.physics import OLD_JAX, TIMING, adapt_physics


def names() -> list[str]:
    from brax import envs

    return sorted(envs._envs)


def obstacle(name: str) -> str | None:
    return OLD_JAX if name == "swimmer" else None


def makers(name: str) -> tuple[Any, ...]:
    from brax import envs

    return (envs._envs[name],)


def by_name(name: str, kwargs: Mapping[str, Any]) -> Env:
    from brax import envs

    kwargs = as_meant(kwargs, defaults=TIMING)
    env = envs.get_environment(name, **{k: v for k, v in kwargs.items() if k not in TIMING})
    return _adapt(f"brax/{name}", env, {k: v for k, v in kwargs.items() if k in TIMING})


def adapt(env: Any, kwargs: Mapping[str, Any]) -> Env:
    return _adapt(type(env.unwrapped).__name__, env, kwargs)


def _adapt(name: str, env: Any, kwargs: Mapping[str, Any]) -> Env:
    mj_model = getattr(getattr(env.unwrapped, "sys", None), "mj_model", None)
    return adapt_physics(name, env, TIMING, kwargs, model_attribute="sys", mj_model=mj_model)
