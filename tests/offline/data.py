import numpy as np

import jppo


def columns(rows=60, *, discrete=False, seed=0, **changes):
    """Steps under D4RL's names, in episodes of at most 10 that end in both ways."""
    rng = np.random.default_rng(seed)
    found = {
        "observations": rng.normal(3, 2, size=(rows, 3)),
        "next_observations": rng.normal(3, 2, size=(rows, 3)),
        "actions": rng.integers(3, size=rows) if discrete else rng.uniform(-1, 1, (rows, 2)),
        "rewards": rng.normal(size=rows),
        "terminals": rng.random(rows) < 0.12,
        "timeouts": np.arange(rows) % 10 == 9,
    }
    return {name: column for name, column in (found | changes).items() if column is not None}


def short(algorithm, **fields):
    sizes = {"gradient_steps": 12, "steps_per_update": 6, "batch_size": 16, "hidden_sizes": (8,)}
    return jppo.OfflineConfig(algorithm=algorithm, **sizes | fields)
