"""The adapter for MuJoCo Playground. A task's timing is in its config, which `kwargs` override."""

import contextlib
import io
from collections.abc import Mapping
from typing import Any

from jppo.envs.arguments import as_meant
from jppo.envs.base import Env
from jppo.envs.suites.parts import DOWNLOAD
from jppo.envs.suites.physics import OLD_JAX, TIMING, adapt_physics
from jppo.envs.suites.warp import SeparateStates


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

    config = registry.get_default_config(name)
    kwargs = as_meant(kwargs, defaults={key: config.get(key) for key in kwargs} | TIMING)
    timing = {key: kwargs[key] for key in TIMING if key in kwargs and key not in config}
    overrides = {key: x for key, x in kwargs.items() if key not in timing}
    impl = {"impl": "jax"} if "impl" in config else {}  # unlike Warp, it runs on every device
    env = registry.load(name, config_overrides=impl | overrides)
    with contextlib.redirect_stdout(io.StringIO()):  # it prints a line if the task has none
        randomizer = registry.get_domain_randomizer(name)
    return _adapt(f"playground/{name}", env, timing).replace(randomizer=randomizer)


def adapt(env: Any, kwargs: Mapping[str, Any]) -> Env:
    return _adapt(type(env.unwrapped).__name__, env, kwargs)


def _adapt(name: str, env: Any, kwargs: Mapping[str, Any]) -> Env:
    config = env.unwrapped._config
    return adapt_physics(
        name,
        env,
        {key: config.get(key, default) for key, default in TIMING.items()},
        kwargs,
        model_attribute="_mjx_model",
        mj_model=env.unwrapped.mj_model,
        wrapper=SeparateStates if config.get("impl") == "warp" else None,
        reward_names=list(config.get("reward_config", {}).get("scales", ())),
    )
