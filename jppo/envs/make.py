"""From a name or an object to a checked `Env`."""

from collections.abc import Mapping
from typing import Any

import jax

from jppo.envs import gymnax
from jppo.envs.base import Env
from jppo.envs.boundary import conform


def make_env(name: str | None, kwargs: Mapping[str, Any], env: Any = None) -> Env:
    """Adapt `env` if it is given, and otherwise the environment called `name`."""
    # Constructors and spaces build arrays. Those stay concrete even if the caller is tracing.
    with jax.core.eval_context():
        if env is not None:
            return conform(gymnax.adapt(env, kwargs))
        if name is None:
            raise ValueError('No environment: set Config(env="CartPole-v1"), or pass env=.')
        return conform(gymnax.by_name(name, kwargs))
