"""A thread's floating-point mode: how it rounds, and whether it flushes subnormals."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_C = ctypes.PyDLL("ucrtbase" if os.name == "nt" else None)


class FloatMode:
    """The mode that the thread which creates this has at that moment."""

    def __init__(self) -> None:
        self._environment = (ctypes.c_uint64 * 32)()  # Larger than any platform's fenv_t.
        _C.fegetenv(self._environment)

    def adopt(self) -> None:
        """Give the calling thread this mode."""
        _C.fesetenv(self._environment)

    @contextmanager
    def adopted(self) -> Iterator[None]:
        """Give the calling thread this mode for a while."""
        previous = FloatMode()
        self.adopt()
        try:
            yield
        finally:
            previous.adopt()
