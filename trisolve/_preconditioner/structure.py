"""The symbolic step: from A's positions to those of its factors, in an order and with fill."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.arrays import grown
from .._data.sparsity import Sparsity, inverted
from .._data.triangle import arrays_of, cut_triangle
from .._types import HostArray
from ..kernels.cpu import symbolic
from .orderings import order_of
from .recipe import Recipe

# The factors may have so many times A's entries, or this many if that is more.
FILL_RATIO, FILL_FLOOR = 100, 10**7


class Structure(NamedTuple):
    """The positions of the factors of A[order][:, order]."""

    lower: Sparsity
    upper: Sparsity | None  # None stands for the transpose of the lower one.
    order: HostArray | None
    is_fill: tuple[HostArray, ...] = ()  # For each factor's entries; empty where there is no fill.


def graph_of(matrix: Any, order: HostArray | None) -> tuple[HostArray, ...]:
    """What the symbolic kernels take: the index arrays of CSR, an order and its inverse."""
    if order is None:
        order = rank = np.arange(matrix.shape[0], dtype=np.int32)
    else:
        rank = inverted(order)
    return *arrays_of(matrix)[:2], order, rank


def _levels_up_to(fill: int, graph: tuple[HostArray, ...], below: HostArray, limit: int) -> Any:
    """Unsorted CSR whose values say which entries are fill; None if they would pass the limit."""
    n, room = len(below), (1 + min(fill, 3)) * len(graph[1]) + 2 * len(below) + 1
    starts, key_starts = np.zeros((2, n + 1), np.int64)
    columns, is_fill, keys = (np.empty(room, dtype) for dtype in (np.int32, bool, np.int64))
    work, row = (np.full(n, symbolic.ABSENT, np.int32), np.empty(n + 1, np.int64), below), 0
    while 0 <= row < n:
        columns, is_fill = (grown(array, starts[row], n) for array in (columns, is_fill))
        keys = grown(keys, key_starts[row], n)
        pattern = starts, columns, is_fill
        row = symbolic.add_fill(graph, fill, limit, row, pattern, (key_starts, keys), work)
    if row == symbolic.TOO_LARGE:
        return None
    size = starts[-1]
    starts = starts.astype(sp.get_index_dtype(maxval=size))
    return sp.csr_array((is_fill[:size], columns[:size], starts), shape=(n, n))


def _filled(transpose: Any, order: HostArray | None, fill: int) -> Any:
    """As ``_levels_up_to``, but sorted, by transposing the result for A's transpose.

    Entries of level l meet each other from level 2 l + 1 on, and where there are too many of them,
    that takes far longer than finding them. So such lower levels are tried first.
    """
    n, graph = transpose.shape[0], graph_of(transpose, order)
    limit, below = max(FILL_RATIO * transpose.nnz, FILL_FLOOR, transpose.nnz + n), np.zeros(n, int)
    if fill:
        symbolic.count_below(graph, below)
    levels, size = [min(fill, n)], -1
    while levels[0] > 2:
        levels.insert(0, (levels[0] - 1) // 2)
    for level in levels:
        if (found := _levels_up_to(level, graph, below, limit)) is None:
            raise ValueError(
                f"fill={fill} would give factors of more than {limit:,} entries; the limit is "
                f"{FILL_RATIO} times A's entries, or {FILL_FLOOR:,} if that is more. Pass a lower "
                "fill, or an ordering that puts dense rows and columns last, as 'rcm' tends to"
            )
        if found.nnz == size:  # No higher level adds anything either.
            break
        size = found.nnz
    return found.T.tocsr()


def structure_of(matrix: Any, recipe: Recipe, ordering: Any, hermitian: bool) -> Structure:
    """For canonical CSR. The pattern of a ``hermitian`` method is the triangle that it reads."""
    pattern = sp.csr_array((np.ones(matrix.nnz, bool), *arrays_of(matrix)[1::-1]), matrix.shape)
    plain = ordering is None and not recipe.fill
    if hermitian and not (plain and recipe.reads_lower is not False):
        half = cut_triangle(pattern, recipe.reads_lower is not False, pattern.dtype)[0]
        pattern = half.to_scipy(copy=False)
        pattern = pattern + pattern.T
    order = order_of(ordering, pattern, hermitian)
    if not plain:
        pattern = _filled(pattern if hermitian else pattern.T.tocsr(), order, recipe.fill)
    sides = [True] if hermitian else [True, False]
    parts = [cut_triangle(pattern, lower, pattern.dtype)[0] for lower in sides]
    is_fill = tuple(part.data for part in parts) if recipe.fill else ()
    return Structure(parts[0].sparsity, None if hermitian else parts[1].sparsity, order, is_fill)
