"""A x = b as ``refine`` sees it, in NumPy or CuPy arrays of double precision.

Powers of two bring each row's largest entry near 1, and then the largest entry of b too. They
change no digit, and no row's residual can overflow or vanish beside another's. x and every
residual are in these units. No method changes its arguments.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from .._backends.base import PEAK_EXPONENT
from .._backends.choose import backend_at
from .._backends.cpu.convert import convert
from .._data.arrays import on_device, to_host
from .._data.validation import as_dense
from .._types import Array, DType, HostArray
from ..kernels.cpu.jit import import_late
from .backward_error import exact_residual, largest_parts, normwise

_WIDEST_SPREAD = 1000  # Of the rows' exponents in ``weights``. Smaller rows count as this small.
_DROWNS = 16  # A solved row whose residual is this many times the unsolved ones is hidden from M.
_HUGE = 2.0**36  # A smaller x, beside b / d, leaves rounding errors far below 1% of b.


class Column(NamedTuple):
    """A right-hand side."""

    values: Array
    peak: Array  # From ``ArrayOps.peaks``: it leads from the caller's x to this column's, and back.
    size: float  # Its norm with ``System.weights``.
    size_by_rows: float  # max|b / d|


class Iterate(NamedTuple):
    x: Array
    residual: Array


def largest(vector: Array) -> float:
    """The infinity norm. A NaN wins."""
    return float(abs(vector).max())


def _row_exponents(matrix: sp.csr_array) -> HostArray:
    """The exponent of each row's largest entry. An empty row gets the smallest of the others."""
    sizes, stored = np.zeros(matrix.shape[0]), np.diff(matrix.indptr) > 0
    sizes[stored] = np.maximum.reduceat(largest_parts(matrix.data), matrix.indptr[:-1][stored])
    exponents = np.frexp(sizes)[1].astype(np.int16)
    exponents[sizes == 0] = exponents[sizes > 0].min(initial=1024)
    return exponents


class System:
    """A, its approximate inverse M, and the errors of an x. Use it inside ``active()``.

    ``weights`` undoes the scaling of the rows, up to a common factor. ``xp`` is NumPy or CuPy.
    """

    def __init__(
        self, matrix: sp.csr_array, M: LinearOperator, dtype: DType, gpu: int | None
    ) -> None:
        self._M, self.dtype, self._n = M, dtype, matrix.shape[0]
        self._backend = backend_at(gpu)
        self.xp: Any = np if gpu is None else import_late("cupy")
        with self.active():
            exponents = _row_exponents(matrix)
            data = convert(matrix.data, dtype, shifts=np.repeat(-exponents, np.diff(matrix.indptr)))
            scaled = type(matrix)((data, matrix.indices, matrix.indptr), matrix.shape)
            sums = abs(scaled) @ np.ones(self._n)
            spread = np.maximum(exponents - exponents.max(), -_WIDEST_SPREAD)
            weights = np.ldexp(1.0, spread - spread.min() // 2)
            self._norm = largest(weights * sums)

            sparse = None if gpu is None else import_late("cupyx.scipy.sparse")
            self._scaled, self._matrix = scaled, sparse.csr_matrix(scaled) if sparse else scaled
            to_device = self._backend.to_device
            self.weights, self._sums = to_device(weights), to_device(sums)
            self._divisors = to_device(np.where(sums == 0, 1, sums))
            self._up, self._down = to_device(exponents), to_device(-exponents)
            self._to_one = to_device(exponents + PEAK_EXPONENT)

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._backend.active(), np.errstate(all="ignore"):  # The errors report Inf and NaN.
            yield

    def _converted(self, vector: Array, **scaling: Any) -> Array:
        return self._backend.convert(vector, self.dtype, **scaling)

    def column(self, b: Array, rows_scaled: bool = False) -> Column:
        """A right-hand side from one of the caller's, or from a residual, whose rows are scaled."""
        b, shifts = self._converted(b), self._down * 0 if rows_scaled else self._down
        peak = self._backend.peaks(b, shifts)
        values = self._converted(b, shifts=shifts, peaks=peak)
        sizes = largest(self.weights * values), largest(values / self._divisors)
        return Column(values, peak, *sizes)

    def solution(self, b: Column, x: Array) -> Array:
        """x in the caller's units."""
        return self._converted(x, peaks=b.peak, undo=True)

    def multiply(self, x: Array) -> Array:
        return self._matrix @ x

    def precondition(self, residual: Array) -> Array:
        """Apply M, to a vector whose largest entry is near 1: M may have little range."""
        peak = self._backend.peaks(residual, self._to_one)
        solved = self._M.matvec(self._converted(residual, shifts=self._up, peaks=peak))
        solved = self._backend.to_device(
            solved if on_device(solved) else np.asarray(as_dense(solved, "M @ b"), self.dtype)
        )
        return self._converted(solved.reshape(self._n), peaks=peak, undo=True)

    def iterate(self, b: Column, x: Array) -> Iterate:
        """x as the caller would get it, which may be subnormal or Inf there, with its residual."""
        x = self._converted(self.solution(b, x), peaks=b.peak)
        return Iterate(x, b.values - self.multiply(x))

    def length(self, vector: Array) -> float:
        """The 2-norm, of entries whose squares may be out of range."""
        power = math.ldexp(1, max(math.frexp(largest(vector))[1] - 1, -1022))
        scaled = vector * (1 / power)
        return math.sqrt(self.dot(scaled, scaled).real) * power

    def dot(self, first: Array, second: Array) -> complex:
        return self.xp.vdot(first, second).item()

    def normwise_error(self, b: Column, at: Iterate) -> float:
        return normwise(largest(self.weights * at.residual), self._norm, largest(at.x), b.size)

    def _row_errors(self, b: Column, at: Iterate) -> Array:
        """|r[i]| / (d[i] max|x| + |b[i]|), where d[i] is the sum of |A[i, :]|."""
        scales = self._sums * largest(at.x) + abs(b.values)
        return abs(at.residual) / (scales + sys.float_info.min)

    def unsolved(self, b: Column, at: Iterate, floor: float) -> Array:
        """The residual, without the rows at or below the floor that would drown the others."""
        if not floor:
            return at.residual
        sizes, above = self.weights * abs(at.residual), self._row_errors(b, at) > floor
        return at.residual * (above | (_DROWNS * largest(sizes * above) > sizes))

    def row_error(self, b: Column, at: Iterate) -> float:
        return largest(self._row_errors(b, at))

    def unexplained(self, b: Column, residual: Array) -> float:
        """max|r / d| over max|b / d|. Unlike the errors, it does not fall as x grows."""
        return largest(residual / self._divisors) / b.size_by_rows

    def exact_residual(self, b: Column, parts: Sequence[Array]) -> Array:
        """The residual of the sum of these vectors, with one rounding. It is slow."""
        exact = exact_residual(self._scaled, [*map(to_host, parts)], to_host(b.values))
        return self._backend.to_device(exact)

    def certain_residual(self, b: Column, at: Iterate) -> Array:
        """The residual; the exact one if x is so huge that rounding could cancel b by chance."""
        is_huge = largest(at.x) > _HUGE * b.size_by_rows
        return self.exact_residual(b, [at.x]) if is_huge else at.residual
