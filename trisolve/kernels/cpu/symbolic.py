"""What a factorisation needs of A's positions: a colouring, the fill, and where A's values go.

Row i of the matrix that is factorised is row order[i] of A, and ``rank`` is the inverse of that.
"""

import numpy as np
from numpy import uint64 as at_

from ..._types import Array
from .gather import ZERO
from .heap import pop, push
from .intrinsics import keep_loops_rolled, keep_loops_scalar, word
from .jit import helper, kernel
from .pauses import DONE, NEEDS_ROOM, PAUSED, TOO_FULL

Arrays = tuple[Array, ...]
ABSENT = np.iinfo(np.int32).max  # The level of a position that holds no entry.
_KEY_COST, _ENTRY_COST = 2, 30  # In products: to read an entry of a pivot, and to make one.


@kernel
def colour(indptr: Array, indices: Array, colours: Array, taken: Array) -> None:
    """Give each vertex of a graph in turn the first colour that no earlier neighbour has.

    taken[c] is the last vertex that met colour c, and starts as -1.
    """
    for row in range(colours.size):
        for at in range(word(indptr, row), word(indptr, row + 1)):
            if word(indices, at) < row:
                taken[at_(word(colours, word(indices, at)))] = row
        free = 0
        while word(taken, free) == row:
            free += 1
        colours[row] = free


@kernel
def count_below(graph: Arrays, below: Array) -> None:
    """Add to below[j] the entries of column j that lie under the diagonal."""
    indptr, indices, _, rank = graph
    for row in range(rank.size):
        for at in range(word(indptr, row), word(indptr, row + 1)):
            column = word(rank, word(indices, at))
            below[at_(column)] += column < word(rank, row)


@kernel
def add_fill(
    first: int,
    allowance: int,
    graph: Arrays,
    fill: int,
    limit: int,
    pattern: Arrays,
    pivots: tuple[Array, Array],
    work: Arrays,
) -> tuple[int, int, int]:
    """Write the rows of L + U from ``first`` on, unsorted, and mark the entries that are fill.

    A's entries and the diagonal have level 0. Pivot k gives (i, j) the level of (i, k) plus that of
    (k, j) plus 1, the least counts, and levels above ``fill`` are dropped. ``pivots`` holds the
    rows of U as level << 32 | column, lowest level first, so that no entry is read in vain.

    It pauses, and its state is the next row. It also stops for room, and past the limit.
    """
    keep_loops_scalar()
    (indptr, indices, order, rank), (starts, columns, is_fill) = graph, pattern
    (key_starts, keys), (levels, heap, below), n = pivots, work, order.size
    spent = 0
    for row in range(first, n):
        to, kept, waiting = word(starts, row), word(key_starts, row), 0
        if to + n >= columns.size or kept + n > keys.size:
            return row, NEEDS_ROOM, spent
        if spent >= allowance:
            return row, PAUSED, spent
        columns[to], levels[row], to = row, 0, to + 1
        for at in range(word(indptr, word(order, row)), word(indptr, word(order, row) + 1)):
            column = word(rank, word(indices, at))
            if column != row:
                columns[at_(to)], levels[at_(column)], to = column, 0, to + 1
                if fill and column < row:
                    waiting = push(heap, waiting, column, None)

        while waiting:
            waiting -= 1
            k = pop(heap, waiting, None)
            lowest = word(levels, k) + 1
            for at in range(word(key_starts, k), word(key_starts, k + 1)):
                column, level = word(keys, at) & 0xFFFFFFFF, lowest + (word(keys, at) >> 32)
                if level > fill:
                    break
                old, spent = word(levels, column), spent + _KEY_COST
                if level < old:
                    levels[at_(column)], columns[at_(to)] = level, column
                    to += old == ABSENT
                    if level < fill <= old and column < row:
                        waiting = push(heap, waiting, column, None)

        spent += _ENTRY_COST * (to - word(starts, row))
        for at in range(word(starts, row), to):
            column = word(columns, at)
            level, levels[at_(column)] = word(levels, column), ABSENT
            is_fill[at_(at)] = level > 0
            if level == 0 < fill and column > row:  # These come first as it is.
                keys[at_(kept)], kept = column, kept + 1
            elif level < fill and column > row:
                waiting = push(heap, waiting, level << 32 | column, None)
        # Each of these will meet each of A's entries in the column below: an arrow ends here.
        if max(to, (kept + waiting - word(key_starts, row)) * word(below, row)) > limit:
            return row, TOO_FULL, spent
        starts[row + 1], key_starts[row + 1] = to, kept + waiting
        for at in range(waiting):
            keys[at_(kept + at)] = pop(heap, waiting - at - 1, None)
    return n, DONE, spent


@helper
def _look_up(part: Arrays, row: int, offsets: Array, begin: int, end: int) -> None:
    starts, columns, sources = part
    for at in range(word(starts, row), word(starts, row + 1)):
        offset = word(offsets, word(columns, at)) - 1
        sources[at_(at)] = offset if at_(offset - begin) < at_(end - begin) else ZERO


@helper
def _follows(part: Arrays, row: int, indices: Array, begin: int) -> bool:
    """Take a row to be A's entries from ``begin`` on, one after another. Returns whether it is."""
    (starts, columns, sources), differ = part, 0
    begin -= word(starts, row)
    for at in range(word(starts, row), word(starts, row + 1)):
        sources[at_(at)] = begin + at
        differ |= word(columns, at) ^ word(indices, begin + at)
    return differ == 0


@kernel
def find_sources(
    graph: Arrays, permuted: bool, lower: Arrays, upper: Arrays, offsets: Array
) -> None:
    """For each entry of two patterns, its offset in A or ``ZERO``.

    A pattern is indptr, indices and room for the result. ``offsets`` starts as zeros.
    """
    keep_loops_scalar()
    keep_loops_rolled()
    indptr, indices, order, rank = graph
    for row in range(order.size):
        begin, end = word(indptr, word(order, row)), word(indptr, word(order, row) + 1)
        diagonal = begin + word(lower[0], row + 1) - word(lower[0], row) - 1
        fits = not permuted and end - diagonal == word(upper[0], row + 1) - word(upper[0], row)
        if fits and _follows(lower, row, indices, begin) & _follows(upper, row, indices, diagonal):
            continue
        for at in range(begin, end):
            offsets[at_(word(rank, word(indices, at)))] = at + 1
        _look_up(lower, row, offsets, begin, end)
        _look_up(upper, row, offsets, begin, end)
