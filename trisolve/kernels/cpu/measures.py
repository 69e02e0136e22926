"""The sizes of a whole matrix's rows, and of a residual: the counterpart of ``measures.cu``.

Each kernel takes a range of parts of ``PART`` rows, and writes a line of ``table`` for each. Its
figures are the fields of ``Survey`` or ``Norms``, in ``_backends/machine.py``.
"""

import sys

import numpy as np
from numpy import uint64 as at_

from ..._types import Array
from .intrinsics import keep_loops_scalar, word
from .jit import helper, kernel

PART = 2**14
TINY = sys.float_info.min


@helper
def _size(value: complex) -> float:
    """That of the larger part, which cannot overflow."""
    return np.float64(max(abs(value.real), abs(value.imag)))


@helper
def _mark(row: int, column: int) -> float:
    """A number that looks random, from -2^31 to 2^31, and is the same for the mirrored entry."""
    return float(np.int32((row + column + 1) * ((row ^ column) + 0x2545F491) * 0x61C88647 >> 16))


@kernel
def survey(
    csr: tuple[Array, Array, Array], sums: Array, table: Array, first: int, stop: int
) -> None:
    """sums[i] is the size of row i, and not zero."""
    keep_loops_scalar()
    indptr, indices, values = csr
    for part in range(first, stop):
        skew = couplings = longest = shortest = lightest = 0.0
        for row in range(part * PART, min((part + 1) * PART, len(sums))):
            others = own = twist = 0.0
            for at in range(word(indptr, row), word(indptr, row + 1)):
                column, value = word(indices, at), values[at_(at)]
                side = (column > row) - (column < row)
                twist += _mark(row, column) * (side * np.float64(value.real) + 0.7 * value.imag)
                others += _size(value) if side else 0.0
                own = own if side else _size(value)
            sums[at_(row)] = size = max(others + own, TINY)
            skew, couplings = skew + twist * 2.0**-31, couplings + others
            longest, shortest = max(longest, size), max(shortest, 1 / size)
            lightest = max(lightest, 1 / max(own, TINY))
        for k, figure in enumerate((skew, couplings, longest, shortest, lightest)):
            table[part, k] = figure


@kernel
def measure(
    csr: tuple[Array, Array, Array],
    sums: Array,
    x: Array,
    b: Array,
    units: tuple[float, float],
    residual: Array,
    table: Array,
    first: int,
    stop: int,
) -> None:
    """residual = b - A x. The units multiply b's and x's sizes, to keep their squares in range."""
    keep_loops_scalar()
    indptr, indices, values = csr
    for part in range(first, stop):
        r2 = b2 = t2 = scaled_r2 = scaled_b2 = scaled_t2 = 0.0
        by_row = by_terms = top_x = 0.0
        for row in range(part * PART, min((part + 1) * PART, len(sums))):
            left = given = b[at_(row)]
            terms = _size(given)
            for at in range(word(indptr, row), word(indptr, row + 1)):
                term = values[at_(at)] * x[at_(word(indices, at))]
                left, terms = left - term, terms + _size(term)
            residual[at_(row)], weight = left, 1 / sums[at_(row)]
            r, own = np.float64(abs(left)), np.float64(abs(given))
            r2 += (r * units[0]) ** 2
            b2 += (own * units[0]) ** 2
            t2 += (terms * units[0]) ** 2
            scaled_r2 += (r * weight * units[1]) ** 2
            scaled_b2 += (own * weight * units[1]) ** 2
            scaled_t2 += (terms * weight * units[1]) ** 2
            by_row, by_terms = max(by_row, r * weight), max(by_terms, r / (terms + TINY))
            top_x = max(top_x, _size(x[at_(row)]))
        figures = r2, b2, t2, scaled_r2, scaled_b2, scaled_t2, by_row, by_terms, top_x
        for k, figure in enumerate(figures):
            table[part, k] = figure
