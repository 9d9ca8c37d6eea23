"""The adapter for MuJoCo Playground. A task's timing is in its config, which `kwargs` override."""

from collections.abc import Mapping
from typing import Any

from jppo.core.errors import InputError
from jppo.envs.base import Env
from jppo.envs.suites.brax import OLD_JAX, adapt_physics
from jppo.envs.suites.parts import DOWNLOAD


def names() -> list[str]:
    from mujoco_playground import registry

    return sorted(registry.ALL_ENVS)


def obstacle(name: str) -> str | None:
    import mujoco
    from mujoco_playground import dm_control_suite

    if name in ("LeapCubeReorient", "PandaRobotiqPushCube"):
        return OLD_JAX
    # It compares versions as text, and so takes 3.10 for older than 3.3.
    takes_old_path = name.startswith("Reacher") and mujoco.__version__ < "3.3.0"
    if takes_old_path and not hasattr(mujoco.MjSpec, "find_body"):
        return "its code calls MjSpec.find_body, which this version of MuJoCo no longer has"
    return None if name in dm_control_suite.ALL_ENVS else DOWNLOAD


def makers(name: str) -> tuple[Any, ...]:
    from mujoco_playground import dm_control_suite, locomotion, manipulation

    tables = (t for x in (dm_control_suite, locomotion, manipulation) for t in (x._envs, x._cfgs))
    return tuple(getattr(table[name], "func", table[name]) for table in tables if name in table)


def by_name(name: str, kwargs: Mapping[str, Any]) -> Env:
    from mujoco_playground import registry

    # Its default, Warp, shares buffers among the envs, so they can't be reset one by one.
    impl = {"impl": "jax"} if "impl" in registry.get_default_config(name) else {}
    env = registry.load(name, config_overrides={**impl, **kwargs})
    return _adapt(f"playground/{name}", env, {})


def adapt(env: Any, kwargs: Mapping[str, Any]) -> Env:
    return _adapt(type(env.unwrapped).__name__, env, kwargs)


def _adapt(name: str, env: Any, kwargs: Mapping[str, Any]) -> Env:
    config = env.unwrapped._config
    if config.get("impl", "jax") != "jax":
        raise InputError(
            f"{name} uses impl={config.impl!r}, whose states can't be reset one by one. Load it "
            "with config_overrides={'impl': 'jax'}."
        )
    timing = {
        "episode_length": config.get("episode_length", 1000),
        "action_repeat": config.get("action_repeat", 1),
    }
    return adapt_physics(name, env, timing, kwargs)
