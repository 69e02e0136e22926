"""The two triangles of sorted CSR without duplicates: cutting, transposing and searching them."""

from numpy import uint64 as at_

from ..._types import Array
from .intrinsics import keep_loops_rolled, keep_loops_scalar, prefetch, word
from .jit import helper, kernel

Span = tuple[Array, int, int]  # Columns, and where those of a row begin and end.
AHEAD = 64  # The entries by which a transposition prefetches the places that it will write to.


@kernel
def cut(matrix: tuple[Array, ...], lower: bool, part: tuple[Array, ...]) -> int:
    """Write one triangle into ``part``, with a zero wherever the diagonal has no entry.

    Returns the offset of the first nonzero in the other triangle, or -1.
    """
    keep_loops_scalar()
    keep_loops_rolled()
    (indptr, indices, data), (starts, columns, values) = matrix, part
    wrong_side, to = -1, 0
    for row in range(indptr.size - 1):
        begin, end = word(indptr, row), word(indptr, row + 1)
        starts[row], at = to, begin
        while at < end and word(indices, at) < row:
            if lower:
                columns[at_(to)], values[at_(to)] = word(indices, at), data[at_(at)]
                to += 1
            at += 1
        above = at + (at < end and word(indices, at) == row)
        columns[at_(to)], values[at_(to)] = row, data[at_(at)] if above > at else 0
        to += 1
        for entry in range(end if lower else above, end):
            columns[at_(to)], values[at_(to)] = word(indices, entry), data[at_(entry)]
            to += 1
        if wrong_side < 0:
            for entry in range(above if lower else begin, end if lower else at):
                if wrong_side < 0 and data[at_(entry)] != 0:
                    wrong_side = entry
    starts[indptr.size - 1] = to
    return wrong_side


@kernel
def transpose(indptr: Array, indices: Array, starts: Array, rows: Array, offsets: Array) -> None:
    """Write the transpose's CSR, and the offset of each of its entries. ``starts`` comes as zeros.

    Until the end, starts[j + 1] is where the next entry of column j goes.
    """
    keep_loops_scalar()
    last, total = indices.size - 1, 0
    for at in range(indices.size):
        starts[at_(word(indices, at) + 1)] += 1
    for column in range(1, starts.size):
        starts[at_(column)], total = total, total + word(starts, column)
    for row in range(indptr.size - 1):
        for at in range(word(indptr, row), word(indptr, row + 1)):
            later = word(starts, word(indices, min(at + AHEAD, last)) + 1)
            prefetch(rows, later)
            prefetch(offsets, later)
            cursor = word(indices, at) + 1
            to = word(starts, cursor)
            rows[at_(to)], offsets[at_(to)], starts[at_(cursor)] = row, at, to + 1


@kernel
def mirrors(indptr: Array, indices: Array, starts: Array, rows: Array, cursors: Array) -> bool:
    """Whether CSR with as many entries, ``starts`` and ``rows``, is the transpose.

    ``cursors`` starts as a copy of ``starts``.
    """
    keep_loops_scalar()
    for row in range(indptr.size - 1):
        for at in range(word(indptr, row), word(indptr, row + 1)):
            column = word(indices, at)
            mirror = word(cursors, column)
            if mirror == word(starts, column + 1) or word(rows, mirror) != row:
                return False
            cursors[at_(column)] = mirror + 1
    return True


@kernel
def find_asymmetry(matrix: tuple[Array, ...], allowance: Array, cursors: Array) -> tuple[int, int]:
    """An (i, j) with |a[i, j] - conj(a[j, i])| > allowance[i] allowance[j], or (-1, -1).

    Rows ask for their mirror entries in ascending order, so each row is searched by a cursor that
    only moves on. ``cursors`` starts as a copy of ``indptr``.
    """
    indptr, indices, data = matrix
    for i in range(indptr.size - 1):
        for at in range(word(indptr, i), word(indptr, i + 1)):
            j, gap = word(indices, at), data[at]
            mirror, end = word(cursors, j), word(indptr, j + 1)
            while mirror < end and word(indices, mirror) < i:
                mirror += 1
            if mirror < end and word(indices, mirror) == i:
                gap -= data[mirror].conjugate()
                mirror += 1
            cursors[j] = mirror
            if gap != 0 and abs(gap) > allowance[i] * allowance[j]:
                return i, j
    return -1, -1


@helper
def find(column: int, span: Span) -> int:
    """Its offset, or -1. The span is not empty."""
    columns, low, end = span
    size = end - low
    while size > 1:
        step = size >> 1
        low += step if word(columns, low + step) <= column else 0
        size -= step
    return low if word(columns, low) == column else -1


@kernel
def locate(indptr: Array, indices: Array, rows: Array, columns: Array, offsets: Array) -> None:
    """offsets[e] = that of the entry (rows[e], columns[e]), or -1. Those rows are not empty."""
    for entry in range(offsets.size):
        row, column = word(rows, entry), word(columns, entry)
        offsets[entry] = find(column, (indices, word(indptr, row), word(indptr, row + 1)))
