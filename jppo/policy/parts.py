"""`Parts`: the objects that a user may give in place of jppo's own."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parts:
    """Each is a keyword argument of the entry points. `make_ppo` explains them."""

    env: Any = None
    randomize: Any = None
    algorithm: Any = None
    network: Any = None
    encoder: Any = None
    memory_cell: Any = None
    policy_head: Any = None
    value_head: Any = None
    optimizer: Any = None
    extra_loss: Any = None
    fixed: Any = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Parts":
        """The parts among an entry point's arguments, which are its `locals()` as it starts."""
        return cls(**{name: arguments[name] for name in PARTS if name in arguments})

    def names(self) -> list[str]:
        """The names of those that were given."""
        return sorted(name for name, x in vars(self).items() if x is not None and x is not False)


PARTS = tuple(Parts.__dataclass_fields__)
# Those that a trained policy needs again when it is loaded.
NETWORK_PARTS = ("network", "encoder", "memory_cell", "policy_head", "value_head")
