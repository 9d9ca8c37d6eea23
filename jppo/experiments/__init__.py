"""Studies of many settings and seeds: running, reading, comparing and tuning them."""
