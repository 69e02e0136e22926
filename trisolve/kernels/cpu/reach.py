"""Substitution for a sparse b: x[j] = round(s[j] / a[j, j]), then s[i] -= a[i, j] x[j].

It visits only the rows that b's entries reach. Those wait in a heap, so they are solved in the
order of substitution, with no search beforehand. A row is thus added up from its farthest column
to its nearest, as in ``direct``. The heap holds ``row ^ flip``, which grows in that order.
"""

import numpy as np

from ..._types import Array
from .heap import pop, push
from .intrinsics import prefetch, word
from .jit import kernel
from .lanes import constant, divided, load, minus_product, publish, store_columns
from .ordering import off_diagonal

Csc = tuple[Array, Array, Array]  # indptr, indices and data.


@kernel
def solve_reached(
    matrix: Csc,
    lower: bool,
    b: Csc,
    scratch: tuple[Array, Array, Array],
    ends: Array,
    rows: Array,
    x: Array,
    done: int,
    count: int,
    waiting: int,
) -> tuple[int, int, int]:
    """Append each column's rows and x, in the order of substitution, until those arrays are full.

    Returns the last three arguments, with which a call on longer arrays goes on: the columns that
    are done, the entries of x, and the rows in the heap. ends[t] is where the t-th column ends.
    Unless ``lower``, columns too are taken from the last to the first. ``scratch`` is n sums, n
    flags and room for a heap of n; the first two start as zeros, and end so.
    """
    (indptr, indices, data), (starts, b_rows, b_data), (sums, queued, heap) = matrix, b, scratch
    flip = 0 if lower else -1
    while done < ends.size:
        if not waiting:
            column = done if lower else ends.size - 1 - done
            for at in range(word(starts, column), word(starts, column + 1)):
                row = word(b_rows, at)
                sums[row], queued[row] = b_data[at], True
                waiting = push(heap, waiting, row ^ flip, None)
        while waiting:
            if count == rows.size:
                return done, count, waiting
            waiting -= 1
            row = pop(heap, waiting, None) ^ flip
            begin, end = off_diagonal(indptr, row, not lower)  # A row of the transpose.
            diagonal = load(data, begin - 1 if lower else end, sums, 1)
            solved = publish(x, count, divided(load(sums, row, sums, 1), diagonal))
            store_columns(sums, row, constant(sums, 0, 1), None)
            rows[np.uint64(count)], queued[np.uint64(row)], count = row, False, count + 1
            for at in range(begin, end):
                other = word(indices, at)
                total = minus_product(load(sums, other, sums, 1), load(data, at, sums, 1), solved)
                store_columns(sums, other, total, None)
                if not queued[np.uint64(other)]:
                    prefetch(indices, word(indptr, other))
                    prefetch(data, word(indptr, other))
                    queued[np.uint64(other)] = True
                    waiting = push(heap, waiting, other ^ flip, None)
        ends[done], done = count, done + 1
    return done, count, waiting
