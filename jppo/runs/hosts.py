"""Running a command on several hosts, through `jax.distributed`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_JOIN_SECONDS = 300
# A peer that is killed is noticed at once. One that freezes or is cut off takes this long.
_HEARTBEAT_SECONDS = 30


def join(coordinator: str | None, num_hosts: int | None, host_index: int | None) -> None:
    """Meet the other hosts: as told, or with all three None as Slurm or a TPU pod tells JAX."""
    patience: dict[str, Any] = {
        "initialization_timeout": _JOIN_SECONDS,
        "heartbeat_timeout_seconds": _HEARTBEAT_SECONDS,
    }
    if (coordinator, num_hosts, host_index) == (None, None, None):
        try:
            return jax.distributed.initialize(**patience)
        except ValueError as error:
            raise ValueError(
                f"--distributed found no cluster ({error}) Outside Slurm or a TPU pod, give "
                "--coordinator, --num-hosts and --host-index."
            ) from None
    if coordinator is None or num_hosts is None or host_index is None:
        raise ValueError("--coordinator, --num-hosts and --host-index go together: give all three.")
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"--coordinator must be HOST:PORT; got {coordinator!r}.")
    if host_index >= num_hosts:
        raise ValueError(f"--host-index counts from 0, so it must be below {num_hosts}.")
    return jax.distributed.initialize(
        coordinator,
        num_hosts,
        host_index,
        cluster_detection_method="deactivate",
        # By default the coordinator listens on every interface.
        coordinator_bind_address=coordinator if host in _LOOPBACK else None,
        **patience,
    )


def is_first() -> bool:
    """Whether this host is the one that prints and writes."""
    return jax.process_index() == 0


@contextlib.contextmanager
def leaving_on_failure() -> Iterator[None]:
    """On several hosts, end this process at once if anything fails.

    An ordinary exit waits for minutes at JAX's closing barrier, for peers that are dead or are
    themselves waiting for this host.
    """
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if not jax.distributed.is_initialized():
            raise
        cause = (str(error) or type(error).__name__).splitlines()[0]
        if any(word in cause.lower() for word in ("gloo", "nccl", "connection", "unavailable")):
            cause = f"lost contact with another host, which has probably died ({cause})"
        print(f"jppo: error: host {jax.process_index()} stops: {cause}", file=sys.stderr)
        sys.stdout.flush()
        os._exit(1)
