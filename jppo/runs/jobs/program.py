"""Any number of updates, up to a limit, as one compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jppo.core import footprint
from jppo.core.collectives import fetch
from jppo.core.types import PyTree
from jppo.runs import hosts
from jppo.train import sharding

CAPACITY = 256


def repeat(step: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`(state, count, *shared) -> (state, metrics[CAPACITY])`. The count is traced."""

    def chunk(state: PyTree, count: jax.Array, *shared: PyTree) -> PyTree:
        def turn(i: jax.Array, carry: PyTree) -> PyTree:
            state, metrics = step(carry[0], *shared)
            return state, jax.tree.map(lambda rows, x: rows.at[i].set(x), carry[1], metrics)

        _, like = jax.eval_shape(step, state, *shared)
        empty = jax.tree.map(lambda x: jnp.zeros(CAPACITY, x.dtype), like)
        return jax.lax.fori_loop(0, count, turn, (state, empty))

    return chunk


class Program:
    """`init(*arguments)` and `chunk(state, count, *shared)`, each compiled once and when needed.

    `specs` say how the state and the metrics are split over the devices. A run that can't fit in
    memory is refused here, with `advice`.
    """

    def __init__(
        self,
        init: Callable[..., PyTree],
        arguments: tuple[PyTree, ...],
        chunk: Callable[..., PyTree],
        *,
        shared: tuple[PyTree, ...] = (),
        num_devices: int = 1,
        specs: tuple[PyTree, PyTree] = (sharding.SAME, sharding.SAME),
        advice: str,
    ) -> None:
        mesh = sharding.mesh_of(num_devices)
        state, metrics, same = jax.tree.map(
            lambda s: NamedSharding(mesh, s), (*specs, sharding.SAME)
        )
        self._init = jax.jit(init, out_shardings=state)
        self.like = self._init.eval_shape(*arguments)
        self._shardings = jax.tree.broadcast(state, self.like)
        ins = (state, same, *(same for _ in shared))
        self._traced = jax.jit(chunk, in_shardings=ins, out_shardings=(state, metrics)).trace(
            self.like, np.int32(1), *shared
        )
        self._compiled: Any = None
        self.metric_names = list(self._traced.out_info[1])
        shards = jax.tree.map(_shard_of, self.like, self._shardings)
        held = footprint.total_bytes(jax.tree.leaves((shards, shared)))
        working = footprint.peak_bytes(self._traced.jaxpr.jaxpr, fused=True)
        footprint.check_fits(held + working, num_devices, advice)

    def init(self, *arguments: PyTree) -> PyTree:
        return self._init(*arguments)

    def advance(self, state: PyTree, count: int, *shared: PyTree) -> tuple[PyTree, dict[str, Any]]:
        state, metrics = self.compile()(state, np.int32(count), *shared)
        return state, {name: x[..., :count].T for name, x in fetch(metrics).items()}

    def place(self, state: PyTree) -> PyTree:
        """A state that every host holds whole, on the devices."""
        return jax.tree.map(hosts.place, state, self._shardings)

    def place_learner(self, learner: PyTree) -> PyTree:
        """The same for the learner alone."""
        return jax.tree.map(hosts.place, learner, self._shardings.learner)

    def compile(self) -> Any:
        if self._compiled is None:
            self._compiled = self._traced.lower().compile()
        return self._compiled


def _shard_of(x: jax.ShapeDtypeStruct, where: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(where.shard_shape(x.shape), x.dtype)
