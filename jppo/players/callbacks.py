"""Calling Python from a compiled program, such that its errors come out as they were raised."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jppo.base.types import PyTree

_raised: list[Exception] = []


def call_python(function: Callable[..., PyTree], like: PyTree, *args: PyTree) -> PyTree:
    """`function` gets NumPy's arrays, and gives such as those of `like`."""

    def call(*args: PyTree) -> PyTree:
        try:
            return function(*jax.tree.map(np.asarray, args))
        except Exception as error:
            _raised.append(error)
            raise

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    return jax.pure_callback(call, shapes, *args, vmap_method="sequential")


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """JAX would log such an error, and raise one of its own with the whole traceback as text."""

    def is_news(record: Any) -> bool:
        return not (record.exc_info and record.exc_info[1] in _raised)

    (logger := logging.getLogger("jax._src.callback")).addFilter(is_news)
    _raised.clear()
    try:
        yield
    except Exception as error:
        if _raised and error not in _raised:
            raise _raised[0] from None
        raise
    finally:
        logger.removeFilter(is_news)
