"""The runner: a Python loop around a job, with its folder and its display. Also `setup`."""
