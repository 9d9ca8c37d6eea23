"""The adapter for MuJoCo Playground. A task's timing is in its config, which `kwargs` override."""

from collections.abc import Mapping
from typing import Any

from jppo.envs.base import Env
from jppo.envs.suites.brax import adapt_physics


def names() -> list[str]:
    from mujoco_playground import registry

    return sorted(registry.ALL_ENVS)


def by_name(name: str, kwargs: Mapping[str, Any]) -> Env:
    from mujoco_playground import registry

    # Its default, Warp, shares buffers among the envs, so they can't be reset one by one.
    env = registry.load(name, config_overrides={"impl": "jax", **kwargs})
    return _adapt(f"playground/{name}", env, {})


def adapt(env: Any, kwargs: Mapping[str, Any]) -> Env:
    return _adapt(type(env.unwrapped).__name__, env, kwargs)


def _adapt(name: str, env: Any, kwargs: Mapping[str, Any]) -> Env:
    config = env.unwrapped._config
    if config.get("impl", "jax") != "jax":
        raise ValueError(
            f"{name} uses impl={config.impl!r}, whose states can't be reset one by one. Load it "
            "with config_overrides={'impl': 'jax'}."
        )
    timing = {
        "episode_length": config.get("episode_length", 1000),
        "action_repeat": config.get("action_repeat", 1),
    }
    return adapt_physics(name, env, timing, kwargs)
