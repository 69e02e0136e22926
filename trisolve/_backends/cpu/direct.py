"""Substitution on CSR or CSC as it is: for small triangles, blocks, batches and one-off values."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from ..._data.arrays import Layout
from ..._data.formats import Route, carrier
from ..._data.sparsity import Permutation, Sparsity
from ..._types import DType, HostArray, Out
from ...kernels.cpu.batch import solve_across, solve_in_turn
from ...kernels.cpu.calls import KernelCall
from ...kernels.cpu.direct import solve_by_columns, solve_by_rows
from ...kernels.cpu.lanes import COLUMNS, WIDTH
from ..base import Call, Compressed, NeedsValidationError, Plan, PlanSolve, Scaling
from ..passes import in_order, in_passes
from .ops import HOST
from .pacing import Pacers
from .threads import in_ranges, threads_that_pay

# With fewer entries in a row, a block's time goes to streaming b and x, and threads that split its
# columns only take cache lines from each other.
THREADED_ROW = 8
FEWEST_ACROSS = WIDTH // 2  # The items that pay for a whole vector of lanes.
ACROSS_GAIN = 3  # With lanes across the items, an entry takes so many times less.


class DirectPlan(Plan):
    """The plan that visits rows in the matrix's own order, and so reads its values as they are."""

    def __init__(
        self, matrix: Compressed, threads: int | None, permutation: Permutation | None = None
    ) -> None:
        self._by_rows, self._threads, self._permutation = matrix.by_rows, threads, permutation
        flags = (
            int(matrix.unit),
            int(matrix.check),
            int(matrix.regular),
        )  # As a ``KernelCall`` needs.
        self._reading = matrix.indptr, matrix.indices, None if matrix.lower else 1, *flags
        self._kernel = partial(
            solve_by_rows if matrix.by_rows else solve_by_columns, *self._reading
        )
        self._pacers = Pacers()

    @property
    def info(self) -> dict[str, Any]:
        return {"tiling": "none", "tiles": 1, "parallelism": 1.0, "threads": 1}

    def sources(self, sparsity: Sparsity) -> None:
        return None

    def slots(self, sparsity: Sparsity) -> HostArray:
        return np.arange(sparsity.nnz, dtype=sparsity.offset_dtype)

    def bind(self, values: Layout, scaling: Scaling, call: Call) -> PlanSolve:
        substitute = in_order(HOST, self.substitute, self._permutation)
        return in_passes(HOST, substitute, scaling, call.route, call.conjugate)

    def substitution(self, values: HostArray, b: HostArray, x: HostArray) -> KernelCall | None:
        if self._permutation or not self._by_rows:
            return None
        return KernelCall(solve_by_rows, (*self._reading, carrier(values), b, x, None, 1), b, x)

    def takes(self, route: Route) -> bool:
        """Whether it can solve by this route. CSC adds up in x, so x cannot be narrow."""
        return self._by_rows or not route.rounds_x

    def substitute(
        self, values: HostArray, b: HostArray, dtype: DType, out: Out = None
    ) -> HostArray:
        x = np.empty(b.shape, dtype) if out is None else out
        if not self._by_rows:
            x[...] = b
        k = None if b.ndim == 1 or b.shape[-1] == 1 else b.shape[-1]
        solve = self._batch if b.ndim > 2 else self._columns
        if not solve(carrier(values), b, carrier(x), k):
            raise NeedsValidationError
        return x

    def _columns(self, values: HostArray, b: HostArray, x: HostArray, k: int | None) -> bool:
        if k is None or k <= COLUMNS:
            return self._kernel(values, b.ravel(), x.ravel(), k, k or 1)
        return self._in_groups(values, b.ravel(), x.ravel(), k)

    def _in_groups(self, values: HostArray, b: HostArray, x: HostArray, k: int) -> bool:
        def solve(first: int, stop: int) -> bool:
            start, end = first * COLUMNS, min(stop * COLUMNS, k)
            return self._kernel(values, b[start:], x[start:], k, end - start)

        groups, n = -(-k // COLUMNS), len(b) // k
        work = len(values) * groups if len(values) >= THREADED_ROW * n else 0
        return self._in_ranges(solve, groups, work, (values.dtype, x.dtype, k))

    def _batch(self, values: HostArray, b: HostArray, x: HostArray, k: int | None) -> bool:
        """Solve each item of a batch. Only a ``Pattern`` has those, so the matrix is valid."""
        own = np.arange(math.prod(values.shape[:-1])).reshape(values.shape[:-1])
        which = np.broadcast_to(own, b.shape[:-2]).flatten()
        values = values.reshape(own.size, values.shape[-1])
        b, x = b.reshape(len(which), -1), x.reshape(len(which), -1)
        by_rows, by_columns = (True, None) if self._by_rows else (None, True)
        across = k is None and by_rows and len(which) >= FEWEST_ACROSS

        def solve(first: int, stop: int) -> bool:
            items = which[first:stop], b[first:stop], x[first:stop]
            if not across:
                return solve_in_turn(by_rows, by_columns, *self._reading, values, *items, k)
            scratch = np.empty(2 * WIDTH, np.int64), np.empty(WIDTH * x.shape[1], x.dtype)
            solve_across(*self._reading[:4], values, *items, *scratch)
            return True

        work = len(which) * values.shape[1]
        work = work // ACROSS_GAIN if across else work * -(-(k or 1) // COLUMNS)
        return self._in_ranges(solve, len(which), work, (values.dtype, x.dtype, x.shape))

    def _in_ranges(
        self, solve: Callable[[int, int], bool], count: int, work: int, kind: Hashable
    ) -> bool:
        """Share so many independent parts, of so many entries in all, among threads."""
        if self._threads:
            return all(in_ranges(solve, count, self._threads))
        return all(self._pacers.run(kind, partial(in_ranges, solve, count), threads_that_pay(work)))
