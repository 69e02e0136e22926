"""The CUDA back end."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._data.arrays import to_current_device, to_host
from ..._data.sparsity import Sparsity
from ..._types import DType
from ..base import Compressed, NeedsValidationError
from .plan import CudaPlan
from .planner.choose import Candidate, choose, for_columns
from .products import multiply, sample
from .runtime import find_gpu
from .scaling import peak_finder, rescale
from .source import KernelSpec
from .team import Team
from .values import DeviceValues

Planner = Callable[[Sparsity, int], Candidate]  # For so many columns at a time.


class CudaBackend:
    """See ``Backend``.

    Benchmarks and tests pass a ``planner`` that picks another candidate, or ``sleeps`` for the
    other back-off of ``KernelSpec``.
    """

    folds_order = True

    def __init__(
        self, ordinal: int | None, planner: Planner = choose, sleeps: bool = False
    ) -> None:
        self.gpu, self._planner, self._sleeps = find_gpu(ordinal), planner, sleeps
        self.name = f"cuda:{self.gpu.ordinal}"
        self.active, self.persistent = self.gpu.active, self.gpu.persistent
        self.synchronize, self.aside = self.gpu.synchronize, self.gpu.aside
        self.values = DeviceValues(self.gpu)

    def to_device(self, array: Any) -> Any:
        if not isinstance(array, self.gpu.cupy.ndarray):
            return to_current_device(array)
        if array.data.device_id != self.gpu.ordinal:
            raise ValueError(
                f"an array is on cuda:{array.device.id} and the solve runs on {self.name}; copy it "
                f"there with cupy.asarray inside `with cupy.cuda.Device({self.gpu.ordinal})`"
            )
        return array

    def peaks(self, b: Any, weights: Any) -> Any:
        peaks = self.gpu.filled(b.size // len(b), np.int32, 0xFF)
        peak_finder(self.gpu, b)(b, weights, peaks)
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
        round_to_odd: bool = False,
        out: Any = None,
    ) -> Any:
        unchanged = take is None and shifts is None and peaks is None and not conjugate
        if unchanged and out is None and source.dtype == dtype and source.flags.c_contiguous:
            return source
        flags = -1 if undo else 1, int(conjugate), int(round_to_odd)
        result = self.gpu.cupy.ndarray(source.shape, dtype) if out is None else out
        rescale(self.gpu, source, result, take, shifts, peaks, *flags)
        return result

    def plan(self, sparsity: Sparsity, columns: int) -> CudaPlan:
        return CudaPlan(self.gpu, sparsity, self._planner(sparsity, columns), self._sleeps)

    def pick(self, planned: Callable[[int], Any], k: int, items: int, once: bool) -> CudaPlan:
        return for_columns(planned, k, items)

    def direct(self, matrix: Compressed, data: Any, b: Any, dtype: DType) -> Any:
        arrays = matrix.indptr, matrix.indices, data
        if not (matrix.by_rows and all(array.flags.c_contiguous for array in arrays)):
            raise NeedsValidationError
        indptr, indices, data = map(self.to_device, arrays)
        n, k = len(b), b.size // len(b)
        kernel = self.gpu.kernel(KernelSpec("direct", data.dtype, dtype, sleeps=self._sleeps))
        team = Team.of(n, data.size, k, kernel.resident_blocks)
        x, state = self.gpu.filled(b.shape, dtype, 0xFF), self.gpu.filled(2, np.uint64, 0xFF)
        kernel.launch(
            -(-n // team.tile_rows) * -(-k >> team.log_columns),
            *(indptr, int(indptr.itemsize == 8), indices, int(indices.itemsize == 8), data),
            *(n, data.size, int(matrix.lower), int(matrix.unit), int(matrix.check)),
            *(b, x, state, k, *team),
        )
        if to_host(state)[1] == 0:
            raise NeedsValidationError
        return x

    def sample(self, entries: tuple[Any, ...], left: Any, right: Any, out: Any) -> None:
        sample(self.gpu, entries, left, right, out)

    def multiply(self, groups: tuple[Any, ...], values: Any, x: Any, out: Any) -> None:
        multiply(self.gpu, groups, values, x, out)
