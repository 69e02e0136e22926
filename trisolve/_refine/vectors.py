"""The vector operations of ``refine``, in double precision on the host or on a GPU.

No operation changes its arguments.
"""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .._backends.cuda.backend import CudaBackend, log_lanes_for
from .._backends.cuda.planner.layout import THREADS, WARP
from .._backends.cuda.source import Unit
from .._data.arrays import to_host
from .._data.formats import FLOAT64, DType


class HostVectors:
    def __init__(self, matrix: Any, dtype: DType) -> None:
        self._matrix, self._dtype = matrix, dtype

    def active(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # The iteration itself reports Inf and NaN.

    def copied(self, x: Any) -> Any:
        return np.array(to_host(x), self._dtype).reshape(self._matrix.shape[0])

    def zeros(self) -> Any:
        return np.zeros(self._matrix.shape[0], self._dtype)

    def multiply(self, x: Any) -> Any:
        return self._matrix @ x

    def add_multiple(self, y: Any, factor: complex, x: Any) -> Any:
        """y + factor x; None stands for zeros."""
        return factor * x if y is None else y + factor * x

    def dot(self, x: Any, y: Any) -> Any:
        return np.vdot(x, y)

    def largest(self, x: Any) -> float:
        return float(np.abs(x).max())

    def stacked(self, columns: list[Any]) -> Any:
        return np.stack(columns, axis=1)


class DeviceVectors:
    """See ``HostVectors``. Only the results of reductions come back to the host."""

    def __init__(self, matrix: Any, dtype: DType, ordinal: int) -> None:
        self._backend = CudaBackend(ordinal)
        self._gpu, self.active = self._backend.gpu, self._backend.active
        self._n, self._dtype, self._unit = matrix.shape[0], dtype, Unit("vectors", dtype, dtype)
        self._log_lanes = log_lanes_for(matrix.nnz, self._n)
        self._blocks = -(-self._n // THREADS)
        arrays = matrix.indptr, matrix.indices, matrix.data
        with self.active():
            self._matrix = [
                self._backend.adopt(array.astype(kind, copy=False))
                for array, kind in zip(arrays, (np.int64, np.int32, dtype), strict=True)
            ]

    def _call(self, name: str, size: int, dtype: DType, *arguments: Any) -> Any:
        result = self._gpu.cupy.empty(size, dtype)
        self._gpu.kernel(self._unit, name).launch(self._blocks, *arguments, result)
        return result

    def _reduce(self, name: str, dtype: DType, *vectors: Any) -> Any:
        blocks = self._gpu.kernel(self._unit, name).grid(self._blocks)
        return to_host(self._call(name, blocks * THREADS // WARP, dtype, *vectors, self._n))

    def copied(self, x: Any) -> Any:
        x = self._backend.adopt(x)
        packed = self._backend.convert(x, self._dtype).reshape(self._n)
        return self.stacked([packed]).reshape(self._n)

    def zeros(self) -> Any:
        return self._gpu.filled(self._n, self._dtype, 0)

    def multiply(self, x: Any) -> Any:
        arguments = *self._matrix, self._n, self._log_lanes, x
        return self._call("multiply", self._n, self._dtype, *arguments)

    def add_multiple(self, y: Any, factor: complex, x: Any) -> Any:
        parts = float(factor.real), float(factor.imag)
        return self._call("add_multiple", self._n, self._dtype, y, *parts, x, self._n)

    def dot(self, x: Any, y: Any) -> Any:
        return self._reduce("dot", self._dtype, x, y).sum()

    def largest(self, x: Any) -> float:
        return float(self._reduce("largest", FLOAT64, x).max())

    def stacked(self, columns: list[Any]) -> Any:
        result = self._gpu.cupy.empty((self._n, len(columns)), self._dtype)
        for j, column in enumerate(columns):
            arguments = column, self._n, len(columns), result.reshape(-1)[j:]
            self._gpu.kernel(self._unit, "place_column").launch(self._blocks, *arguments)
        return result


Vectors = HostVectors | DeviceVectors
