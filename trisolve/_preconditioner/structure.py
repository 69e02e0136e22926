"""The symbolic step: an order, and the factors' positions with their fill.

Finding an order or fill runs on the host. The rest runs where A lies.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.arrays import array_module, grown, like, on_device, packed
from .._data.indexing import inverted
from .._data.positions import Positions, cut_positions, sorted_positions
from .._data.sparsity import Sparsity, rows_of
from .._data.triangle import cut_triangle
from .._data.validation import as_permutation
from .._solve.reading import Source
from .._types import Array, ArrayLike, HostArray
from ..kernels.cpu import symbolic
from ..kernels.cpu.jit import import_late
from ..kernels.cpu.ordering import sorted_by
from .recipe import Recipe

# The factors may have so many times A's entries, or this many if that is more.
FILL_RATIO, FILL_FLOOR = 100, 10**7
_LONG_ROW = 256


def _reverse_cuthill_mckee(graph: sp.csr_array) -> HostArray:
    """SciPy's order. It sorts neighbours by insertion, so those of a hub are sorted beforehand."""
    lengths = np.diff(graph.indptr)
    if (hubs := np.flatnonzero(lengths > _LONG_ROW)).size:
        degrees = lengths + graph.diagonal()  # As SciPy counts them.
        for hub in hubs:
            neighbours = graph.indices[graph.indptr[hub] : graph.indptr[hub + 1]]
            neighbours[:] = neighbours[np.argsort(degrees[neighbours], kind="stable")]
    csgraph = import_late("scipy.sparse.csgraph")
    return csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True).astype(np.int32)


def _multicolor(graph: sp.csr_array) -> HostArray:
    n = graph.shape[0]
    colours = np.empty(n, np.int32)
    symbolic.colour(graph.indptr, graph.indices, colours, np.full(n + 1, -1, np.int32))
    return sorted_by(np.arange(n, dtype=np.int32), colours)


ORDERINGS = {"rcm": _reverse_cuthill_mckee, "multicolor": _multicolor}


def as_ordering(ordering: str | ArrayLike | None, n: int) -> str | HostArray | None:
    remedy = "pass None, 'rcm', 'multicolor' or an array that holds each row's number once"
    if isinstance(ordering, str) and ordering not in ORDERINGS:
        raise ValueError(f"ordering={ordering!r} is not known; {remedy}")
    if ordering is None or isinstance(ordering, str):
        return ordering
    return as_permutation(ordering, n, "ordering", remedy)


def _order_of(
    ordering: str | HostArray | None, pattern: sp.csr_array, symmetric: bool
) -> HostArray | None:
    """The order that ``as_ordering`` names, for canonical CSR whose values are all True.

    A ``symmetric`` pattern may be left with unsorted rows.
    """
    if not isinstance(ordering, str):
        return ordering
    if not pattern.shape[0]:
        return np.empty(0, np.int32)
    return ORDERINGS[ordering](pattern if symmetric else pattern + pattern.T)


class Structure(NamedTuple):
    """The positions of the factors of A[order][:, order]."""

    lower: Sparsity
    upper: Sparsity | None  # None for the transpose of L; in SSOR, for one that is not known.
    order: HostArray | None
    is_fill: tuple[Array, ...] = ()  # For each factor's entries; empty where there is no fill.

    @property
    def triangles(self) -> list[Sparsity]:
        return [self.lower, self.upper] if self.upper else [self.lower]

    def moved(self, move: Callable[[Array], Array]) -> "Structure":
        """The same in another memory. The order stays on the host."""
        upper, is_fill = self.upper and self.upper.moved(move), tuple(map(move, self.is_fill))
        return Structure(self.lower.moved(move), upper, self.order, is_fill)


def graph_of(matrix: Source | sp.csr_array, order: HostArray | None) -> tuple[HostArray, ...]:
    """What the symbolic kernels take: the index arrays of CSR, an order and its inverse."""
    if order is None:
        order = rank = np.arange(len(matrix.indptr) - 1, dtype=np.int32)
    else:
        rank = inverted(order)
    return *(packed(a, a.dtype) for a in (matrix.indptr, matrix.indices)), order, rank


def _levels_up_to(
    fill: int, graph: tuple[HostArray, ...], below: HostArray, limit: int
) -> sp.csr_array | None:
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


def _filled(transpose: sp.csr_array, order: HostArray | None, fill: int) -> sp.csr_array:
    """Sorted CSR of L + U whose values say which entries are fill, from A's transpose.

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
        if (filled := _levels_up_to(level, graph, below, limit)) is None:
            raise ValueError(
                f"fill={fill} would give factors of more than {limit:,} entries; the limit is "
                f"{FILL_RATIO} times A's entries, or {FILL_FLOOR:,} if that is more. Pass a lower "
                "fill, or an ordering that puts dense rows and columns last, as 'rcm' tends to"
            )
        if (found := filled).nnz == size:  # No higher level adds anything either.
            break
        size = found.nnz
    return found.T.tocsr()


def _mirrored(pattern: sp.csr_array, recipe: Recipe) -> sp.csr_array:
    """The triangle that a Hermitian method reads, and its transpose."""
    half = cut_triangle(pattern, recipe.reads_lower is not False, pattern.dtype)[0]
    return (pattern := half.to_scipy(copy=False)) + pattern.T


def _pattern_of(source: Source) -> sp.csr_array:
    """A's positions on the host."""
    return source._replace(data=np.ones(len(source.indices), bool)).to_scipy()


def _on_gpu(source: Source, recipe: Recipe, order: HostArray | None, hermitian: bool) -> Structure:
    """The structure without fill."""
    xp, rows, columns = array_module(source.indices), rows_of(source), source.indices
    matrix = Positions(source.indptr, columns, rows)
    if order is not None or recipe.reads_lower is False:
        if hermitian:
            read = xp.flatnonzero(
                rows <= columns if recipe.reads_lower is False else rows >= columns
            )
            rows, columns = rows[read], columns[read]
        if order is not None:
            rank = like(rows, inverted(order))
            rows, columns = rank[rows], rank[columns]
        if hermitian:
            rows, columns = xp.maximum(rows, columns), xp.minimum(rows, columns)
        matrix = sorted_positions(rows, columns, len(source.indptr) - 1)[0]
    upper = None if hermitian else cut_positions(matrix, False)[0]
    return Structure(cut_positions(matrix, True)[0], upper, order)


def structure_of(
    source: Source, recipe: Recipe, ordering: str | HostArray | None, hermitian: bool
) -> Structure:
    """The structure, where A lies. A ``hermitian`` method has the triangle that it reads."""
    if on_device(source.indices) and not recipe.fill:
        if isinstance(ordering, str):
            pattern = _pattern_of(source)
            pattern = _mirrored(pattern, recipe) if hermitian else pattern
            ordering = _order_of(ordering, pattern, hermitian)
        return _on_gpu(source, recipe, ordering, hermitian)
    pattern, plain = _pattern_of(source), ordering is None and not recipe.fill
    if hermitian and not (plain and recipe.reads_lower is not False):
        pattern = _mirrored(pattern, recipe)
    order = _order_of(ordering, pattern, hermitian)
    if not plain:
        pattern = _filled(pattern if hermitian else pattern.T.tocsr(), order, recipe.fill)
    sides = [True] if hermitian else [True, False]
    parts = [cut_triangle(pattern, lower, pattern.dtype)[0] for lower in sides]
    is_fill = tuple(part.data for part in parts) if recipe.fill else ()
    found = Structure(parts[0].sparsity, None if hermitian else parts[1].sparsity, order, is_fill)
    return found.moved(lambda array: like(source.indices, array))


def with_upper_of(source: Source, structure: Structure) -> Structure:
    """The structure with a U that has room for the mirror of L, and for this matrix."""
    own = structure_of(source, Recipe("ssor"), structure.order, hermitian=False).triangles[1]
    upper, lower = (part.to_scipy(np.ones(part.nnz, bool)) for part in (own, structure.lower))
    return structure._replace(upper=Sparsity.of(upper + lower.T.tocsr(), lower=False, copy=False))
