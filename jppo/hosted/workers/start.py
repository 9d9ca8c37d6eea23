"""The forker's script: `python start.py HANDLE PARENT PATH...`."""

import importlib
import sys

if __name__ == "__main__":
    sys.path[:] = sys.argv[3:]
    del __file__  # or what the user's script defines would be taken for jppo's own code
    importlib.import_module("jppo.hosted.workers.forking").serve(*map(int, sys.argv[1:3]))
