"""Configs that an earlier release stored in a run's folder, a file or a pickle."""

from collections.abc import Mapping
from typing import Any

# For each kind of run: the fields whose default does not do what jppo did before it had them.
_BEFORE = {
    "ppo": {"env_conventions": 1, "scale_actions": False, "log_reward_terms": False},
    "offline": {"env_conventions": 1},
}


def upgraded(config: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """`config` with values for the newer fields that keep its run acting as it did."""
    newer = {k: v for k, v in _BEFORE.get(kind, {}).items() if k not in config}
    return with_std_as_meant({**config, **newer})


def with_std_as_meant(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, which may be a copy of all the fields of a release without `clip_actions`.

    Those releases wrote 1 for the default of `init_std`, which follows the range of scaled actions.
    """
    is_old_copy = {"env_conventions", "scale_actions"} <= config.keys() and (
        "clip_actions" not in config
    )
    if is_old_copy and config["scale_actions"] is not False and config.get("init_std") == 1:
        return {**config, "init_std": None}
    return dict(config)
