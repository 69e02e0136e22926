"""A x = b as ``refine`` sees it, in NumPy or CuPy arrays of double precision.

Powers of two bring each row's largest entry near 1, and then the largest entry of b too. They
change no digit, and no row's residual can overflow or vanish beside another's. x and every
residual are in these units. No method changes its arguments.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .._backends.base import Backend
from .._backends.machine import Application
from .._backends.residual import exact_residual
from .._data.arrays import array_module
from .._data.formats import PEAK_EXPONENT
from .._data.indexing import largest_of, taken
from .._data.sparsity import rows_of
from .._krylov.loop import Operands
from .._krylov.operands import as_result, whole_matrix
from .._solve.reading import Source
from .._types import Array, DType
from .backward_error import largest_parts, normwise
from .judge import Judge, largest, share

_WIDEST_SPREAD = 1000  # Of the rows' exponents in ``weights``. Smaller rows count as this small.
_DROWNS = 16  # A solved row whose residual is this many times the unsolved ones is hidden from M.


class Column(NamedTuple):
    """A right-hand side."""

    values: Array
    peak: Array  # From ``ArrayOps.peaks``: it leads from the caller's x to this column's, and back.
    size: float  # Its norm with ``System.weights``.
    size_by_rows: float  # max|b / d|
    given: Array  # Before any scaling.


class Iterate(NamedTuple):
    x: Array
    residual: Array
    parts: tuple[Array, ...] = ()  # For ``ExtendedSystem``: x with all its digits, as a sum.


def _row_exponents(values: Array, rows: Array, n: int) -> Array:
    """The exponent of each row's largest entry. An empty row gets the smallest of the others."""
    xp, sizes = array_module(values), largest_of(largest_parts(values), rows, n)
    exponents = xp.frexp(sizes)[1]
    least = xp.where(sizes > 0, exponents, 1024).min()
    return xp.where(sizes == 0, least, exponents).astype(np.int16)


class System:
    """A, and the errors of an x. Use it inside ``active()``.

    ``weights`` undoes the scaling of the rows, up to a common factor. ``xp`` is NumPy or CuPy.
    """

    def __init__(self, source: Source, dtype: DType, backend: Backend) -> None:
        self._source, self.dtype, self._backend = source, dtype, backend
        n = self._n = len(source.indptr) - 1
        with self.active():
            source = source.fetched_by(backend)
            xp = self.xp = array_module(source.data)
            values, rows = source.in_double(), rows_of(source)
            exponents = _row_exponents(values, rows, n)
            self._scaled = source._replace(
                data=backend.convert(values, dtype, shifts=taken(-exponents, rows))
            )
            self._matrix = self._scaled.to_matrix()
            self._whole = whole_matrix(backend, self._scaled, dtype)
            spread = xp.maximum(exponents - exponents.max(), -_WIDEST_SPREAD).astype(np.int32)
            self.weights = xp.ldexp(xp.ones(n), spread - spread.min() // 2)
            self.judge = Judge(self._matrix, rows, self.weights)
            self._sums = self.judge.alike.rows
            self._norm = largest(self.weights * self._sums)
            self._divisors = xp.where(self._sums == 0, 1.0, self._sums)
            self._up, self._down, self._to_one = exponents, -exponents, exponents + PEAK_EXPONENT

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._backend.active(), np.errstate(all="ignore"):  # The errors report Inf and NaN.
            yield

    def _converted(self, vector: Array, **scaling: Any) -> Array:
        return self._backend.convert(vector, self.dtype, **scaling)

    def column(self, given: Array, rows_scaled: bool = False) -> Column:
        """A right-hand side from one of the caller's, or from a residual, whose rows are scaled."""
        b, shifts = self._converted(given), self._down * 0 if rows_scaled else self._down
        peak = self._backend.peaks(b, shifts)
        values = self._converted(b, shifts=shifts, peaks=peak)
        sizes = largest(self.weights * values), largest(values / self._divisors)
        return Column(values, peak, *sizes, given)

    def solution(self, peak: Array, x: Array) -> Array:
        """x in the caller's units, for the column that has this peak."""
        return self._converted(x, peaks=peak, undo=True)

    def multiply(self, x: Array) -> Array:
        return self._matrix @ x

    def has_balanced_columns(self) -> bool:
        """Whether each adds up to zero, but for rounding."""
        sums, sizes = (own.T @ self.weights for own in (self._matrix, self.judge.sizes))
        return share(sums, sizes) <= 2 * sys.float_info.epsilon

    def operands(self, M: Application) -> Operands:
        """For a Krylov loop on the scaled rows."""
        return Operands(self._backend, self._whole, M)

    def solved(self, M: Callable[[Array], Any], residual: Array) -> Array:
        """Apply M, to a vector whose largest entry is near 1: M may have little range."""
        peak = self._backend.peaks(residual, self._to_one)
        solved = M(self._converted(residual, shifts=self._up, peaks=peak))
        return self._converted(as_result(self._backend, solved, residual), peaks=peak, undo=True)

    def representable(self, b: Column, x: Array) -> Array:
        """x as the caller would get it, which may be subnormal or Inf there."""
        return self._converted(self.solution(b.peak, x), peaks=b.peak)

    def iterate(self, b: Column, x: Array) -> Iterate:
        """The representable x, with its residual."""
        x = self.representable(b, x)
        return Iterate(x, b.values - self.multiply(x))

    def start(self, b: Column, x0: Array | None = None) -> Iterate:
        """The first iterate: the caller's x0, unless b is zero."""
        if x0 is None or not b.size:
            return Iterate(zero := self.xp.zeros_like(b.values), b.values, (zero,))
        return self.iterate(b, self._converted(self._converted(x0), peaks=b.peak))

    def corrected(self, b: Column, at: Iterate, correction: Array) -> Iterate:
        return self.iterate(b, at.x + correction)

    def length(self, vector: Array) -> float:
        """The 2-norm, of entries whose squares may be out of range."""
        power = math.ldexp(1, max(math.frexp(largest(vector))[1] - 1, -1022))
        scaled = vector * (1 / power)
        return math.sqrt(self.dot(scaled, scaled).real) * power

    def dot(self, first: Array, second: Array) -> complex:
        """Not by BLAS, whose threads would spin beside ours."""
        return (first.conj() * second).sum().item()

    def normwise_error(self, b: Column, at: Iterate) -> float:
        return self.errors(b, at)[0]

    def errors(self, b: Column, at: Iterate) -> tuple[float, float]:
        """The normwise backward error, and the norm of the residual in it."""
        size = largest(self.weights * at.residual)
        return normwise(size, self._norm, largest(at.x), b.size), size

    def _row_errors(self, b: Column, at: Iterate) -> Array:
        """|r[i]| / (d[i] max|x| + |b[i]|), where d[i] is the sum of |A[i, :]|."""
        scales = self._sums * largest(at.x) + abs(b.values)
        return abs(at.residual) / (scales + sys.float_info.min)

    def _is_unsolved(self, b: Column, at: Iterate, weights: Array | float, floor: float) -> Array:
        return self._row_errors(b, at) > floor

    def unsolved(self, b: Column, at: Iterate, weights: Array | float, floor: float) -> Array:
        """The residual, without the rows at or below the floor that would drown the others."""
        if not floor:
            return at.residual
        sizes, above = self.weights * abs(at.residual), self._is_unsolved(b, at, weights, floor)
        return at.residual * (above | (_DROWNS * largest(sizes * above) > sizes))

    def row_error(self, b: Column, at: Iterate) -> float:
        return largest(self._row_errors(b, at))

    def unexplained(self, b: Column, residual: Array) -> float:
        """max|r / d| over max|b / d|. Unlike the errors, it does not fall as x grows."""
        return largest(residual / self._divisors) / b.size_by_rows

    def exact_residual(self, b: Column, parts: Sequence[Array]) -> Array:
        """The residual of the sum of these vectors, with one rounding."""
        data, indices, indptr, *_ = self._scaled
        return exact_residual(indptr, indices, data, parts, b.values)
