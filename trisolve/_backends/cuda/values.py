"""The launches of ``values.cu``: work on a matrix's values in a GPU's memory."""

import math
from typing import Any

import numpy as np

from ..._data.arrays import to_host
from ..._data.maps import EntryMap
from ..._types import DType
from .arguments import Items, format_of
from .planner.layout import THREADS
from .runtime import Gpu
from .source import KernelSpec

_VALUES = KernelSpec("values")


class DeviceValues:
    """See ``Values``. Each question waits for its answer, which is all that it downloads."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def _launch(self, name: str, size: int, *arguments: Any) -> None:
        if size:
            self._gpu.kernel(_VALUES, name).launch(-(-size // THREADS), *arguments)

    def _found(self, name: str, size: int, *arguments: Any) -> list[bool]:
        flags = self._gpu.filled(3, np.uint32, 0xFF)
        self._launch(name, size, *arguments, flags)
        return (to_host(flags) == 0).tolist()

    def _survey(self, values: Any, low: float = 0.0, high: float = 0.0) -> list[bool]:
        size = values.size
        return self._found("survey", size, values, format_of(values.dtype), size, low, high)

    def gather(self, values: Any, entries: EntryMap | None, dtype: DType, lasting: bool) -> Any:
        gpu, batch = self._gpu, values.shape[:-1]
        size = values.shape[-1] if entries is None else entries.sources.size
        result = (gpu.lasting if lasting else gpu.cupy.ndarray)((*batch, size), dtype)
        items, wide = Items.of(values, batch, 1), entries and entries.sources.itemsize == 8
        self._launch(
            *("gather", result.size, values, format_of(values.dtype), values.strides[-1]),
            *(items.stride, items.table(gpu.cupy), math.prod(batch), size),
            *(*(entries or EntryMap(None)), int(bool(wide)), result, format_of(dtype)),
        )
        if lasting:
            gpu.synchronize()
        return result

    def equal(self, first: Any, second: Any) -> bool:
        arrays = first, first.strides[0], second, second.strides[0]
        differ = self._found("compare", first.size, *arrays, format_of(first.dtype), first.size)[0]
        return not differ

    def has_zero(self, values: Any) -> bool:
        return self._survey(values)[0]

    def has_nonzero(self, values: Any) -> bool:
        return self._survey(values)[1]

    def exceeds(self, values: Any, low: float, high: float) -> bool:
        return self._survey(values, low, high)[2]

    def weights(self, diagonal: Any) -> Any:
        size, result = diagonal.size, self._gpu.lasting(diagonal.shape, np.dtype(np.int16))
        self._launch("weigh", size, diagonal, format_of(diagonal.dtype), size, result)
        self._gpu.synchronize()
        return result
