"""The solve for a sparse b, on the host: what ``in_passes`` does, on the stored entries alone."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from .._backends.cpu.convert import convert
from .._backends.cpu.ops import exponents_of, sizes_of
from .._backends.cpu.reach import ReachPlan
from .._data.formats import PEAK_EXPONENT, Route, component
from .._data.options import Options
from .._data.sparsity import rows_of
from .._data.triangle import Triangle
from .._data.validation import working_dtype
from .._types import HostArray
from ..kernels.cpu.convert import NO_PEAK
from .rounding import round_triangle


def _shifts(
    by_row: HostArray | None, rows: HostArray, by_column: HostArray | None, indptr: HostArray
) -> HostArray | None:
    """The exponent for each entry of CSC: its row's plus its column's; None stands for zeros."""
    own = None if by_row is None else by_row[rows]
    if by_column is None:
        return own
    return np.repeat(by_column, np.diff(indptr)) + (0 if own is None else own)


class SparseSolve:
    """A triangle or its transpose, rounded and scaled as for a dense b."""

    def __init__(self, triangle: Triangle, options: Options, transpose: bool) -> None:
        rounded = round_triangle(triangle, options, transpose)
        sparsity, data = triangle.sparsity, rounded.data
        self._scaling, self._permutation = rounded.scaling, sparsity.permutation
        if not transpose:
            sparsity, sources = sparsity.transposed()
            data = data[sources]
        self._plan = ReachPlan(sparsity, data)

    def _column_shifts(self, b: sp.csc_array) -> HostArray:
        """The exponent that scales each column, as ``ArrayOps.peaks`` leads to."""
        assert self._scaling.weights is not None
        sizes, peaks = sizes_of(b.data), np.full(b.shape[1], NO_PEAK, np.int16)
        exponents = exponents_of(sizes) + self._scaling.weights[b.indices]
        np.maximum.at(peaks, rows_of(b.T)[sizes > 0], exponents[sizes > 0])
        return PEAK_EXPONENT - peaks

    def _substitute(
        self, b: sp.csc_array, rhs: HostArray, route: Route
    ) -> tuple[HostArray, HostArray, HostArray]:
        """Solve for the values ``rhs`` at b's positions. Both sides have the order of A's rows."""
        order, rank = self._permutation or (None, None)
        rows = b.indices.astype(np.int32) if rank is None else rank[b.indices]
        pattern = b.indptr.astype(np.int64), rows
        if route.split:
            parts = [np.array(part) for part in (rhs.real, rhs.imag)]
            (indptr, rows, real), (_, _, imaginary) = (
                self._plan.substitute((*pattern, part), route.x) for part in parts
            )
            x = convert(np.stack([real, imaginary], 1).ravel(), component(route.result))
            x = x.view(route.result)
        else:
            indptr, rows, x = self._plan.substitute((*pattern, rhs), route.x)
        return indptr, rows if order is None else order[rows], x

    def solve(self, b: sp.csc_array, route: Route, conjugate: bool) -> sp.csc_array:
        """Solve for CSC without duplicates. ``conjugate`` solves with conj(A)."""
        rescaled = partial(convert, conjugate=conjugate and route.x.kind == "c")
        columns = self._column_shifts(b) if route.normalise else None
        shifts = _shifts(self._scaling.rows, b.indices, columns, b.indptr)
        rhs = rescaled(b.data, route.arithmetic, shifts=shifts, round_to_odd=route.x.itemsize == 2)
        indptr, rows, x = self._substitute(b, rhs, route)
        shifts = _shifts(self._scaling.columns, rows, None if columns is None else -columns, indptr)
        x = convert(rescaled(x, route.result, shifts=shifts), working_dtype(route.result))
        indptr = indptr.astype(sp.get_index_dtype(maxval=max(len(x), *b.shape)))
        result = sp.csc_array((x, rows, indptr), shape=b.shape)
        if self._permutation:
            result.sort_indices()
        return result
