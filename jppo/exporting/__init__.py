"""The greedy policy as a file that runs without jppo.

StableHLO and ONNX come from a trace. For C, NumPy and torch, `describing.py` turns the built-in
network into the few operations of `graph.py`, which each of the three writers knows.
"""
