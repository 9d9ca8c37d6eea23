"""The adapter for EnvPool. A pool is a Gymnasium vector env, but is seeded only when it is made."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jppo.core.names import unknown
from jppo.envs.host.vector import HostEnvs
from jppo.envs.suites.parts import multi_player, refuse_kwargs


def names() -> list[str]:
    import envpool

    return sorted(envpool.list_all_envs())


def by_name(name: str, kwargs: Mapping[str, Any], count: int, info_keys: Sequence[str]) -> HostEnvs:
    import envpool

    if name not in names():
        raise unknown("environment", f"envpool/{name}", [f"envpool/{known}" for known in names()])

    def make(seed: int) -> Any:
        return envpool.make(name, env_type="gymnasium", num_envs=count, seed=seed, **kwargs)

    try:
        return _Pool(f"envpool/{name}", make(0), info_keys, make)
    except (TypeError, AssertionError) as error:
        raise ValueError(f"Environment envpool/{name} refused {kwargs}: {error}") from error


def adapt(env: Any, kwargs: Mapping[str, Any], count: int, info_keys: Sequence[str]) -> HostEnvs:
    refuse_kwargs(kwargs)
    if not hasattr(env, "single_action_space"):
        raise ValueError("Make the pool with env_type='gymnasium'.")
    return _Pool(type(env).__name__, env, info_keys, None)


class _Pool(HostEnvs):
    def __init__(
        self, name: str, pool: Any, info_keys: Sequence[str], remake: Callable[[int], Any] | None
    ) -> None:
        if pool.config["max_num_players"] > 1:
            raise multi_player(name, pool.config["max_num_players"])
        if pool.config["batch_size"] != pool.config["num_envs"]:
            raise ValueError(f"{name} must step all its envs together. Leave batch_size out.")
        self._remake = remake
        super().__init__(name, pool, info_keys, is_ours=remake is not None)

    def _reset(self, seed: int) -> tuple[Any, Mapping[str, Any]]:
        if self._remake is not None:
            self._envs.close()
            self._envs = self._remake(seed)
        return self._envs.reset()
