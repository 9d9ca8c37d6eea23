"""Benchmarks, through the public API only. Run them as `python -m benchmarks.NAME`."""
