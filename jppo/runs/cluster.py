"""A cluster's nodes: meeting through `jax.distributed`, and agreeing.

A node is what JAX calls a process. On one node these functions do nothing.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from jppo.base.errors import InputError

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_JOIN_SECONDS = 300
# A peer that is killed is noticed at once. One that freezes or is cut off takes this long.
_HEARTBEAT_SECONDS = 30


def join(coordinator: str | None, num_nodes: int | None, node_index: int | None) -> None:
    """Meet the other nodes: as told, or with all three None as Slurm or a TPU pod tells JAX."""
    # Its handler would take SIGTERM, and then wait for a checkpoint manager that jppo doesn't use.
    jax.config.update("jax_enable_preemption_service", False)
    patience: dict[str, Any] = {
        "initialization_timeout": _JOIN_SECONDS,
        "heartbeat_timeout_seconds": _HEARTBEAT_SECONDS,
    }
    if (coordinator, num_nodes, node_index) == (None, None, None):
        try:
            return jax.distributed.initialize(**patience)
        except ValueError as error:
            raise InputError(
                f"--distributed found no cluster ({error}) Outside Slurm or a TPU pod, give "
                "--coordinator, --num-hosts and --host-index."
            ) from None
    if coordinator is None or num_nodes is None or node_index is None:
        raise InputError("--coordinator, --num-hosts and --host-index go together: give all three.")
    address, _, port = coordinator.rpartition(":")
    if not (address and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"--coordinator must be HOST:PORT; got {coordinator!r}.")
    if node_index >= num_nodes:
        raise InputError(f"--host-index counts from 0, so it must be below {num_nodes}.")
    return jax.distributed.initialize(
        coordinator,
        num_nodes,
        node_index,
        cluster_detection_method="deactivate",
        # By default the coordinator listens on every interface.
        coordinator_bind_address=coordinator if address in _LOOPBACK else None,
        **patience,
    )


def is_first() -> bool:
    """Whether this node is the one that prints and writes."""
    return jax.process_index() == 0


def is_lost_contact(error: BaseException) -> bool:
    """Whether `error` is how a collective operation fails when another node has died."""
    words = ("gloo", "nccl", "connection", "unavailable")
    return jax.distributed.is_initialized() and any(word in str(error).lower() for word in words)


def leave_at_once(status: int) -> None:
    """On several nodes, end this process now.

    An ordinary exit waits for minutes at JAX's closing barrier, for peers that are dead or are
    themselves waiting for this node.
    """
    if jax.distributed.is_initialized():
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        if status == 2 and is_first():  # its end would abort a peer that has the same mistake
            time.sleep(1)
        os._exit(status)


def on_first(function: Callable[[], Any]) -> Any:
    """What `function` gives on the first node, on every node. If it raises there, all do."""
    if jax.process_count() == 1:
        return function()
    try:
        value = function() if is_first() else None
    except Exception as error:
        _broadcast([str(error), None])
        raise
    problem, value = _broadcast([None, value])
    if problem is not None:
        raise InputError(problem)
    return value


def _broadcast(value: Any) -> Any:
    """`value` may hold lists, dicts, numbers, text and arrays."""
    data = np.frombuffer(serialization.msgpack_serialize({"value": value}), np.uint8)
    size = multihost_utils.broadcast_one_to_all(np.array(divmod(len(data), 2**30), np.int32))
    data = data if is_first() else np.zeros(int(size[0]) * 2**30 + int(size[1]), np.uint8)
    data = np.asarray(multihost_utils.broadcast_one_to_all(data), np.uint8)
    return serialization.msgpack_restore(data.tobytes())["value"]


def largest(*numbers: int) -> list[int]:
    """Each of `numbers` as the largest that any node has, so that all nodes decide alike."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()
