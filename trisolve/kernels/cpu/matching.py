"""The assignment of least cost between the rows and the columns of CSR, and its dual variables.

It is the method of shortest augmenting paths, as Duff and Koster (2001) apply it to sparse
matrices. An entry's reduced cost, cost - row dual - column dual, is never negative, and is zero
where it is matched. A cost of Inf stands for no entry.
"""

import numpy as np
from numpy import uint64 as at_

from ..._types import Array
from .heap import pop, push
from .intrinsics import keep_loops_scalar, word
from .jit import helper, kernel

FREE = -1
Costs = tuple[Array, Array, Array]  # indptr, indices, and each entry's cost.
Pairs = tuple[Array, Array]  # Each row's column, and each column's row. Both start as FREE.
Duals = tuple[Array, Array]  # Of the rows, and of the columns.
# For each column: its distance, which starts as Inf, and the row that it was reached from. For each
# row: the root of its tree, and for a root the free column that it found. Then two lists of
# columns, and a heap with room for each entry, and its keys.
Work = tuple[Array, Array, Array, Array, Array, Array, Array, Array]


@kernel
def match_greedily(matrix: Costs, pairs: Pairs, row_duals: Array) -> None:
    """Give each row its least cost as its dual, and a free column of that cost if there is one.

    The diagonal has the first choice, so that ties leave a good matrix as it is.
    """
    keep_loops_scalar()
    (indptr, indices, costs), (columns, rows) = matrix, pairs
    for row in range(rows.size):
        least = own = np.inf
        for at in range(word(indptr, row), word(indptr, row + 1)):
            least = min(least, costs[at_(at)])
            own = costs[at_(at)] if word(indices, at) == row else own
        row_duals[row] = least
        if own == least:
            columns[row] = rows[row] = row
    for row in range(rows.size):
        at, end = word(indptr, row), word(indptr, row + 1)
        while columns[row] == FREE and at < end:
            column = word(indices, at)
            if costs[at_(at)] == row_duals[row] and word(rows, column) == FREE:
                columns[row], rows[at_(column)] = column, row
            at += 1


@helper
def _search(
    roots: Array, most: int, matrix: Costs, rows: Array, duals: Duals, work: Work
) -> tuple[float, int, bool]:
    """Dijkstra's search from some free rows at once, until each one's tree has a free column.

    Columns as near as the current one skip the heap and are taken breadth first, so equal entries
    cost little. Returns the distance of the last find or -1, how many columns it touched, and
    whether it gave up because they were more than ``most``.
    """
    (indptr, indices, costs), (row_duals, column_duals) = matrix, duals
    distances, parents, trees, ends, touched, queue, heap, keys = work
    now, length, wanted, count, waiting, head, tail = 0.0, -1.0, roots.size, 0, 0, -roots.size, 0
    while wanted and count <= most:
        if head < 0:
            row = word(roots, head + roots.size)
            trees[at_(row)], ends[at_(row)] = row, FREE
        elif head < tail:
            row = word(rows, word(queue, head))
            trees[at_(row)] = word(trees, word(parents, word(queue, head)))
        elif waiting:
            waiting -= 1
            at = pop(heap, waiting, keys)
            column = word(indices, at)
            if keys[at_(at)] == distances[at_(column)]:  # Else a shorter way was found.
                now, root = keys[at_(at)], at_(word(trees, word(parents, column)))
                if word(rows, column) != FREE:
                    queue[at_(tail)], tail = column, tail + 1
                elif ends[root] == FREE:
                    ends[root], length, wanted = column, now, wanted - 1
            continue
        else:
            return length, count, False
        head, base, root = head + 1, now - row_duals[at_(row)], at_(word(trees, row))
        for at in range(word(indptr, row), word(indptr, row + 1)):
            column = word(indices, at)
            distance = max(now, base + costs[at_(at)] - column_duals[at_(column)])
            if not distance < distances[at_(column)]:
                continue
            is_free = word(rows, column) == FREE
            touched[at_(count)] = column
            count += distances[at_(column)] == np.inf
            distances[at_(column)], parents[at_(column)] = distance, row
            if distance > now:
                keys[at_(at)] = distance
                waiting = push(heap, waiting, at, keys)
            elif not is_free:
                queue[at_(tail)], tail = column, tail + 1
            elif ends[root] == FREE:
                ends[root], length, wanted = column, now, wanted - 1
    return length, count, wanted > 0


@kernel
def augment(
    roots: Array, together: int, most: int, matrix: Costs, pairs: Pairs, duals: Duals, work: Work
) -> int:
    """Search from so many of these free rows together, and match those that find a column.

    Returns a row that no matching can add, or -1.
    """
    keep_loops_scalar()
    (columns, rows), (row_duals, column_duals) = pairs, duals
    distances, parents, _, ends, touched = work[:5]
    for first in range(0, roots.size, together):
        some = roots[first : first + together]
        length, count, gave_up = _search(some, most, matrix, rows, duals, work)
        if length < 0 and not gave_up:
            return word(some, 0)
        for at in range(count):
            column = word(touched, at)
            gain, distances[at_(column)] = length - distances[at_(column)], np.inf
            if gain > 0:
                column_duals[at_(column)] -= gain
                if word(rows, column) != FREE:
                    row_duals[at_(word(rows, column))] += gain
        for at in range(some.size if length >= 0 else 0):
            row_duals[at_(word(some, at))] += length
            column = word(ends, word(some, at))
            while column != FREE:
                row = word(parents, column)
                rows[at_(column)], columns[at_(row)], column = row, column, word(columns, row)
    return -1
