"""Work on arrays in a GPU's memory: the launches of ``values.cu`` and ``convert.cu``."""

import math
from collections.abc import Sequence

import numpy as np

from ..._data.arrays import Layout, device_of, moved, to_current_device, to_host
from ..._data.maps import EntryMap
from ..._types import Array, DeviceArray, DType, Out
from ..base import Record
from .answers import Flag, Reply
from .arguments import Items, extent, format_of, strided
from .planner.layout import THREADS
from .positions import transposed
from .runtime import Gpu, Launch
from .source import KernelSpec

_VALUES, _CONVERT = KernelSpec("values"), KernelSpec("convert")


def peak_finder(gpu: Gpu, b: DeviceArray | Layout) -> Launch:
    """The launch of ``peaks``, which takes an array laid out as b, weights, and all ones."""
    kernel, (n, k) = gpu.kernel(_CONVERT, "raise_peaks"), extent(b)
    spread = min(n, max(kernel.resident_blocks * THREADS // k, 1))
    return kernel.bind(-(-spread * k // THREADS), **strided(b), n=n, k=k, spread=spread)


class DeviceOps:
    """The ``ArrayOps`` for CuPy arrays. A question downloads no more than its answer."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.persistent = gpu, gpu.persistent

    transposed = staticmethod(transposed)

    def fetched(self, array: Array) -> DeviceArray:
        return array if device_of(array) == self.gpu.ordinal else to_current_device(to_host(array))

    def kept(self, record: Record) -> Record:
        moved(record, (arrays := list[Array]()).append)
        wanted = {id(array): array for array in arrays if not self.gpu.is_unpooled(array)}
        if not wanted:
            return record
        copies = dict(zip(wanted, self.gpu.all_persistent([*wanted.values()]), strict=True))
        return moved(record, lambda array: copies.get(id(array), array))

    def room(self, sizes: Sequence[int], dtype: DType, persistent: bool) -> list[DeviceArray]:
        if persistent:
            return self.gpu.unpooled([((size,), dtype) for size in sizes])
        return [self.gpu.cupy.ndarray(size, dtype) for size in sizes]

    def _survey(self, values: DeviceArray, low: float = 0.0, high: float = 0.0) -> Reply:
        """Whether there is a zero, a nonzero, a size outside the range, and an Inf or a NaN."""
        flags, size = self.gpu.all_ones(4, np.uint32), values.size
        arguments = values, format_of(values.dtype), size, low, high, flags
        self.gpu.launch(_VALUES, "survey", size, *arguments)
        return Reply(flags)

    def _rescale(self, source: DeviceArray, dtype: DType, out: Out, *last: object) -> DeviceArray:
        """Launch ``rescale``, whose last arguments are those from ``take`` on."""
        x = self.gpu.cupy.ndarray(source.shape, dtype) if out is None else out
        arrays = source, *strided(source).values(), x, *strided(x).values(), *extent(source)
        self.gpu.launch(_CONVERT, "rescale", source.size, *arrays, *last)
        return x

    def permute(
        self, source: DeviceArray, order: DeviceArray, dtype: DType, out: Out
    ) -> DeviceArray:
        return self._rescale(source, dtype, out, order, None, None, None, 1, 0, 0)

    def packed(self, array: DeviceArray, dtype: DType) -> DeviceArray:
        return self.convert(array, dtype)

    def gather(
        self, values: DeviceArray, entries: EntryMap | None, dtype: DType, persistent: bool = False
    ) -> DeviceArray:
        gpu, batch = self.gpu, values.shape[:-1]
        size = values.shape[-1] if entries is None else entries.sources.size
        kind = (*batch, size), dtype
        result = gpu.unpooled([kind])[0] if persistent else gpu.cupy.ndarray(*kind)
        items, wide = Items.of(values, batch, 1), entries and entries.sources.itemsize == 8
        source = values, format_of(values.dtype), values.strides[-1], items.stride
        sizes, maps = (math.prod(batch), size), (*(entries or (None,) * 3), int(bool(wide)))
        arguments = *source, gpu.table(items.offsets), *sizes, *maps, result, format_of(dtype)
        gpu.launch(_VALUES, "gather", result.size, *arguments)
        if persistent:
            gpu.synchronize()
        return result

    def equal(self, pairs: Sequence[tuple[DeviceArray, DeviceArray]]) -> Flag:
        flags = self.gpu.all_ones(1, np.uint32)
        for first, second in pairs:
            arrays = first, first.strides[0], second, second.strides[0], format_of(first.dtype)
            self.gpu.launch(_VALUES, "compare", first.size, *arrays, first.size, flags)
        return Flag(Reply(flags), 0, if_cleared=False)

    def has_zero(self, values: DeviceArray) -> Flag:
        return Flag(self._survey(values), 0)

    def has_nonzero(self, values: DeviceArray) -> Flag:
        return Flag(self._survey(values), 1)

    def exceeds(self, values: DeviceArray, low: float, high: float) -> Flag:
        return Flag(self._survey(values, low, high), 2)

    def has_nonfinite(self, values: DeviceArray) -> Flag:
        return Flag(self._survey(values), 3)

    def weights(self, values: DeviceArray) -> DeviceArray:
        size, result = values.size, self.gpu.cupy.ndarray(values.shape, np.int16)
        self.gpu.launch(_VALUES, "weigh", size, values, format_of(values.dtype), size, result)
        return result

    def peaks(self, b: DeviceArray, weights: DeviceArray) -> DeviceArray:
        peaks = self.gpu.all_ones(b.size // len(b), np.int32)
        peak_finder(self.gpu, b)(b, weights, peaks)
        return peaks

    def convert(
        self,
        source: DeviceArray,
        dtype: DType,
        *,
        factors: DeviceArray | None = None,
        shifts: DeviceArray | None = None,
        peaks: DeviceArray | None = None,
        undo: bool = False,
        conjugate: bool = False,
        round_to_odd: bool = False,
        out: Out = None,
    ) -> DeviceArray:
        unchanged = factors is None and shifts is None and peaks is None and not conjugate
        if unchanged and out is None and source.dtype == dtype and source.flags.c_contiguous:
            return source
        flags = -1 if undo else 1, int(conjugate), int(round_to_odd)
        return self._rescale(source, dtype, out, None, factors, shifts, peaks, *flags)
