"""From a name or an object to a checked `Env`."""

from collections.abc import Mapping
from typing import Any

import jax

from jppo.core.names import unknown
from jppo.envs import catalog
from jppo.envs.base import Env
from jppo.envs.boundary import conform
from jppo.envs.suites import own


def make_env(name: str | None, kwargs: Mapping[str, Any], env: Any = None) -> Env:
    """Adapt `env` if it is given, and otherwise the environment called `name`."""
    if isinstance(env, Env):
        return env
    if catalog.is_host(name, env):
        raise ValueError(
            f"{name if env is None else env!r} is stepped by Python, so it can't be part of a "
            "compiled program. Train on it with jppo.run(config) or `jppo train`, one seed at a "
            "time."
        )
    # Constructors and spaces build arrays. Those stay concrete even if the caller is tracing.
    with jax.core.eval_context():
        return conform(_by_name(name, kwargs) if env is None else _adapt(env, kwargs))


def _by_name(full_name: str | None, kwargs: Mapping[str, Any]) -> Env:
    if full_name is None:
        raise ValueError('No environment: set Config(env="CartPole-v1"), or pass env=.')
    suite, name = catalog.split_name(full_name)
    if name not in (names := suite.adapter.names()):
        known = [suite.full_name(known) for known in names]
        if name in catalog.GYMNASIUM.adapter.names():
            known = [catalog.GYMNASIUM.full_name(name)]
        raise unknown("environment", full_name, known)
    try:
        return suite.adapter.by_name(name, kwargs)
    except OSError as error:
        raise ValueError(f"Environment {full_name} could not load its data: {error}") from error
    except (TypeError, KeyError, AttributeError, AssertionError) as error:
        if not kwargs:
            raise
        raise ValueError(f"Environment {full_name} refused env_kwargs={kwargs}: {error}") from error


def _adapt(env: Any, kwargs: Mapping[str, Any]) -> Env:
    if isinstance(env, type | str | tuple):
        raise ValueError(
            f"env must be an instance of an environment; got {env!r}. A name goes in "
            "Config(env=...), and gymnax.make returns (env, params)."
        )
    suite = catalog.suite_of(env)
    if suite is None and callable(getattr(env, "action_space", None)):
        suite = catalog.GYMNAX  # a wrapper that forwards everything, and inherits nothing
    return (own if suite is None else suite.adapter).adapt(env, kwargs)
