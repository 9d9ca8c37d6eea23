"""Pickling the user's code and the data that it reads, where cloudpickle alone would lose some."""

import contextlib
import dataclasses
import functools
import inspect
import linecache
import marshal
import random
import sys
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import Any

import cloudpickle
import jax
import numpy as np
from jax._src.tree_util import _registry as _PYTREES

from jppo.describing.code import is_library

_CACHED = type(functools.cache(int))


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, x: Any) -> Any:
        # After `from random import choice`, each worker would get a copy of one generator.
        for index in range(2):
            if x is _global_generator(index):
                return _global_generator, (index,)
        if type(x) is CodeType:
            return self.reduce_code(x)
        if type(x) is _CACHED and _is_sent_whole(x.__module__):  # it would go by its name
            return _cached, (x.__wrapped__, x.cache_parameters())
        if type(x).__name__ == "PjitFunction" and not is_library(getattr(x, "__module__", None)):
            make, arguments, state = x.__reduce_ex__(4)[:3]
            return make, arguments, (state, x.__wrapped__), None, None, _set_jitted
        found = super().reducer_override(x)
        if isinstance(x, type) and x in _PYTREES and found is not NotImplemented and found[2:]:
            return _as_pytree(x, *found)
        return found

    def reduce_code(self, code: CodeType) -> Any:
        """With its file's name and lines, for tracebacks. A notebook has them only in memory."""
        return _code, (marshal.dumps(code), linecache.getlines(code.co_filename))


@contextlib.contextmanager
def sent_whole(names: Collection[str]) -> Iterator[None]:
    """Within this, what these modules define is pickled as it is now, and not by its name."""
    fresh = set(names) - cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, fresh)):
            if str(getattr(module, "__file__", "")).endswith(".py"):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _as_pytree(kind: type, make: Any, arguments: Any, state: Any, *more: Any) -> tuple[Any, ...]:
    """A class that is sent whole must be registered with JAX again, once it has its fields."""
    metaclass, name, bases, first, *rest = arguments
    if "_flax_dataclass" in vars(kind):  # or a PyTreeNode would register itself with none
        first = first | {"_flax_dataclass": True}
    if metaclass.__module__.startswith("equinox."):  # which takes its fields as the class is made
        fields = dataclasses.fields(kind)
        first = first | {x.name: dataclasses.field(metadata=x.metadata) for x in fields}
        first["__annotations__"] = {x.name: Any for x in fields}
    state = state, more[-1], tuple(_PYTREES[kind])
    return make, (metaclass, name, bases, first, *rest), state, None, None, _set_pytree


def _set_pytree(kind: type, given: tuple[Any, ...]) -> None:
    state, set_state, (flatten, unflatten) = given
    set_state(kind, state)
    if kind in _PYTREES or str(getattr(flatten, "__module__", "")).startswith("chex."):
        return  # chex registers a class on its first use
    if getattr(flatten, "__qualname__", "").startswith("register_dataclass."):
        fields = inspect.getclosurevars(flatten).nonlocals  # whose names a checkpoint goes by
        jax.tree_util.register_dataclass(kind, fields["data_fields"], fields["meta_fields"])
    else:
        jax.tree_util.register_pytree_node(kind, flatten, unflatten)


def _is_sent_whole(module: str) -> bool:
    is_nameless = module == "__main__" or module not in sys.modules
    return is_nameless or module in cloudpickle.list_registry_pickle_by_value()


def _global_generator(index: int) -> Any:
    return (random.random.__self__, np.random.rand.__self__)[index]  # type: ignore[attr-defined]


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _set_jitted(jitted: Any, state: tuple[Any, Any]) -> None:
    jitted.__setstate__(state[0])
    jitted.__wrapped__ = state[1]


def _code(data: bytes, lines: list[str]) -> CodeType:
    code = marshal.loads(data)
    linecache.cache[code.co_filename] = 0, None, lines, code.co_filename
    return code
