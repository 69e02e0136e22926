"""The CUDA back end."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..._data.arrays import device_of, to_current_device, to_host
from ..._data.sparsity import Sparsity
from ..._types import Array, DeviceArray, DType
from ..base import Compressed, NeedsValidationError
from .ops import DeviceOps
from .paths import find_space
from .plan import CudaPlan
from .planner.choose import Candidate, choose, for_columns
from .products import multiply, sample
from .runtime import find_gpu
from .source import KernelSpec
from .team import Team

Planner = Callable[[Sparsity, int], Candidate]  # For so many columns at a time.
# A matrix on the host with fewer entries is set up there: that is quicker than CuPy's launches.
UPLOAD_PAYS = 2**16


class CudaBackend(DeviceOps):
    """The ``Backend`` of the GPU with this number, or of the current one.

    Benchmarks and tests pass a ``planner`` that picks another candidate, or ``sleeps`` for the
    other back-off of ``KernelSpec``. Without ``sets_up``, all set-up runs on the host.
    """

    folds_order = True

    def __init__(
        self,
        ordinal: int | None,
        planner: Planner | None = None,
        sleeps: bool = False,
        sets_up: bool = True,
    ) -> None:
        super().__init__(gpu := find_gpu(ordinal))
        self.name, self._sleeps, self._sets_up = f"cuda:{gpu.ordinal}", sleeps, sets_up
        self._planner = planner or partial(choose, space_finder=partial(find_space, gpu))
        self.active, self.setup_stream = gpu.active, gpu.setup_stream
        self.synchronize = gpu.synchronize
        self.sample, self.multiply = partial(sample, gpu), partial(multiply, gpu)

    def sets_up(self, entries: Array) -> bool:
        least = 1 if device_of(entries) == self.gpu.ordinal else UPLOAD_PAYS
        return self._sets_up and entries.size >= least

    def to_device(self, array: DeviceArray) -> DeviceArray:
        if not isinstance(array, self.gpu.cupy.ndarray):
            return to_current_device(array)
        if array.data.device_id != self.gpu.ordinal:
            raise ValueError(
                f"an array is on cuda:{array.device.id} and the solve runs on {self.name}; copy it "
                f"there with cupy.asarray inside `with cupy.cuda.Device({self.gpu.ordinal})`"
            )
        return array

    def plan(self, sparsity: Sparsity, columns: int) -> CudaPlan:
        return CudaPlan(self.gpu, sparsity, self._planner(sparsity, columns), self._sleeps)

    def pick(self, planned: Callable[[int], Any], k: int, items: int, once: bool) -> CudaPlan:
        return for_columns(planned, k, items)

    def direct(self, matrix: Compressed, data: Array, b: DeviceArray, dtype: DType) -> DeviceArray:
        arrays = matrix.indptr, matrix.indices, data
        if not (matrix.by_rows and all(array.flags.c_contiguous for array in arrays)):
            raise NeedsValidationError
        indptr, indices, data = map(self.to_device, arrays)
        n, k = len(b), b.size // len(b)
        kernel = self.gpu.kernel(KernelSpec("direct", data.dtype, dtype, sleeps=self._sleeps))
        team = Team.of(n, data.size, k, kernel.resident_blocks)
        x = self.gpu.cupy.ndarray(b.shape, dtype)
        self.gpu.fill_with_sentinel(x.data, x.nbytes)
        state = self.gpu.all_ones(2, np.uint64)  # The ticket, and a flag that bad input clears.
        kernel.launch(
            -(-n // team.tile_rows) * -(-k >> team.log_columns),
            *(indptr, int(indptr.itemsize == 8), indices, int(indices.itemsize == 8), data),
            *(n, data.size, int(matrix.lower), int(matrix.unit), int(matrix.check)),
            *(b, x, state, k, *team),
        )
        if to_host(state)[1] == 0:
            raise NeedsValidationError
        return x
