"""The CUDA back end."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..._data.arrays import device_of, like, on_device, to_current_device, to_host
from ..._data.sparsity import Sparsity
from ..._data.validation import INDEX_ARRAYS
from ..._types import Array, DeviceArray, DType, SparseMatrix
from ..base import Compressed, NeedsValidationError
from .arguments import indices_of
from .incomplete import factorise, schedule
from .machine import CudaMatrix
from .ops import DeviceOps
from .passes import DevicePasses
from .plan import CudaPlan
from .planner.choose import Candidate, choose, for_columns, reversed_candidate
from .planner.host import HOST_PASSES
from .products import multiply, sample
from .runtime import find_gpu
from .source import KernelSpec
from .team import Team

Planner = Callable[[Sparsity, int], Candidate]  # For so many columns at a time.
# A matrix on the host is set up there if it has fewer entries, which cannot repay CuPy's launches;
# or if it is a band this narrow, in which a GPU would find next to no rows to take side by side.
UPLOAD_PAYS, NARROW_BAND = 2**17, 32


def _upload_pays(major: Array, minor: Array, is_compressed: bool) -> bool:
    """For index arrays that need not be valid."""
    if minor.size < UPLOAD_PAYS or not (is_compressed or major.shape == minor.shape):
        return False
    if on_device(major) or on_device(minor):  # Another GPU's.
        return True
    entries = np.linspace(0, minor.size - 1, 1024).astype(major.dtype if is_compressed else int)
    own = major.searchsorted(entries, "right") - 1 if is_compressed else major[entries]
    return bool(abs(own.astype(np.int64) - minor[entries].astype(np.int64)).max() > NARROW_BAND)


class CudaBackend(DeviceOps):
    """The ``Backend`` of the GPU with this number, or of the current one.

    Benchmarks and tests pass a ``planner`` that picks another candidate. Without ``sets_up``, all
    set-up runs on the host.
    """

    folds_order = True

    def __init__(
        self, ordinal: int | None, planner: Planner | None = None, sets_up: bool = True
    ) -> None:
        super().__init__(gpu := find_gpu(ordinal))
        self.name, self._sets_up = f"cuda:{gpu.ordinal}", sets_up
        self._planner = planner
        self.active, self.setup_stream = gpu.active, gpu.setup_stream
        self.synchronize = gpu.synchronize
        self.sample, self.multiply = partial(sample, gpu), partial(multiply, gpu)
        self.schedule, self.factorise = schedule, partial(factorise, gpu)
        self.whole_matrix = partial(CudaMatrix, gpu)

    def on_host(self) -> "CudaBackend":
        return CudaBackend(self.gpu.ordinal, sets_up=False) if self._sets_up else self

    def sets_up(self, matrix: SparseMatrix | Sparsity) -> bool:
        names = INDEX_ARRAYS[form := getattr(matrix, "format", "csr")]
        major, minor = arrays = [getattr(matrix, name) for name in names]
        if not all(getattr(a, "ndim", 0) == 1 and a.dtype.kind in "iu" and a.size for a in arrays):
            return False
        is_here = device_of(minor) == self.gpu.ordinal
        return self._sets_up and (is_here or _upload_pays(major, minor, form != "coo"))

    def to_device(self, array: DeviceArray) -> DeviceArray:
        if not isinstance(array, self.gpu.cupy.ndarray):
            return to_current_device(array)
        if array.data.device_id != self.gpu.ordinal:
            raise ValueError(
                f"an array is on cuda:{array.device.id} and the solve runs on {self.name}; copy it "
                f"there with cupy.asarray inside `with cupy.cuda.Device({self.gpu.ordinal})`"
            )
        return array

    def tile(self, sparsity: Sparsity, columns: int) -> Candidate:
        if self._planner:
            return self._planner(sparsity, columns)
        passes = DevicePasses(self.gpu) if on_device(sparsity.indices) else HOST_PASSES
        return choose(sparsity, columns, passes)

    def plan(self, sparsity: Sparsity, tiling: Candidate) -> CudaPlan:
        if (other := tiling.graph.sparsity).lower != sparsity.lower:
            # After a lack of memory, one of the two may lie on the host.
            own, columns = sparsity.moved(partial(like, other.indices)), tiling.estimate.columns
            tiling = reversed_candidate(tiling, own) or self.tile(sparsity, columns)
        return CudaPlan(self.gpu, sparsity, tiling)

    def setup_threads(self, entries: int) -> int:
        """The current GPU and stream belong to the calling thread."""
        return 1

    def pick(self, planned: Callable[[int], Any], k: int, items: int, once: bool) -> CudaPlan:
        return for_columns(planned, k, items)

    def direct(self, matrix: Compressed, data: Array, b: DeviceArray, dtype: DType) -> DeviceArray:
        arrays = matrix.indptr, matrix.indices, data
        if not (matrix.by_rows and all(array.flags.c_contiguous for array in arrays)):
            raise NeedsValidationError
        indptr, indices, data = map(self.to_device, arrays)
        n, k = len(b), b.size // len(b)
        kernel = self.gpu.kernel(KernelSpec("direct", data.dtype, dtype))
        team = Team.of(n, data.size, k, kernel.resident_blocks)
        x = self.gpu.cupy.ndarray(b.shape, dtype)
        self.gpu.fill_with_sentinel(x.data, x.nbytes)
        state = self.gpu.all_ones(2, np.uint64)  # The ticket, and a flag that bad input clears.
        kernel.launch(
            -(-n // team.tile_rows) * -(-k >> team.log_columns),
            *(*indices_of(indptr), *indices_of(indices), data),
            *(n, data.size, int(matrix.lower), int(matrix.unit), int(matrix.check)),
            *(b, x, state, k, *team),
        )
        if to_host(state)[1] == 0:
            raise NeedsValidationError
        return x
