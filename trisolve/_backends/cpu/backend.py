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
from .direct import DirectPlan
from .ops import HostOps
from .plan import PackedPlan
from .products import multiply, sample
from .tilings import choose

# Each width of the packed kernel takes seconds to compile, which fewer entries do not repay.
PACKED_BLOCK_ENTRIES = 2000
_NO_CONTEXT = nullcontext()


class CpuBackend(HostOps):
    """The ``Backend`` of the host, which uses up to so many threads; for None, as many as pay."""

    name = "cpu"
    folds_order = False
    to_device = staticmethod(to_host)
    sample = staticmethod(sample)
    multiply = staticmethod(multiply)

    def __init__(self, threads: int | None) -> None:
        self._threads = threads

    def active(self, owner: object = None) -> AbstractContextManager[object]:
        return _NO_CONTEXT

    def setup_stream(self) -> AbstractContextManager[object]:
        return _NO_CONTEXT

    def sets_up(self, matrix: SparseMatrix | Sparsity) -> bool:
        return False

    def synchronize(self) -> None:
        """Work on the host is done when its call returns."""

    def plan(self, sparsity: Sparsity, columns: int) -> Plan:
        if columns == 1:
            return PackedPlan.build(sparsity, choose(sparsity), self._threads)
        return DirectPlan(Compressed.of(sparsity), self._threads, sparsity.permutation)

    def pick(self, planned: Callable[[int], Any], k: int, items: int, once: bool) -> Plan:
        """Choose the packed plan for few columns, unless packing would serve a single solve.

        The matrix's own order streams a wide block best.
        """
        if k <= ROW_COLUMNS and not once:
            packed = planned(1)
            if k == 1 or packed.entries >= PACKED_BLOCK_ENTRIES:
                return packed
        return planned(COLUMNS)

    def direct(self, matrix: Compressed, data: Array, b: HostArray, dtype: DType) -> HostArray:
        indptr, indices, data = (
            np.ascontiguousarray(to_host(a)) for a in (matrix.indptr, matrix.indices, data)
        )
        if indptr[0] != 0:
            raise NeedsValidationError
        plan = DirectPlan(matrix._replace(indptr=indptr, indices=indices), self._threads)
        return plan.substitute(data, b, dtype)
