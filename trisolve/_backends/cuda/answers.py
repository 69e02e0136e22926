"""What kernels find out for the host. Several answers can share one download, and so one wait."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..._data.arrays import array_module, to_host
from .runtime import Gpu

UNTOUCHED = 2**32 - 1


class Flags:
    """Words that start as ``UNTOUCHED``, and that kernels clear or lower."""

    def __init__(self, gpu: Gpu, count: int) -> None:
        self.array, self._words = gpu.all_ones(count, np.uint32), list[int]()

    def read(self, answers: Iterable[object] = ()) -> list[int]:
        """Wait for the words. Those of some other answers come along."""
        if not self._words:
            each = [self, *(other.flags for other in answers if isinstance(other, Flag))]
            arrays = [flags.array for flags in each]
            whole = array_module(self.array).concatenate(arrays) if arrays[1:] else self.array
            words = iter(to_host(whole).tolist())
            for flags in each:
                flags._words = [next(words) for _ in range(len(flags.array))]
        return self._words


class Flag(NamedTuple):
    """An ``Answer`` that is true if a word is cleared, or else if it is not."""

    flags: Flags
    at: int
    if_cleared: bool = True

    def __bool__(self) -> bool:
        return (self.flags.read()[self.at] == 0) == self.if_cleared
