"""IC(0) and ILU(0), in place on triangles (see ``ordering``), a row at a time.

Both intersect pairs of sorted rows by galloping, which costs what the shorter row does: a dense row
or column does not make them quadratic. Each returns the first row that breaks down, or -1.
"""

import numpy as np

from .intrinsics import word
from .jit import Array, helper, kernel

_ROUNDING = 4 * np.finfo(np.float64).eps  # A pivot this far below its diagonal is rounding error.


@helper
def _seek(indices: Array, at: int, end: int, column: int) -> int:
    """The first offset after ``at`` whose column is at least ``column``, or ``end``."""
    step = 1
    while at + step < end and word(indices, at + step) < column:
        at, step = at + step, 2 * step
    while step > 1:
        step >>= 1
        if at + step < end and word(indices, at + step) < column:
            at += step
    return at + 1


@helper
def _meet(first: Array, a: int, a_end: int, second: Array, b: int, b_end: int) -> tuple[int, int]:
    """The next offsets at which two rows hold the same column; ``a_end`` if there are none."""
    while a < a_end and b < b_end:
        left, right = word(first, a), word(second, b)
        if left == right:
            return a, b
        if left < right:
            a = _seek(first, a, a_end, right)
        else:
            b = _seek(second, b, b_end, left)
    return a_end, b


@kernel
def cholesky(indptr: Array, indices: Array, data: Array, shift: float) -> int:
    """Overwrite the lower triangle of A with L: L L^H = A + shift diag(A) on its pattern."""
    for row in range(indptr.size - 1):
        begin, end = word(indptr, row), word(indptr, row + 1) - 1
        diagonal = pivot = data[end].real * (1 + shift)
        for at in range(begin, end):
            other = word(indices, at)
            last = word(indptr, other + 1) - 1
            value = data[at]
            a, b = _meet(indices, begin, at, indices, word(indptr, other), last)
            while a < at:
                value -= data[a] * data[b].conjugate()
                a, b = _meet(indices, a + 1, at, indices, b + 1, last)
            data[at] = value = value / data[last].real
            pivot -= (value * value.conjugate()).real
        if not pivot > _ROUNDING * diagonal:
            return row
        data[end] = np.sqrt(pivot)
    return -1


@helper
def _subtract(
    indices: Array,
    data: Array,
    a: int,
    end: int,
    factor: complex,
    upper: tuple[Array, ...],
    row: int,
) -> None:
    """data[a:end] -= factor times a row of U, where both have an entry."""
    u_indptr, u_indices, u_data = upper
    last = word(u_indptr, row + 1)
    a, b = _meet(indices, a, end, u_indices, word(u_indptr, row) + 1, last)
    while a < end:
        data[a] -= factor * u_data[b]
        a, b = _meet(indices, a + 1, end, u_indices, b + 1, last)


@kernel
def lu(lower: tuple[Array, ...], upper: tuple[Array, ...]) -> int:
    """Overwrite the two triangles of A with a unit L and U: L U = A on their pattern."""
    (indptr, indices, data), (u_indptr, u_indices, u_data) = lower, upper
    for row in range(indptr.size - 1):
        end, first = word(indptr, row + 1) - 1, word(u_indptr, row)
        for at in range(word(indptr, row), end):
            other = word(indices, at)
            data[at] = factor = data[at] / u_data[word(u_indptr, other)]
            _subtract(indices, data, at + 1, end, factor, upper, other)
            _subtract(u_indices, u_data, first, word(u_indptr, row + 1), factor, upper, other)
        data[end] = 1
        if u_data[first] == 0:
            return row
    return -1
