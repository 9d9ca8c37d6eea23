"""What chooses the actions for the rows of a `Tape`, in the main process or in a worker.

An environment's action has the same bits whichever others are computed with it, so the number of
workers changes nothing. `perceptron.py` and `compiled.py` run it. `folding.py` and `compiling.py`
make those from a trainer, and no worker has to import them.
"""
