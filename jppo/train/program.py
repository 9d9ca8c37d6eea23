"""Any number of updates as one compiled program, which later runs of the same shape reuse."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.sharding import NamedSharding

from jppo.core import footprint
from jppo.core.collectives import fetch, place
from jppo.core.fingerprints import Recent
from jppo.core.types import PyTree
from jppo.train import sharding

CAPACITY = 256


@dataclass(frozen=True)
class Functions:
    """`init(*arguments) -> state`, and a `chunk` as `repeat` makes it.

    JAX keeps what it has traced and compiled for as long as these very objects live. A sweep keeps
    those of its layouts among the `variants` of one run's.
    """

    init: Callable[..., PyTree]
    chunk: Callable[..., PyTree]
    variants: "Recent[Functions]" = field(default_factory=lambda: Recent(4))


def repeat(step: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`(state, count, *shared) -> (state, metrics[CAPACITY])`. The count is traced."""
    step = jax.jit(step)  # so that it is traced only once

    def chunk(state: PyTree, count: jax.Array, *shared: PyTree) -> PyTree:
        def turn(i: jax.Array, carry: PyTree) -> PyTree:
            state, metrics = step(carry[0], *shared)
            return state, jax.tree.map(lambda rows, x: rows.at[i].set(x), carry[1], metrics)

        _, like = jax.eval_shape(step, state, *shared)
        empty = jax.tree.map(lambda x: jnp.zeros(CAPACITY, x.dtype), like)
        return jax.lax.fori_loop(0, count, turn, (state, empty))

    return chunk


class Program:
    """The `functions` for these `arguments`, each compiled once and when needed.

    `shared` are the shapes of the chunk's further arguments. `specs` say how the state and the
    metrics are split over the devices.
    """

    def __init__(
        self,
        functions: Functions,
        arguments: tuple[PyTree, ...],
        shared: tuple[PyTree, ...],
        *,
        num_devices: int = 1,
        specs: tuple[PyTree, PyTree] = (sharding.SAME, sharding.SAME),
    ) -> None:
        mesh = sharding.mesh_of(num_devices)
        state, metrics, same = jax.tree.map(
            lambda s: NamedSharding(mesh, s), (*specs, sharding.SAME)
        )
        self._init = jax.jit(functions.init, out_shardings=state)
        self.like = self._init.eval_shape(*arguments)
        self._shardings = jax.tree.broadcast(state, self.like)
        chunk = jax.jit(
            functions.chunk,
            in_shardings=(state, same, *(same for _ in shared)),
            out_shardings=(state, metrics),
            donate_argnums=0,
        )
        self._traced = chunk.trace(self.like, np.int32(1), *shared)
        self._compiled: Any = None
        self.metric_names = list(self._traced.out_info[1])
        self._shared, self._num_devices = shared, num_devices

    def check_fits(self, advice: str) -> None:
        """Refuse a run that can't fit in memory, with `advice`."""
        shards = jax.tree.map(_shard_of, self.like, self._shardings)
        held = footprint.total_bytes(jax.tree.leaves((shards, self._shared)))
        working = footprint.peak_bytes(self._traced.jaxpr.jaxpr, fused=True)
        footprint.check_fits(held + working, self._num_devices, advice)

    def init(self, *arguments: PyTree) -> PyTree:
        return self._init(*arguments)

    def advance(self, state: PyTree, count: int, *shared: PyTree) -> tuple[PyTree, dict[str, Any]]:
        """The next state, and the metrics as `[count, ...]`. It uses up the arrays of `state`."""
        state, metrics = self.compile()(state, np.int32(count), *shared)
        return state, {name: x[..., :count].T for name, x in fetch(metrics).items()}

    def advance_all(self, state: PyTree, count: int, *shared: PyTree) -> tuple[PyTree, PyTree]:
        """`advance` for any `count`, with the metrics as `[..., count]`."""
        chunks = []
        for done in range(0, count, CAPACITY):
            state, metrics = self.advance(state, min(CAPACITY, count - done), *shared)
            chunks.append(metrics)
        return state, jax.tree.map(lambda *rows: np.concatenate(rows).T, *chunks)

    def place(self, state: PyTree) -> PyTree:
        """A state that every host holds whole, on the devices."""
        return jax.tree.map(place, state, self._shardings)

    def place_learner(self, learner: PyTree) -> PyTree:
        """The same for the learner alone."""
        return jax.tree.map(place, learner, self._shardings.learner)

    def compile(self) -> Any:
        if self._compiled is None:
            self._compiled = self._traced.lower().compile()
        return self._compiled


def can_run_now(*arguments: PyTree) -> bool:
    """Whether a `Program` may stand in for a plain call with these arguments.

    Under `jit`, `vmap` or `grad` it can't, nor where the caller has chosen the devices.
    """
    with jax.core.eval_context():
        untransformed = get_opaque_trace_state()
    if get_opaque_trace_state() != untransformed:
        return False
    if any(getattr(x, "committed", False) for x in jax.tree.leaves(arguments)):
        return False
    is_set = jax.config.jax_default_device or jax.config.jax_disable_jit  # type: ignore[attr-defined]
    return jax.process_count() == 1 and jax.sharding.get_abstract_mesh().empty and not is_set


def uncommitted(tree: PyTree) -> PyTree:
    """`tree` free to move to any device, as the results of a plain `jit` on one device are."""
    is_split = any(len(x.devices()) > 1 for x in jax.tree.leaves(tree))
    return tree if is_split else jax.device_put(fetch(tree))


def _shard_of(x: jax.ShapeDtypeStruct, where: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(where.shard_shape(x.shape), x.dtype)
