"""Upper limits on sizes, far above real use. Past them jppo would hang rather than fail."""

from jppo.base.errors import InputError

MOST_RUNS = 1_000_000
MOST_EPOCHS = 100_000
MOST_LAYERS = 4096
MOST_MEMORY_LAYERS = 256
MOST_WIDTH = 2**20
MOST_WINDOW = 2**16
MOST_ITEMS = 2**16
MOST_HOST_ENVS = 2**16
MOST_SNAPSHOTS = 4096
MOST_WORKERS = 1024
_MOST_SCANNED_UPDATES = 100_000_000


def check_scan_length(field: str, steps: int, updates: int, runner: str) -> None:
    """Raise if one compiled program can't hold the metrics of that many `updates`."""
    if updates > _MOST_SCANNED_UPDATES:
        raise InputError(
            f"{field}={steps:,} is {updates:,} updates, but one compiled program keeps the metrics "
            f"of at most {_MOST_SCANNED_UPDATES:,}. Lower {field}, or use jppo.{runner}."
        )
