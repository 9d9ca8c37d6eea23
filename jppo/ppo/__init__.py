"""The algorithm. Start reading at `algorithm.py`."""
