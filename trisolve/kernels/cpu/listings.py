"""How a matrix lists its entries. No inner loop has a length that the processor must guess."""

from numpy import uint64 as at_

from ..._types import Array
from .intrinsics import word
from .jit import kernel


@kernel
def is_canonical(indptr: Array, indices: Array) -> bool:
    """Whether CSR with a valid ``indptr`` is sorted and has no duplicates.

    Then the columns fail to rise only where a row begins.
    """
    falls, before, last = 0, 0, word(indptr, indptr.size - 1)
    for at in range(1, last):
        falls += word(indices, at) <= word(indices, at - 1)
    for row in range(1, indptr.size):
        begin = word(indptr, row)
        if begin == last:
            break
        if begin > before:
            falls, before = falls - (word(indices, begin) <= word(indices, begin - 1)), begin
    return falls == 0


@kernel
def is_triangle(indptr: Array, indices: Array, lower: bool) -> bool:
    """Whether every row ends, or else begins, with its diagonal."""
    for row in range(indptr.size - 1):
        begin, end = word(indptr, row), word(indptr, row + 1)
        if begin == end or word(indices, end - 1 if lower else begin) != row:
            return False
    return True


@kernel
def compress(rows: Array, indptr: Array) -> bool:
    """Write the ``indptr`` of COO, if its rows are in range and never fall. It comes as zeros."""
    last = end = 0
    for at in range(rows.size):
        if not last <= word(rows, at) < indptr.size - 1:
            return False
        last = word(rows, at)
        indptr[at_(last + 1)] = at + 1
    for row in range(indptr.size):
        indptr[at_(row)] = end = max(end, word(indptr, row))
    return True
