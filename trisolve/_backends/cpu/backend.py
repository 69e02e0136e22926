"""The CPU back end."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ..._data.arrays import to_host
from ..._data.sparsity import Sparsity
from ..._types import Array, DType, HostArray, SparseMatrix
from ...kernels.cpu.lanes import COLUMNS, ROW_COLUMNS
from ..base import Compressed, NeedsValidationError, Plan
from .cores import usable_cores
from .direct import DirectPlan
from .incomplete import factorise, schedule
from .machine import CpuMatrix
from .ops import HostOps
from .plan import PackedPlan
from .products import multiply, sample
from .tilings import Tiling, choose

# With fewer entries, a packed plan saves a microsecond or two on each solve. That repays neither
# the planning nor the seconds that its kernels take to compile.
FEWEST_PACKED = 2000
FEWEST_SET_UP_TOGETHER = 30_000  # Below that, set-up is mostly Python, which holds the GIL.
_NO_CONTEXT = nullcontext()


class CpuBackend(HostOps):
    """The ``Backend`` of the host, which uses up to so many threads; for None, as many as pay."""

    name = "cpu"
    folds_order = False
    to_device = staticmethod(to_host)
    sample = staticmethod(sample)
    multiply = staticmethod(multiply)
    schedule = staticmethod(schedule)
    factorise = staticmethod(factorise)

    def __init__(self, threads: int | None) -> None:
        self._threads = threads

    def on_host(self) -> "CpuBackend":
        return self

    def active(self, owner: object = None) -> AbstractContextManager[object]:
        return _NO_CONTEXT

    def setup_stream(self) -> AbstractContextManager[object]:
        return _NO_CONTEXT

    def sets_up(self, matrix: SparseMatrix | Sparsity) -> bool:
        return False

    def synchronize(self) -> None:
        """Work on the host is done when its call returns."""

    def setup_threads(self, entries: int) -> int:
        return 1 if entries < FEWEST_SET_UP_TOGETHER else self._threads or usable_cores()

    def tile(self, sparsity: Sparsity, columns: int) -> Tiling | None:
        """None stands for the matrix's own order."""
        is_packed = columns == 1 and sparsity.nnz >= FEWEST_PACKED
        return choose(sparsity) if is_packed else None

    def plan(self, sparsity: Sparsity, tiling: Tiling | None) -> Plan:
        if tiling:
            if tiling.lower != sparsity.lower:
                tiling = Tiling.cut(tiling.name, sparsity, tiling.cells.reversed())
            return PackedPlan.build(sparsity, tiling, self._threads)
        matrix = Compressed.of(sparsity)
        if sparsity.nnz < FEWEST_PACKED:  # With SciPy's dtype it shares the one-shot call's kernel.
            matrix = matrix._replace(indptr=matrix.indptr.astype(np.int32))
        return DirectPlan(matrix, self._threads, sparsity.permutation)

    def pick(self, planned: Callable[[int], Any], k: int, items: int, once: bool) -> Plan:
        """Choose the packed plan for few columns, unless packing would serve a single solve.

        The matrix's own order streams a wide block best.
        """
        return planned(1 if k <= ROW_COLUMNS and not once else COLUMNS)

    def whole_matrix(self, indptr: HostArray, indices: HostArray, values: HostArray) -> CpuMatrix:
        return CpuMatrix(self._threads, indptr, indices, values)

    def direct(self, matrix: Compressed, data: Array, b: HostArray, dtype: DType) -> HostArray:
        indptr, indices, data = (
            np.ascontiguousarray(to_host(a)) for a in (matrix.indptr, matrix.indices, data)
        )
        if indptr[0] != 0:
            raise NeedsValidationError
        plan = DirectPlan(matrix._replace(indptr=indptr, indices=indices), self._threads)
        return plan.substitute(data, b, dtype)
