"""Work on arrays in the host's memory."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, starmap

import numpy as np

from ..._data.arrays import array_module, moved, packed, to_host
from ..._data.formats import carrier
from ..._data.maps import EntryMap
from ..._data.sparsity import Sparsity
from ..._types import Array, DType, HostArray
from ...kernels.cpu.gather import differ, gather
from ..base import Record
from .convert import convert, exceeds, find_peaks, permute, weights


def sizes_of(values: Array) -> Array:
    """The magnitude of each value's larger part; zero for Inf and NaN, which no scaling changes.

    Values on a GPU must be in double precision, since CuPy flushes float32's subnormals.
    """
    xp = array_module(values)
    if values.dtype.kind == "c":
        return xp.maximum(sizes_of(values.real), sizes_of(values.imag))
    sizes = xp.abs(values if values.itemsize > 2 else values.astype(np.float32))
    xp.copyto(sizes, 0, where=~xp.isfinite(sizes))
    return sizes


def exponents_of(sizes: Array) -> Array:
    return (array_module(sizes).frexp(sizes)[1] - 1).astype(np.int16)


@cache
def _constants(dtype: DType) -> HostArray:
    return carrier(np.array([0, 1], dtype))


class HostOps:
    """The ``ArrayOps`` for NumPy arrays."""

    fetched = persistent = staticmethod(to_host)
    packed = staticmethod(packed)
    permute = staticmethod(permute)
    convert = staticmethod(convert)
    peaks = staticmethod(find_peaks)
    exceeds = staticmethod(exceeds)
    weights = staticmethod(weights)
    transposed = staticmethod(Sparsity.transposed)

    def kept(self, record: Record) -> Record:
        return moved(record, to_host)

    def room(self, sizes: Sequence[int], dtype: DType, persistent: bool) -> list[HostArray]:
        whole = np.empty(sum(sizes), dtype)  # The allocator reuses it more readily than its parts.
        return [whole[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def gather(
        self, values: HostArray, entries: EntryMap | None, dtype: DType, persistent: bool = False
    ) -> HostArray:
        own, values = values, (packed if values.dtype == dtype else convert)(values, dtype)
        if entries is None:  # They may be the user's.
            return values.copy() if persistent and np.may_share_memory(values, own) else values
        batch, size = values.shape[:-1], len(entries.sources)
        result, items = np.empty((*batch, size), dtype), math.prod(batch)
        given, taken = values.reshape(items, values.shape[-1]), result.reshape(items, size)
        gather(carrier(given), *entries, _constants(dtype), carrier(taken))
        return result

    def equal(self, pairs: Sequence[tuple[HostArray, HostArray]]) -> bool:
        return not any(starmap(differ, pairs))

    def has_zero(self, values: HostArray) -> bool:
        return bool(np.count_nonzero(values == 0))

    def has_nonzero(self, values: HostArray) -> bool:
        return bool(values.any())

    def has_nonfinite(self, values: HostArray) -> bool:
        return not np.isfinite(values).all()


HOST = HostOps()
