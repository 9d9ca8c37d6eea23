"""`SharedData`: what the environments of one process have in common, such as a counter.

Each worker would change a copy of its own, so environments that change it belong in one process.
"""

import os
import pickle
import sys
import time
import zlib
from collections.abc import Iterator
from types import CodeType
from typing import Any

from jppo.describing.objects import describe
from jppo.hosted.make import Recipe
from jppo.hosted.workers.parcels import users_code
from jppo.hosted.workers.pickling import Pickler, sent_whole

# Looking for changes takes at most this part of the time.
_WATCHING = 0.03


class SharedData:
    def __init__(self, recipe: Recipe) -> None:
        found = describe(code := users_code(recipe.make))
        self._code = code, [sys.modules[name] for name in sorted(found.imports)]
        self._modules, self._next_look = found.modules | found.imports, 0.0
        self.checksum()  # since pickling an object leaves a note in its class
        self._first = self.checksum()

    def checksum(self) -> int:
        try:
            with sent_whole(self._modules):
                _Viewer(checksum := _Checksum(), protocol=5).dump(self._code)
        except Exception:
            found = describe(self._code[0])
            return zlib.crc32(repr((found.code, found.values)).encode())
        return checksum.value

    def has_changed(self) -> bool:
        """Since this was made. If looking is slow, some calls don't, and a later one finds it."""
        if (start := time.monotonic()) < self._next_look:
            return False
        has_changed = self.checksum() != self._first
        self._next_look = start + (time.monotonic() - start) / _WATCHING * (not has_changed)
        return has_changed


class _Viewer(Pickler):
    """Its pickles are never loaded. An iterator that hides its state may have changed."""

    def reducer_override(self, x: Any) -> Any:
        if (found := super().reducer_override(x)) is not NotImplemented:
            return found
        if not (callable(x) or type(x) in self.dispatch_table):
            try:
                x.__reduce_ex__(5)
            except Exception:
                return str, (os.urandom(8) if isinstance(x, Iterator) else type(x).__name__,)
        return NotImplemented

    def reduce_code(self, code: CodeType) -> Any:
        return int, (id(code),)


class _Checksum:
    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(pickle.PickleBuffer(data).raw(), self.value)
