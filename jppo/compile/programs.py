"""Compiling a function, unless the very same program has been compiled before.

Python can't tell whether a function still does what it did: its code, a global or an attribute
may have changed. So each entry point traces anew, and what it has lowered decides on the reuse.
"""

import contextlib
import functools
import hashlib
import inspect
import math
import re
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar, cast

import jax
from jax.extend.core import get_opaque_trace_state

from jppo.base.signatures import Function
from jppo.base.types import PyTree
from jppo.compile import devices, identity

T = TypeVar("T")
CACHE_FROM = "jax_persistent_cache_min_compile_time_secs"


class _Recent(Generic[T]):
    """The values that were made for the last few keys."""

    def __init__(self, size: int) -> None:
        self._slot: Callable[[Any], list[T]] = functools.lru_cache(size)(lambda key: [])

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if not (slot := self._slot(key)):
            slot.append(make())
        return slot[0]


# Each program holds memory maps, of which Linux gives a process only 65,530.
_COMPILED = _Recent[jax.stages.Compiled](48)
_generation, _seconds_compiling = 0, 0.0


class Jit:
    """`jax.jit(function, **options)`. It traces once for each kind of its arguments."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        # An unused argument stays in the program's text, which then says which are the used ones.
        self.jitted = jax.jit(_anew(function), keep_unused=True, **options)
        self._options = tuple(jax.tree.leaves(options))
        self._programs: dict[Hashable, Callable[..., Any]] = {}
        self._begun: dict[Hashable, Future[Callable[..., Any]]] = {}

    def __call__(self, *args: PyTree) -> Any:
        return (self.jitted if is_transformed() else self.compile(*args))(*args)

    def compile(self, *args: PyTree) -> Callable[..., Any]:
        """The program for arguments like these, which may be just shapes."""
        if (key := self._key(args)) not in self._programs:
            with _off_the_clock():
                begun = self._begun.pop(key, None)
                found = begun.result() if begun else _compile(self.jitted.lower(*args), key[-1])
            self._programs[key] = found
        return self._programs[key]

    def begin_compiling(self, *args: PyTree) -> None:
        """Trace now, and leave XLA's part to another thread."""
        if (key := self._key(args)) not in self._programs and key not in self._begun:
            with _off_the_clock():
                lowered, thread = self.jitted.lower(*args), ThreadPoolExecutor(1)
            self._begun[key] = thread.submit(_compile, lowered, key[-1])
            thread.shutdown(wait=False)

    def _key(self, args: tuple[PyTree, ...]) -> tuple[Hashable, ...]:
        leaves, tree = jax.tree.flatten(args)
        placed = tuple(x.sharding if getattr(x, "committed", False) else None for x in leaves)
        context = placed, self._options, devices.default(), jax.sharding.get_mesh(), _jax_state()
        return tree, *map(jax.typeof, leaves), context


def jit(*static: str) -> Callable[[Function], Function]:
    """Like `jax.jit` with these `static_argnames`, but it heeds `forget_traces`."""

    def decorate(function: Function) -> Function:
        signature, recent = inspect.signature(function), _Recent[Jit](16)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            fixed = {name: given.pop(name) for name in static if name in given}
            bound = functools.wraps(function)(lambda given: function(**given, **fixed))
            key = _generation, *fixed.items(), jax.tree.structure(given)
            return recent.get(key, lambda: Jit(bound))(given)

        return cast(Function, call)

    return decorate


def traced_once(function: Function) -> Function:
    """A part of programs that is slow to trace. It is traced again only after `forget_traces`."""
    recent = _Recent[Function](1)

    def call(*args: Any) -> Any:
        return recent.get(_generation, lambda: cast(Function, jax.jit(_anew(function))))(*args)

    return cast(Function, call)


def clock() -> float:
    """In seconds. It stands still while a program is traced or compiled."""
    return time.perf_counter() - _seconds_compiling


@contextlib.contextmanager
def _off_the_clock() -> Iterator[None]:
    global _seconds_compiling
    before, start = _seconds_compiling, time.perf_counter()
    yield
    _seconds_compiling = before + time.perf_counter() - start


def forget_traces() -> None:
    """Whatever runs next sees the code and the data as they are now."""
    global _generation
    _generation += 1


@contextlib.contextmanager
def outside_the_cache() -> Iterator[None]:
    """What is compiled within this is not written to the compilation cache."""
    before = getattr(jax.config, CACHE_FROM)
    jax.config.update(CACHE_FROM, math.inf)
    try:
        yield
    finally:
        jax.config.update(CACHE_FROM, before)


def is_transformed() -> bool:
    """Whether we are under `jit`, `vmap`, `grad` or `jax.disable_jit`, so that no program runs."""
    with jax.core.eval_context():
        untransformed = get_opaque_trace_state()
    return get_opaque_trace_state() != untransformed or jax.config.jax_disable_jit  # type: ignore[attr-defined]


def _anew(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function as another object, since JAX keeps its traces by the object."""

    def call(*args: Any) -> Any:
        return function(*args)

    call.__name__ = getattr(function, "__name__", "call")
    return call


def _compile(lowered: jax.stages.Lowered, context: Hashable) -> Callable[..., Any]:
    text, trees = identity.text_of(lowered), cast(Any, (lowered.in_tree, lowered.out_tree))
    if text is None or _count_arguments(text) != trees[0].num_leaves:
        return lowered.compile()
    program: Any = _COMPILED.get((hashlib.sha256(text.encode()).digest(), context), lowered.compile)
    if (program.in_tree, program.out_tree) == trees:
        return program

    def call(*args: PyTree) -> Any:  # the same arrays, with other objects in their static fields
        args, _ = program.in_tree.unflatten(jax.tree.leaves(args))
        return trees[1].unflatten(jax.tree.leaves(program(*args)))

    return call


def _count_arguments(text: str) -> int:
    """Those beyond the caller's are arrays that JAX passes itself, which the text doesn't show."""
    (main,) = re.findall(r"func\.func public @main\(.*", text)
    return main.count("%arg")


def _jax_state() -> Hashable:
    """Another value after `jax.clear_caches()`, and under settings for which JAX traces anew."""
    return _nothing.trace().jaxpr


@jax.jit
def _nothing() -> None:
    return None
