"""Named configs."""

import functools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from jppo.base.names import unknown
from jppo.config.fields import FIELDS, Fields


def _torch_dual_clip(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A standalone PyTorch dual-clip PPO, with the quirks in `docs/concepts/parity.md`.

    Each quirk follows the option that it belongs to, so that `fields` may turn any on or off.
    """
    preset = {
        "learning_rate": 3e-4,
        "adam_eps": 1e-5,
        "anneal_lr": False,
        "max_grad_norm": None,
        "num_epochs": 10,
        "num_minibatches": 32,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "advantage_norm": "none",
        "normalize_obs": False,
        "normalize_reward": False,
        "clip_eps": 0.2,
        "dual_clip": 5.0,
        "value_clip": fields.get("clip_eps", 0.2),
        "value_coef": 0.5,
        "entropy_coef": 0.01,
        **fields,
    }
    if preset["dual_clip"] is not None:
        preset["dual_clip_positive"] = True
    if preset["value_clip"] is not None:
        preset["value_clip_mode"] = "min"
    if preset["advantage_norm"] == "rollout":
        preset |= {"advantage_ddof": 1, "advantage_eps": 1e-6, "advantage_eps_mode": "std"}
    return preset


@functools.cache
def _tuned() -> dict[str, dict[str, Any]]:
    """The presets that are named after their environment."""
    tables = tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text("utf-8"))
    common = tables.pop("common")
    return {name: common | own for name, own in tables.items()}


def names() -> list[str]:
    return [*_tuned(), "torch_dual_clip"]


def fields_of(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of the preset `name`, with `overrides` in place of its own."""
    if name not in names():
        raise unknown("preset", name, names())
    overrides = {k: Fields.parse_field(k, v) if k in FIELDS else v for k, v in overrides.items()}
    own = {"env": name, **_tuned()[name]} if name in _tuned() else _torch_dual_clip(overrides)
    return own | overrides
