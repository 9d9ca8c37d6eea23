"""How well jppo learns a task that nobody has tuned it for."""
