"""The CUDA back end."""

import math
from typing import Any

import numpy as np

from ..._data.arrays import on_device, to_current_device, to_host
from ..._data.formats import DType
from ..._data.triangle import Triangle
from ..base import PEAK_EXPONENT, Compressed, NeedsGateError
from .layout import BATCH, THREADS, WARP
from .plan import CLAIM_BYTES, CudaPlan, column_groups
from .runtime import find_gpu
from .source import Unit


def log_lanes_for(entries: int, rows: int, most: int = WARP) -> int:
    """log2 of the lanes that give an average row a batch of entries each."""
    return min(max(entries // rows - 1, 0) // BATCH, most - 1).bit_length()


def _described(array: Any) -> tuple[Any, ...]:
    """A strided array as the kernels of ``convert.cu`` take it."""
    strides = (*array.strides, 0)[:2]
    n = len(array)
    return array, ord(array.dtype.kind), array.itemsize, *strides, n, array.size // n


class CudaBackend:
    """See ``Backend``. ``tiling`` overrules the planner's choice, for benchmarks and tests."""

    planned_columns = math.inf

    def __init__(self, ordinal: int | None, tiling: str | None = None) -> None:
        self.gpu, self._tiling = find_gpu(ordinal), tiling
        self.name = f"cuda:{self.gpu.ordinal}"
        self.active, self.keep = self.gpu.active, self.gpu.keep
        self.synchronize = self.gpu.synchronize

    def adopt(self, array: Any) -> Any:
        if not on_device(array):
            return to_current_device(array)
        if array.device.id != self.gpu.ordinal:
            raise ValueError(
                f"an array is on cuda:{array.device.id} and the solve runs on {self.name}; copy it "
                f"there with cupy.asarray inside `with cupy.cuda.Device({self.gpu.ordinal})`"
            )
        return array

    def peaks(self, b: Any, weights: Any) -> Any:
        k = b.size // len(b)
        peaks = self.gpu.filled(k, np.int32, 0)
        spread = min(len(b), -(-self.gpu.resident_blocks * THREADS // k))
        arguments = *_described(b), weights, spread, peaks
        self.gpu.launch(Unit("convert"), -(-spread * k // THREADS), *arguments, name="raise_peaks")
        return peaks

    def convert(
        self,
        source: Any,
        dtype: DType,
        *,
        take: Any = None,
        shifts: Any = None,
        peaks: Any = None,
        undo: bool = False,
        conjugate: bool = False,
        sticky: bool = False,
    ) -> Any:
        unchanged = take is None and shifts is None and peaks is None and not conjugate
        if unchanged and source.dtype == dtype and source.flags.c_contiguous:
            return source
        result = self.gpu.cupy.empty(source.shape, dtype)
        self.gpu.launch(
            Unit("convert"),
            self.gpu.blocks_for(source.size),
            *(*_described(source), take, shifts, peaks, PEAK_EXPONENT, -1 if undo else 1),
            *(int(conjugate), int(sticky), result, ord(dtype.kind), dtype.itemsize),
            name="rescale",
        )
        return result

    def plan(self, triangle: Triangle) -> CudaPlan:
        return CudaPlan.build(self.gpu, triangle, self._tiling)

    def direct(self, matrix: Compressed, b: Any, dtype: DType) -> Any:
        if not (matrix.by_rows and all(array.flags.c_contiguous for array in matrix[:3])):
            raise NeedsGateError
        indptr, indices, data = map(self.adopt, matrix[:3])
        n, (k, log_columns, groups) = len(b), column_groups(b, dtype)
        log_lanes = log_lanes_for(data.size, n, WARP >> log_columns)
        tiles = -(-n // (THREADS >> log_columns + log_lanes))
        x, state = self.gpu.filled(b.shape, dtype, 0xFF), self.gpu.filled(2, np.uint64, 0xFF)
        self.gpu.launch(
            Unit("direct", data.dtype, dtype),
            min(tiles * groups, self.gpu.resident_blocks),
            *(indptr, int(indptr.itemsize == 8), indices, int(indices.itemsize == 8), data),
            *(n, data.size, int(matrix.lower), int(matrix.unit), int(matrix.check)),
            *(b, x, state, k, log_columns, log_lanes),
            shared=CLAIM_BYTES + THREADS * dtype.itemsize,
        )
        if to_host(state)[1] == 0:
            raise NeedsGateError
        return x
