"""Telling how a function is to be called."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jppo.base.errors import InputError
from jppo.base.names import unknown

Function = TypeVar("Function", bound=Callable[..., Any])


def accepts(function: Any, count: int) -> bool:
    """Whether `function` can be called with `count` positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def takes(function: Any, keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True


def checks_keywords(function: Function, **refused: str) -> Function:
    """Make a misspelt keyword argument an `InputError` that suggests the right one."""
    known = inspect.signature(function).parameters
    keywords = [name for name, p in known.items() if p.kind is not p.VAR_POSITIONAL]

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs:
            if name in refused:
                raise InputError(f"{refused[name]} Leave {name} out.")
            if name not in keywords:
                raise unknown("argument", name, keywords)
        return function(*args, **kwargs)

    return cast(Function, checked)


def refuses(**reasons: str) -> Callable[[Function], Function]:
    """`checks_keywords`, with the reasons why the function lacks keywords of its siblings."""
    return lambda function: checks_keywords(function, **reasons)
