"""A whole matrix in slices of ``WIDTH`` rows, and its product with a vector.

A slice holds the first entry of each of its rows, then the second, and so on, with zeros where a
row has no more. Its code has the column of each. If its entries lie on a few diagonals, as a
stencil's do, the code has only those diagonals' offsets, and x needs no gather. A slice that would
be mostly zeros holds nothing, and is read from the CSR, as every slice is before they are filled.

Each row adds its terms in the order of their columns, so for a finite x all three give the same
bits. ``table`` has a line for each slice and one more: where its values and its code begin.
"""

from typing import TypeAlias

from numpy import uint64 as at_

from ..._types import Array
from .intrinsics import keep_loops_scalar, word
from .jit import helper, kernel
from .lanes import WIDTH, constant, gather, joined_words, load, plus_product, store

# indptr, indices and values; then the table, the code and the slices' values, which may be empty.
Sliced: TypeAlias = tuple[Array, Array, Array, Array, Array, Array]
VALUES, CODE = range(2)  # The code of diagonals is marked by the complement of its start.
MOST_PADDED = 3  # A slice holds at most so many times its rows' entries.


@helper
def multiply_rows(matrix: Sliced, x: Array, y: Array, like: Array, begin: int, end: int) -> None:
    """y = A x in these rows, from a multiple of ``WIDTH``. Sums are in the dtype of ``like``."""
    indptr, indices, data, table, code, values = matrix
    n = len(indptr) - 1
    for row in range(begin, min(end, n), WIDTH):
        line, first, stop = row // WIDTH * 2, 0, 0
        if table.size:
            first, stop = word(table, line + VALUES), word(table, line + 2 + VALUES)
        if first == stop:
            for own in range(row, min(row + WIDTH, n)):
                one = constant(like, 0, 1)
                for at in range(word(indptr, own), word(indptr, own + 1)):
                    found = load(x, word(indices, at), like, 1)
                    one = plus_product(one, load(data, at, like, 1), found)
                store(y, own, one)
            continue
        total, at = constant(like, 0, WIDTH), word(table, line + CODE)
        if at < 0:
            at = ~at
            for v in range(first, stop, WIDTH):
                along = load(x, row + word(code, at), like, WIDTH)
                total, at = plus_product(total, load(values, v, like, WIDTH), along), at + 1
        else:
            for v in range(first, stop, WIDTH):
                apart = gather(x, 0, joined_words(code, at), like)
                total, at = plus_product(total, load(values, v, like, WIDTH), apart), at + WIDTH
        store(y, row, total)


@helper
def _longest(indptr: Array, first: int, stop: int) -> tuple[int, int]:
    """The first of the longest rows in a range, and its entries."""
    longest, most = first, 0
    for row in range(first, stop):
        count = word(indptr, row + 1) - word(indptr, row)
        if count > most:
            longest, most = row, count
    return longest, most


@helper
def _on_diagonals(matrix: Sliced, first: int, start: int, width: int, v: int) -> bool:
    """Fill a whole slice, if each of its entries lies on a diagonal of the code from ``start``."""
    indptr, indices, data, _, code, values = matrix
    if first + word(code, start) < 0 or first + word(code, start + width - 1) + WIDTH >= len(
        indptr
    ):
        return False
    for lane in range(WIDTH):
        row = first + lane
        at, end = word(indptr, row), word(indptr, row + 1)
        for k in range(width):
            if at < end and word(indices, at) == row + word(code, start + k):
                values[at_(v + k * WIDTH + lane)], at = data[at_(at)], at + 1
            else:
                values[at_(v + k * WIDTH + lane)] = 0
        if at < end:
            return False
    return True


@kernel
def fill_slices(matrix: Sliced) -> tuple[int, int]:
    """Write the table, code and values. With no room for values, it only counts them.

    Returns how many of the code and of the values are used. The code needs as much room as those.
    """
    keep_loops_scalar()
    indptr, indices, data, table, code, values = matrix
    n, v, used, last, last_width = len(indptr) - 1, 0, 0, 0, 0
    for line in range(len(table)):
        first, stop = min(line * WIDTH, n), min((line + 1) * WIDTH, n)
        longest, width = _longest(indptr, first, stop)
        table[line, VALUES], table[line, CODE] = v, used
        if not 0 < width * WIDTH <= MOST_PADDED * (word(indptr, stop) - word(indptr, first)):
            continue
        if not values.size:
            v += width * WIDTH
            continue
        is_same = width == last_width
        for k in range(width):
            code[at_(used + k)] = offset = word(indices, word(indptr, longest) + k) - longest
            is_same = is_same and word(code, last + k) == offset
        if stop - first == WIDTH and _on_diagonals(matrix, first, used, width, v):
            if not is_same:
                last, last_width, used = used, width, used + width
            table[line, CODE] = ~last
        else:
            for lane in range(WIDTH):
                at, end = word(indptr, min(first + lane, n)), word(indptr, min(first + lane + 1, n))
                for k in range(width):
                    has_entry, place = at + k < end, k * WIDTH + lane
                    values[at_(v + place)] = data[at_(at + k)] if has_entry else 0
                    code[at_(used + place)] = word(indices, at + k) if has_entry else first
            used += width * WIDTH
        v += width * WIDTH
    return used, v
