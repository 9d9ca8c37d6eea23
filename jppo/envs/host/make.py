"""From a name or an object to `HostEnvs`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jppo.envs import catalog
from jppo.envs.host.vector import HostEnvs


def open_envs(
    name: str | None, kwargs: Mapping[str, Any], env: Any, count: int, info_keys: Sequence[str] = ()
) -> HostEnvs:
    """`count` environments called `name`, or made by the function `env`, or else those of `env`."""
    if env is not None:
        suite = catalog.suite_of(env)
        assert suite is not None
        return suite.adapter.adapt(env, kwargs, count, info_keys)
    assert name is not None
    suite, own_name = catalog.split_name(name)
    return suite.adapter.by_name(own_name, kwargs, count, info_keys)


def can_open_more(env: Any) -> bool:
    """Whether `open_envs` makes new environments from `env`, and does not share existing ones."""
    return env is None or isinstance(env, type) or not hasattr(env, "reset")
