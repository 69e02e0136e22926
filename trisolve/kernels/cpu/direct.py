"""The direct CPU solve: substitution on CSR or CSC as the user has it. Overwrites x.

Each kernel checks an index before following it, and returns False at the first thing that is not a
sorted triangle, with a nonzero diagonal if ``regular``. The caller then turns to validation, which
repairs the input or names the fault. b and x are row-major with ``k`` columns, None standing for
one, of which ``width`` are solved, with the lanes across them. x may be b.

``index ^ flip`` is an index's rank, which grows in the order of substitution, so lower and upper
share one loop. ``upper`` is None or 1, so that each side gets its own machine code.
Along a chain, the value that the next row needs stays in a register.
"""

from ..._types import Array
from .intrinsics import prefetch, word
from .jit import helper, kernel
from .lanes import (
    COLUMNS,
    constant,
    divided,
    is_nonzero,
    load,
    load_columns,
    minus_product,
    publish_columns,
    store_columns,
)

ROWS_AHEAD = 24  # How far ahead a block of columns is prefetched.
PER_LINE = 8  # The float64 numbers in a cache line.


@helper
def _look_ahead(indices: Array, data: Array, x: Array, at: int, row: int, step: int) -> None:
    """Prefetch one or two kilobytes ahead in each stream."""
    prefetch(data, at + step * 256)
    prefetch(indices, at + step * 512)
    prefetch(x, row + step * 128)


@kernel
def solve_by_rows(
    indptr: Array,
    indices: Array,
    upper: int | None,
    unit: int,
    check: int,
    regular: int,
    data: Array,
    b: Array,
    x: Array,
    k: int | None,
    width: int,
) -> bool:
    """x[i] = (b[i] - sum_j a[i, j] x[j]) / a[i, i], for CSR."""
    n, lower = indptr.size - 1, upper is None
    flip, first, step = (0, 0, 1) if lower else (-1, -n, -1)
    stride, columns = (1, 1) if k is None else (k, width)
    last = load_columns(b, 0, b, None if k is None else 0)
    for rank in range(first, first + n):
        row = rank ^ flip
        begin, end = word(indptr, row), word(indptr, row + 1)
        if begin < 0 or end < begin or end > indices.size:
            return False
        start, stop = (begin, end) if lower else (end - 1, begin - 1)
        _look_ahead(indices, data, x, start, row, step)
        diagonal, after = constant(b, 0, 1), first + n
        bare = stop != start and word(indices, stop - step) == row  # The usual row.
        if bare:
            stop -= step
            diagonal = load(data, stop, b, 1)
        while not bare and stop != start:  # The other triangle, and then the diagonal.
            other = word(indices, stop - step) ^ flip
            if other < rank:
                break
            stop -= step
            value = load(data, stop, b, 1)
            if other == rank:
                diagonal = value
                break
            if other >= after or (check != 0 and is_nonzero(value)):
                return False
            after = other
        if not unit and not is_nonzero(diagonal) and regular != 0:
            return False
        for column in range(0, columns, COLUMNS):
            live = None if k is None else width - column
            if k is not None:
                for part in range(column, column + COLUMNS, PER_LINE):
                    prefetch(b, (row + step * ROWS_AHEAD) * stride + part)
                    prefetch(x, (row + step * ROWS_AHEAD) * stride + part)
            totals = load_columns(b, row * stride + column, b, live)
            at, before = start, first - 1
            while at != stop:
                other = word(indices, at) ^ flip
                if other <= before:
                    return False
                if other >= rank - (columns <= COLUMNS):
                    if other >= rank or at + step != stop:
                        return False
                    totals = minus_product(totals, load(data, at, b, 1), last)
                    break
                found = load_columns(x, (other ^ flip) * stride + column, b, live)
                totals = minus_product(totals, load(data, at, b, 1), found)
                at, before = at + step, other
            totals = totals if unit else divided(totals, diagonal)
            last = publish_columns(x, row * stride + column, totals, live)
    return True


@kernel
def solve_by_columns(
    indptr: Array,
    indices: Array,
    upper: int | None,
    unit: int,
    check: int,
    regular: int,
    data: Array,
    _: Array,
    x: Array,
    k: int | None,
    width: int,
) -> bool:
    """x[j] /= a[j, j], then x[i] -= a[i, j] x[j], for CSC. x starts as b, which is not read."""
    n, lower = indptr.size - 1, upper is None
    flip, first, step = (0, 0, 1) if lower else (-1, -n, -1)
    stride, columns = (1, 1) if k is None else (k, width)
    carried, following = False, load_columns(x, 0, x, None if k is None else 0)
    for rank in range(first, first + n):
        row = rank ^ flip
        begin, end = word(indptr, row), word(indptr, row + 1)
        if begin < 0 or end < begin or end > indices.size:
            return False
        start, stop = (begin, end) if lower else (end - 1, begin - 1)
        _look_ahead(indices, data, x, start, row, step)
        diagonal, before = constant(x, 0, 1), first - 1
        bare = stop != start and word(indices, start) == row
        if bare:
            diagonal = load(data, start, x, 1)
            start += step
        while not bare and start != stop:  # The other triangle, and then the diagonal.
            other = word(indices, start) ^ flip
            if other > rank:
                break
            value = load(data, start, x, 1)
            start += step
            if other == rank:
                diagonal = value
                break
            if other <= before or (check != 0 and is_nonzero(value)):
                return False
            before = other
        if not unit and not is_nonzero(diagonal) and regular != 0:
            return False
        for column in range(0, columns, COLUMNS):
            live = None if k is None else width - column
            solved = following if carried else load_columns(x, row * stride + column, x, live)
            solved = solved if unit else divided(solved, diagonal)
            publish_columns(x, row * stride + column, solved, live)
            at, before = start, rank
            carried = (
                columns <= COLUMNS
                and at != stop
                and word(indices, at) ^ flip == rank + 1 < first + n
            )
            if carried:
                following = load_columns(x, (row + step) * stride, x, live)
                following = minus_product(following, load(data, at, x, 1), solved)
                at, before = at + step, rank + 1
            while at != stop:
                other = word(indices, at) ^ flip
                if other <= before or other >= first + n:
                    return False
                place = (other ^ flip) * stride + column
                totals = load_columns(x, place, x, live)
                store_columns(x, place, minus_product(totals, load(data, at, x, 1), solved), live)
                at, before = at + step, other
    return True
