"""Loops in the form that suits each platform. Both forms give the same result."""

from collections.abc import Callable

import jax

from jppo.base.types import PyTree
from jppo.math.trees import select

UNROLL = 16
_TURNS_PER_CHECK = 10


def small_scan(
    step: Callable[..., PyTree], carry: PyTree, steps: PyTree, reverse: bool = False
) -> PyTree:
    """`jax.lax.scan` of a few elementwise operations.

    A CPU compiles such a loop to one function. An accelerator launches kernels for each turn, which
    takes longer than their work, so there several turns are written out and fuse.
    """

    def scan(unroll: int) -> Callable[..., PyTree]:
        return lambda first, each: jax.lax.scan(step, first, each, reverse=reverse, unroll=unroll)

    return jax.lax.platform_dependent(carry, steps, cpu=scan(1), default=scan(UNROLL))


def while_loop(
    goes_on: Callable[[PyTree], jax.Array], turn: Callable[[PyTree], PyTree], carry: PyTree
) -> PyTree:
    """`jax.lax.while_loop`, for a `turn` that does no harm when its result is not wanted.

    An accelerator waits for the host at each check of the condition, so it makes few of them.
    """
    turn = jax.jit(turn)  # so that it is traced only once

    def several(carry: PyTree) -> PyTree:
        return jax.lax.fori_loop(
            0, _TURNS_PER_CHECK, lambda _, x: select(goes_on(x), turn(x), x), carry
        )

    return jax.lax.platform_dependent(
        carry,
        cpu=lambda carry: jax.lax.while_loop(goes_on, turn, carry),
        default=lambda carry: jax.lax.while_loop(goes_on, several, carry),
    )
