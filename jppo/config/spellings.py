"""Other spellings of the config's fields: any case, hyphens, and PureJaxRL's names."""

from collections.abc import Mapping
from typing import Any

from jppo.base.errors import InputError

_PUREJAXRL = {
    "lr": ("learning_rate",),
    "env_name": ("env",),
    "update_epochs": ("num_epochs",),
    "ent_coef": ("entropy_coef",),
    "vf_coef": ("value_coef",),
    "normalize_env": ("normalize_obs", "normalize_reward"),
}
# PureJaxRL's switch for printing, and two sizes that its `make_train` writes into the dict. Only
# the upper-case keys are dropped: someone who writes `minibatch_size: 64` expects an effect.
_DROPPED = ("DEBUG", "NUM_UPDATES", "MINIBATCH_SIZE")
# Its script for continuous actions names Brax's tasks without their suite.
_BRAX = (
    *("ant", "halfcheetah", "hopper", "humanoid", "humanoidstandup", "inverted_double_pendulum"),
    *("inverted_pendulum", "pusher", "reacher", "swimmer", "walker2d"),
)


def as_fields(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """`mapping` under the config's own names. Those that match none are left for it to refuse.

    >>> as_fields({"LR": 3e-4, "Num-Envs": 4, "ENV_NAME": "hopper", "DEBUG": True})
    {'learning_rate': 0.0003, 'num_envs': 4, 'env': 'brax/hopper'}
    """
    fields: dict[str, Any] = {}
    spelled: dict[str, Any] = {}
    for key, value in mapping.items():
        if key in _DROPPED:
            continue
        folded = str(key).strip().lower().replace("-", "_")
        if folded == "env_name" and value in _BRAX:
            value = f"brax/{value}"
        for name in _PUREJAXRL.get(folded, (folded,)):
            if name in fields and fields[name] != value:
                raise InputError(
                    f"The config sets {name} twice: {spelled[name]}={fields[name]!r} and "
                    f"{key}={value!r}. Remove one."
                )
            fields[name], spelled[name] = value, key
    if "UPDATE_EPOCHS" in mapping:  # PureJaxRL's own config, which has no such key if it is off
        fields.setdefault("normalize_obs", False)
    return fields
