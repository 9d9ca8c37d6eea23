"""The forker's script: `python start.py HANDLE PARENT PATH...`.

Importing all of jppo would add half to the time that workers take to start. So the package's own
`__init__` runs only if an environment asks for one of its names.
"""

import importlib
import importlib.util
import sys
from typing import Any


def import_lazily(name: str) -> None:
    spec: Any = importlib.util.find_spec(name)
    package = sys.modules[name] = importlib.util.module_from_spec(spec)

    def missing(attribute: str) -> Any:
        if importlib.util.find_spec(f"{name}.{attribute}"):
            return importlib.import_module(f"{name}.{attribute}")
        del package.__getattr__
        spec.loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = missing


if __name__ == "__main__":
    sys.path[:] = sys.argv[3:]
    import_lazily("jppo")
    del __file__  # or what the user's script defines would be taken for jppo's own code
    importlib.import_module("jppo.hosted.workers.forking").serve(*map(int, sys.argv[1:3]))
