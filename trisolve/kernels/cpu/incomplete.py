"""Incomplete Cholesky and LU on any pattern, a row at a time, in one pass over A and the factors.

A ``Part`` is a triangle of the pattern (see ``ordering``): indptr, indices, the offset of each
entry among A's values or ``ZERO``, and its place in the result. A row is formed in ``dense``, where
updates outside its pattern land too, and are never read. Finished rows of U stay in ``recent``, at
their offset modulo ``window``, for as long as a later row may need them.

``digits`` is None for double precision, or the format of every operation; see ``rounded``. Each
kernel returns the first row that breaks down, or -1.
"""

from typing import Any

import numpy as np
from numpy import uint64 as at_

from .digits import rounded, unbounded
from .intrinsics import word
from .jit import Array, helper, kernel

Part = tuple[Array, Array, Array, Array]
Work = tuple[Array, Array, int]  # dense, recent and window.
# The share of the dropped fill that goes onto the diagonal; a vector v; room for A v and for U v.
Modification = tuple[float, Array, Array, Array]

_ROUNDING = 4 * np.finfo(np.float64).eps  # A pivot this far below its diagonal is rounding error.
_SEARCH_PAYS = 16  # For a pivot row that is so many times as long as the row that it updates.


@helper
def _value(values: Array, sources: Array, at: int) -> complex:
    source = word(sources, at)
    value = values[at_(max(source, 0))]
    return value if source >= 0 else 0.0


@helper
def _subtract(
    dense: Array, factor: complex, columns: Array, b: int, end: int, row: Array, digits: Any
) -> None:
    """dense -= factor times the entries from b to end of a row of U, whose values are ``row``."""
    for at in range(end - b):
        column = at_(word(columns, b + at))
        dense[column] = rounded(dense[column] - rounded(row[at_(at)] * factor, digits), digits)


@helper
def _subtract_where(
    wanted: Array,
    dense: Array,
    factor: complex,
    columns: Array,
    b: int,
    end: int,
    row: Array,
    digits: Any,
) -> None:
    """The same in the wanted columns alone, so that a dense row costs its readers little."""
    for column in wanted:
        low, size = b, end - b
        while size > 1:
            low += size >> 1 if word(columns, low + (size >> 1)) <= column else 0
            size -= size >> 1
        if word(columns, low) == column:
            _subtract(dense, factor, columns, low, low + 1, row[low - b :], digits)


@helper
def _dot(total: complex, dense: Array, columns: Array, vector: Array, digits: Any) -> complex:
    """total + dense . vector, over these columns."""
    for column in columns:
        total = rounded(total + rounded(dense[at_(column)] * vector[at_(column)], digits), digits)
    return total


@helper
def _compensation(
    row: int, dense: Array, left: Array, right: Array, modification: Modification, digits: Any
) -> complex:
    """The share of (L U - A) v in a row, over v[row]: what the pattern has dropped from it."""
    share, v, a_v, u_v = modification
    total = _dot(_dot(-a_v[row], dense, right, v, digits), dense, left, u_v, digits)
    return rounded(share * total, digits) / v[row]


@kernel
def cholesky(
    values: Array,
    lower: Part,
    upper: Part,
    results: tuple[Array, Array],
    work: Work,
    cursors: Array,
    shift: float,
    reading: tuple[bool, float],
    modification: Modification,
    digits: Any,
) -> tuple[int, bool]:
    """L and U = L^T, with L L^H = A + shift diag(A) on the pattern.

    For an entry (i, j) of U, the sources of ``lower`` are those of a[j, i], and those of ``upper``
    of a[i, j]. ``reading`` says whether both are stored, and how far they may then differ; the
    second result is whether some pair does. cursors[k] is how much of U's row k has been used.
    """
    (indptr, indices, sources, places), (u_indptr, columns, mirrors, u_places) = lower, upper
    (dense, recent, window), (both, tolerance), (share, v, a_v, u_v) = work, reading, modification
    unequal = False
    for row in range(indptr.size - 1):
        begin, last = word(indptr, row), word(indptr, row + 1) - 1
        first, end = word(u_indptr, row), word(u_indptr, row + 1)
        own = _value(values, sources, first)
        unequal |= not 2 * abs(own.imag) < tolerance * own.real
        dense[at_(row)] = diagonal = rounded(own.real * (1 + shift), digits)
        for at in range(first + 1, end):
            column = word(columns, at)
            value, mirror = _value(values, sources, at), _value(values, mirrors, at).conjugate()
            if not both:
                value += mirror
            elif value != mirror:
                other = _value(values, sources, word(u_indptr, column)).real
                unequal |= not abs(value - mirror) <= tolerance * np.sqrt(own.real) * np.sqrt(other)
            dense[at_(column)] = rounded(value, digits)
        if share:  # In the conjugate of A, whose rows are the columns at hand.
            a_v[row] = _dot(a_v[row], dense, columns[first:end], v, unbounded(digits))
            for column in columns[first + 1 : end]:
                term = dense[at_(column)].conjugate() * v[row]
                a_v[at_(column)] = rounded(a_v[at_(column)] + term, unbounded(digits))

        for at in range(begin, last):
            k = word(indices, at)
            start, used, stop = word(u_indptr, k), word(cursors, k), word(u_indptr, k + 1)
            cursors[at_(k)] = used + 1
            rest = recent[(start & window - 1) + used :]
            results[0][at_(word(places, at))] = rest[0]
            dense[at_(k)] = factor = rest[0].conjugate()
            if stop - start - used <= _SEARCH_PAYS * (end - first + 4):
                _subtract(dense, factor, columns, start + used, stop, rest, digits)
            else:
                wanted = columns[first:end]
                _subtract_where(wanted, dense, factor, columns, start + used, stop, rest, digits)

        pivot = dense[at_(row)].real
        if share:
            left, right = indices[begin:last], columns[first:end]
            dropped = _compensation(row, dense, left, right, modification, unbounded(digits))
            pivot = rounded(pivot - dropped.real, digits)
        if not _ROUNDING * abs(diagonal) < pivot < np.inf:
            return row, unequal
        root, new = rounded(np.sqrt(pivot), digits), recent[first & window - 1 :]
        results[0][at_(word(places, last))] = results[1][at_(word(u_places, first))] = root
        dense[at_(row)], cursors[at_(row)] = root, 1
        for at in range(first + 1, end):
            column = at_(word(columns, at))
            dense[column] = value = rounded(dense[column] / root, digits)
            new[at_(at - first)] = results[1][at_(word(u_places, at))] = value
        if share:
            u_v[row] = _dot(0.0, dense, columns[first:end], v, unbounded(digits))
    return -1, unequal


@kernel
def lu(
    values: Array,
    lower: Part,
    upper: Part,
    results: tuple[Array, Array],
    work: Work,
    modification: Modification,
    digits: Any,
) -> tuple[int, bool]:
    """A unit L and U, with L U = A on the pattern. The second result is whether all is finite."""
    (indptr, indices, sources, places), (u_indptr, columns, u_sources, u_places) = lower, upper
    (dense, recent, window), (share, v, a_v, u_v) = work, modification
    for row in range(indptr.size - 1):
        begin, last = word(indptr, row), word(indptr, row + 1) - 1
        first, end = word(u_indptr, row), word(u_indptr, row + 1)
        for at in range(begin, last):
            dense[at_(word(indices, at))] = rounded(_value(values, sources, at), digits)
        for at in range(first, end):
            dense[at_(word(columns, at))] = rounded(_value(values, u_sources, at), digits)
        left, right, finite = indices[begin:last], columns[first:end], True
        if share:
            total = _dot(0.0, dense, left, v, unbounded(digits))
            a_v[row] = _dot(total, dense, right, v, unbounded(digits))

        for at in range(begin, last):
            k = word(indices, at)
            start, stop = word(u_indptr, k), word(u_indptr, k + 1)
            pivots = recent[start & window - 1 :]
            factor = rounded(dense[at_(k)] / pivots[0], digits)
            dense[at_(k)] = results[0][at_(word(places, at))] = factor
            finite &= np.isfinite(factor)
            if stop - start <= _SEARCH_PAYS * (last - at + end - first + 4):
                _subtract(dense, factor, columns, start + 1, stop, pivots[1:], digits)
            else:
                for wanted in indices[at:last], right:
                    _subtract_where(
                        wanted, dense, factor, columns, start + 1, stop, pivots[1:], digits
                    )

        if share:
            dropped = _compensation(row, dense, left, right, modification, unbounded(digits))
            dense[row] = rounded(dense[row] - dropped, digits)
            u_v[row] = _dot(0.0, dense, right, v, unbounded(digits))
        results[0][at_(word(places, last))], new = 1, recent[first & window - 1 :]
        for at in range(first, end):
            value = dense[at_(word(columns, at))]
            new[at_(at - first)] = results[1][at_(word(u_places, at))] = value
            finite &= np.isfinite(value)
        if not finite or new[0] == 0:
            return row, finite
    return -1, True
