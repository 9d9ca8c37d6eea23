"""Configs that an earlier release stored in a run's folder."""

from collections.abc import Mapping
from typing import Any

# For each kind of run: the fields whose default does not do what jppo did before it had them.
_BEFORE = {
    "ppo": {"env_conventions": 1, "scale_actions": False, "log_reward_terms": False},
    "offline": {"env_conventions": 1},
}


def upgraded(config: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """`config` with values for the newer fields that keep its run acting as it did."""
    return {**config, **{k: v for k, v in _BEFORE.get(kind, {}).items() if k not in config}}
