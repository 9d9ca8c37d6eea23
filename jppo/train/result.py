"""`Result`, and the scan over a whole run's updates that makes one."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import struct

from jppo.agent.learner import Learner
from jppo.agent.model import Model
from jppo.agent.policy import Policy
from jppo.agent.view import Metrics
from jppo.config.plain import to_json
from jppo.core.errors import InputError
from jppo.core.nodes import Node, describe
from jppo.core.types import PyTree


@dataclass(frozen=True, eq=False)
class _Origin:
    """How a result's learner becomes a policy.

    All origins are equal, so that the results of different configs can be stacked with
    `jax.tree.map`. JAX may therefore hand one result the origin of another. The `checksum`, which
    the result also holds as an array, shows when it has.
    """

    policy_of: Callable[[Learner], Policy] | None = None
    checksum: int = 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Origin)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> Any:
        return _Origin, ()  # functions can't be pickled


class Result(Node):
    """The final `state`, and `metrics` that map names to `[num_updates]`."""

    state: Any
    metrics: dict[str, jax.Array]
    _checksum: jax.Array | None = None
    _origin: _Origin = struct.field(pytree_node=False, default=_Origin())

    @property
    def policy(self) -> Policy:
        """The policy of the final state."""
        origin, checksum = self._origin, self._checksum
        is_known = checksum is not None and not isinstance(checksum, jax.core.Tracer)
        if origin.policy_of is None or (is_known and np.any(checksum != origin.checksum)):
            raise InputError(
                "This result no longer knows its network, since it was pickled, or was transformed "
                "together with the result of another network or environment. Use "
                "jppo.make_ppo(config).policy(result.state)."
            )
        return origin.policy_of(self.state.learner)

    def __repr__(self) -> str:
        shape = next((list(np.shape(x)) for x in self.metrics.values()), [])
        return (
            f"{type(self).__name__}(state={describe(self.state)}, "
            f"metrics={shape} of {', '.join(self.metrics)})"
        )


def scan_updates(
    update: Callable[..., tuple[PyTree, Metrics]],
    state: PyTree,
    *shared: PyTree,
    length: int,
    model: Model,
    policy_of: Callable[[Learner], Policy],
) -> Result:
    """`length` times `update(state, *shared)`, from the first `state`."""
    # Folding the start's constants into the loop would round differently from `jppo.run`.
    state, shared = jax.lax.optimization_barrier((state, shared))
    state, metrics = jax.lax.scan(lambda state, _: update(state, *shared), state, length=length)
    return result_of(state, metrics, model, policy_of)


def result_of(
    state: PyTree,
    metrics: Metrics,
    model: Model,
    policy_of: Callable[[Learner], Policy],
    *runs: int,
) -> Result:
    # Short enough to survive a conversion to floats.
    checksum = zlib.crc32(to_json([vars(model.config), model.env.name, model.parts]).encode()) >> 12
    return Result(
        state=state,
        metrics=metrics,
        _checksum=jax.device_put(np.full(runs, checksum, np.int32)),
        _origin=_Origin(policy_of, checksum),
    )
