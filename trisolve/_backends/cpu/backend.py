"""The CPU back end."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ..._data.arrays import packed, to_host
from ..._data.formats import DType, Route, carrier, complex_if, component, holds, own_format
from ..._data.triangle import Triangle
from ...kernels.cpu.convert import NO_PEAK, raise_peaks, rescale
from ...kernels.cpu.direct import solve_by_columns, solve_by_rows
from ...kernels.cpu.jit import Array
from ...kernels.cpu.lanes import COLUMNS
from ..base import PEAK_EXPONENT, Compressed, NeedsValidationError, Scaling
from ..pipeline import run
from .plan import CpuPlan
from .threads import share, threads_for

# With fewer entries in a row, a block's time goes to streaming b and x, and threads that split its
# columns only take cache lines from each other.
THREADED_ROW = 8


def _real_columns(array: Array) -> Array:
    columns = array[:, None] if array.ndim == 1 else array
    return carrier(columns.view(component(array.dtype)))


def _floating(array: Array, is_complex: bool) -> Array:
    return packed(array, complex_if(is_complex, own_format(array.dtype)))


def convert(
    source: Array,
    dtype: DType,
    *,
    take: Array | None = None,
    shifts: Array | None = None,
    peaks: Array | None = None,
    undo: bool = False,
    conjugate: bool = False,
    round_to_odd: bool = False,
) -> Array:
    """See ``Backend.convert``."""
    if take is not None:
        source = source.take(take, axis=0)
    if conjugate and source.dtype.kind == "c":
        source = source.conj()
    unscaled = shifts is None and peaks is None
    if unscaled and source.dtype == dtype:
        return packed(source, dtype)
    source = _floating(source, dtype.kind == "c")
    if unscaled and source.itemsize > 2 and holds(component(dtype), component(source.dtype)):
        return packed(source, dtype)
    result = np.empty(source.shape, dtype)
    parts = _real_columns(source)
    columns = np.zeros(parts.shape[1], np.int64)
    if peaks is not None:
        columns += np.repeat(PEAK_EXPONENT - peaks, len(columns) // len(peaks)) * (
            -1 if undo else 1
        )
    rescale(parts, shifts, columns, round_to_odd, _real_columns(result))
    return result


class CpuBackend:
    """See ``Backend``."""

    name = "cpu"
    # More columns pay for lanes of their own, and the matrix's own order streams them best.
    planned_columns: float = 3
    to_device = staticmethod(to_host)
    convert = staticmethod(convert)

    def __init__(self, threads: int | None) -> None:
        self._threads = threads

    def active(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def persistent(self, array: Array) -> Array:
        return array

    def synchronize(self) -> None:
        """Work on the host is done when its call returns."""

    def peaks(self, b: Array, weights: Array) -> Array:
        parts = _real_columns(_floating(b, b.dtype.kind == "c"))
        peaks = np.full(parts.shape[1], NO_PEAK)
        raise_peaks(parts, weights, peaks)
        return np.maximum(peaks[::2], peaks[1::2]) if b.dtype.kind == "c" else peaks

    def plan(self, triangle: Triangle) -> CpuPlan:
        return CpuPlan.build(triangle, self._threads)

    def solve(
        self, plan: CpuPlan, scaling: Scaling, route: Route, b: Array, conjugate: bool
    ) -> Array:
        if route.plain and b.ndim == 1 and scaling.rows is scaling.columns is None:
            return plan.solve(convert(b, route.x), route.x)
        return run(self, plan.solve, scaling, route, b, conjugate)

    def direct(self, matrix: Compressed, b: Array, dtype: DType) -> Array:
        indptr, indices, data = (np.ascontiguousarray(to_host(array)) for array in matrix[:3])
        if indptr[0] != 0:
            raise NeedsValidationError
        upper, k = None if matrix.lower else True, b.shape[1] if b.ndim == 2 else None
        arguments = indptr, indices, carrier(data), upper, matrix.unit or None, matrix.check
        x = np.empty(b.shape, dtype) if matrix.by_rows else b.copy()
        vectors = (b.reshape(-1), carrier(x).reshape(-1)) if matrix.by_rows else (x.reshape(-1),)
        solve, columns = solve_by_rows if matrix.by_rows else solve_by_columns, k or 1

        groups = -(-columns // COLUMNS)
        work = len(data) * groups if len(data) >= THREADED_ROW * len(b) else 0
        threads = min(groups, self._threads or threads_for(work))
        width = -(-groups // threads) * COLUMNS
        firsts, clean = iter(range(0, columns, width)), []

        def take_columns() -> None:
            for first in firsts:
                parts = (vector[first:] for vector in vectors)
                clean.append(solve(*arguments, *parts, k, min(width, columns - first)))

        share(take_columns, threads)
        if not all(clean):
            raise NeedsValidationError
        return x
