"""Any number of updates as one compiled program, whose length is an argument."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jppo.base.types import PyTree
from jppo.compile import footprint, identity
from jppo.compile.programs import Jit, is_transformed
from jppo.math.collectives import fetch, place
from jppo.train import sharding

CAPACITY = 256
# A larger state is not copied, since memory may be short, and its updates outlast Python's part.
_MOST_COPIED_BYTES = 2**26


@dataclass(frozen=True)
class Functions:
    """`init(*arguments) -> state`, and a `chunk` as `repeat` makes it."""

    init: Callable[..., PyTree]
    chunk: Callable[..., PyTree]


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
        of_init: dict[str, Any] = {"out_shardings": state}
        of_chunk = {
            "in_shardings": (state, same, *(same for _ in shared)),
            "out_shardings": (state, metrics),
        }
        if num_devices == 1:  # so that the results are free to move, as those of a plain `jit` are
            of_init, of_chunk = {}, {}
        self._init = Jit(functions.init, **of_init)
        self._copy = Jit(lambda state: jax.tree.map(jnp.copy, state), **of_init)
        self._chunk = Jit(functions.chunk, donate_argnums=0, **of_chunk)
        self.like = self._init.jitted.eval_shape(*arguments)
        self._shardings = jax.tree.broadcast(state, self.like)
        self._traced = self._chunk.jitted.trace(self.like, np.int32(1), *shared)
        self._compiled: Any = None
        self.metric_names = list(self._traced.out_info[1])
        self._shared, self._num_devices = shared, num_devices

    def check_fits(self, advice: str) -> None:
        """Refuse a run that can't fit in memory, with `advice`."""
        footprint.check_fits(sum(self.sizes), self._num_devices, advice)

    @functools.cached_property
    def sizes(self) -> tuple[int, int]:
        """The bytes that each device holds between updates, and at least needs beside those."""
        shards = jax.tree.map(_shard_of, self.like, self._shardings)
        held = footprint.total_bytes(jax.tree.leaves((shards, self._shared)))
        return held, footprint.peak_bytes(self._traced.jaxpr.jaxpr, fused=True)

    @property
    def calls_python(self) -> bool:
        return identity.calls_python(self._traced.jaxpr.jaxpr)

    def init(self, *arguments: PyTree) -> PyTree:
        """The first state. The updates are compiled meanwhile, on another core."""
        self._chunk.begin_compiling(self.like, np.int32(1), *self._shared)
        return self._init(*arguments)

    def advance(self, state: PyTree, count: int, *shared: PyTree) -> tuple[PyTree, dict[str, Any]]:
        """The next state, and the metrics as `[count, ...]`. It uses up the arrays of `state`."""
        state, metrics = self.compile()(state, np.int32(count), *shared)
        return state, _first_rows(metrics, count)

    def one_by_one(self, state: PyTree, count: int, *shared: PyTree) -> Iterator[PyTree]:
        """`advance` by one update, `count` times. A state is valid until the next is asked for.

        Where nobody could tell, the next update is under way while the caller looks at this one.
        """
        chunk, one, ahead = self.compile(), np.int32(1), None
        copy = self._copy.compile(self.like) if count > 1 and self._may_go_ahead else None
        for left in reversed(range(count)):
            state, metrics = ahead or chunk(state, one, *shared)
            ahead = chunk(copy(state), one, *shared) if left and copy else None
            yield state, _first_rows(metrics, 1)

    def advance_all(self, state: PyTree, count: int, *shared: PyTree) -> tuple[PyTree, PyTree]:
        """`advance` for any `count`, with the metrics as `[..., count]`."""
        chunks = []
        for done in range(0, count, CAPACITY):
            state, metrics = self.advance(state, min(CAPACITY, count - done), *shared)
            chunks.append(metrics)
        return state, jax.tree.map(lambda *rows: np.concatenate(rows).T, *chunks)

    def place(self, state: PyTree) -> PyTree:
        """A state that every node holds whole, on the devices."""
        return jax.tree.map(place, state, self._shardings)

    def compile(self) -> Any:
        if self._compiled is None:
            self._compiled = self._chunk.compile(self.like, np.int32(1), *self._shared)
        return self._compiled

    @functools.cached_property
    def _may_go_ahead(self) -> bool:
        is_small = footprint.total_bytes(jax.tree.leaves(self.like)) <= _MOST_COPIED_BYTES
        return is_small and not self.calls_python and jax.process_count() == 1


def can_run_now(*arguments: PyTree) -> bool:
    """Whether a `Program` may stand in for a plain call with these arguments.

    Under `jit`, `vmap` or `grad` it can't, nor where the caller has chosen the devices.
    """
    if is_transformed() or any(getattr(x, "committed", False) for x in jax.tree.leaves(arguments)):
        return False
    return jax.process_count() == 1 and jax.sharding.get_abstract_mesh().empty


def _first_rows(metrics: dict[str, jax.Array], count: int) -> dict[str, np.ndarray]:
    return {name: x[..., :count].T for name, x in fetch(metrics).items()}


def _shard_of(x: jax.ShapeDtypeStruct, where: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(where.shard_shape(x.shape), x.dtype)
