"""Orders of rows, and a stable sort in linear time, for the planners.

Here and in the planners a triangle is sorted CSR whose every row holds its diagonal: last if
``lower``, else first.
"""

import numpy as np

from ..._types import Array
from .intrinsics import keep_loops_rolled, keep_loops_scalar, word
from .jit import helper, kernel

# A factorisation searches a pivot row that is so many times as long as the row that it updates.
# That sets the order of a modification's sums, so both devices share it.
SEARCH_PAYS = 16


@helper
def off_diagonal(indptr: Array, row: int, lower: bool) -> tuple[int, int]:
    """Where a row's entries other than the diagonal begin and end."""
    return word(indptr, row) + 1 - lower, word(indptr, row + 1) - lower


@kernel
def _count_and_place(items: Array, keys: Array, starts: Array, result: Array) -> None:
    keep_loops_scalar()
    keep_loops_rolled()
    for item in range(keys.size):
        starts[np.uint64(word(keys, item))] += 1
    total = 0
    for key in range(starts.size):
        starts[np.uint64(key)], total = total, total + word(starts, key)
    for at in range(items.size):
        item = word(items, at)
        own = np.uint64(word(keys, item))
        result[np.uint64(starts[own])] = item
        starts[own] += 1


def grouped_by(items: Array, keys: Array) -> tuple[Array, Array]:
    """What ``sorted_by`` gives, and where the items of each key end in it."""
    ends, result = np.zeros(keys.max(initial=-1) + 1, np.int64), np.empty_like(items)
    _count_and_place(items, keys, ends, result)
    return result, ends


def sorted_by(items: Array, keys: Array) -> Array:
    """A permutation ``items`` of range(n), stably sorted by the small integers keys[item]."""
    return grouped_by(items, keys)[0]


def dependency_order(n: int, lower: bool) -> Array:
    """The rows as substitution meets them."""
    return np.arange(*((0, n, 1) if lower else (n - 1, -1, -1)), dtype=np.int32)


@kernel
def _find_levels(indptr: Array, indices: Array, lower: bool, block: int, levels: Array) -> None:
    keep_loops_scalar()
    keep_loops_rolled()
    n, top = levels.size, 0
    for first in range(0, n, block):
        floor = top
        for turn in range(first, min(first + block, n)):
            row = turn if lower else n - 1 - turn
            begin, end = off_diagonal(indptr, row, lower)
            level = floor
            for at in range(begin, end):
                level = max(level, word(levels, word(indices, at)) + 1)
            levels[np.uint64(row)], top = level, max(top, level + 1)


def levels_of(indptr: Array, indices: Array, lower: bool, block: int) -> Array:
    """Each row's level within its block of so many rows, counted on from the block before."""
    levels = np.empty(len(indptr) - 1, np.int32)
    _find_levels(indptr, indices, lower, max(block, 1), levels)
    return levels


@kernel
def find_paths(
    indptr: Array,
    indices: Array,
    lower: bool,
    heads: Array,
    successor: Array,
    near: int,
    far: int,
    second: Array,
    third: Array,
) -> None:
    """The longest paths that count only entries at least ``near``, or ``far``, from the diagonal.

    Both start as -1. A chain of rows, which starts at one of ``heads`` and follows ``successor``
    until that is -1, stays together. The heads are in dependency order.
    """
    keep_loops_scalar()
    keep_loops_rolled()
    for chain in range(heads.size):
        row, y, z = word(heads, chain), 0, 0
        while row >= 0:
            begin, end = off_diagonal(indptr, row, lower)
            for at in range(begin, end):
                other = word(indices, at)
                y = max(y, word(second, other) + (abs(row - other) >= near))
                z = max(z, word(third, other) + (abs(row - other) >= far))
            row = word(successor, row)
        row = word(heads, chain)
        while row >= 0:
            second[np.uint64(row)], third[np.uint64(row)] = y, z
            row = word(successor, row)


@kernel
def sort_topologically(
    indptr: Array, indices: Array, cursors: Array, path: Array, order: Array
) -> tuple[int, int]:
    """Order the rows of any CSR so that each follows those that it needs, by depth-first search.

    That keeps a row close to its needs, and an order that is right already. If there is a cycle,
    returns where it begins and ends in ``path``. ``cursors`` starts as -1, for a row not yet seen.
    """
    count, done = 0, -2
    for root in range(order.size):
        if cursors[root] == done:
            continue
        path[0], cursors[root], depth = root, word(indptr, root), 1
        while depth:
            row = word(path, depth - 1)
            if cursors[row] == word(indptr, row + 1):
                order[count], cursors[row] = row, done
                count, depth = count + 1, depth - 1
                continue
            other = word(indices, cursors[row])
            cursors[row] += 1
            if cursors[other] == -1:
                path[depth], cursors[other] = other, word(indptr, other)
                depth += 1
            elif cursors[other] != done and other != row:
                begin = 0
                while word(path, begin) != other:
                    begin += 1
                return begin, depth
    return 0, 0
