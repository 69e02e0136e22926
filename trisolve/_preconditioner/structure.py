"""The symbolic step: an order, the factors' positions with their fill, and where A's values go."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.arrays import grown
from .._data.sparsity import Sparsity, entry_at, inverted, rows_of, taken
from .._data.triangle import arrays_of, cut_triangle, outside_pattern
from .._data.validation import as_permutation
from .._types import ArrayLike, HostArray
from ..kernels.cpu import symbolic
from ..kernels.cpu.gather import ZERO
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
    is_fill: tuple[HostArray, ...] = ()  # For each factor's entries; empty where there is no fill.

    @property
    def triangles(self) -> list[Sparsity]:
        return [self.lower, self.upper] if self.upper else [self.lower]


def _graph_of(matrix: sp.csr_array, order: HostArray | None) -> tuple[HostArray, ...]:
    """What the symbolic kernels take: the index arrays of CSR, an order and its inverse."""
    if order is None:
        order = rank = np.arange(matrix.shape[0], dtype=np.int32)
    else:
        rank = inverted(order)
    return *arrays_of(matrix)[:2], order, rank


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
    n, graph = transpose.shape[0], _graph_of(transpose, order)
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


def structure_of(
    matrix: sp.csr_array, recipe: Recipe, ordering: str | HostArray | None, hermitian: bool
) -> Structure:
    """The structure for canonical CSR. A ``hermitian`` method has the triangle that it reads."""
    pattern = sp.csr_array((np.ones(matrix.nnz, bool), *arrays_of(matrix)[1::-1]), matrix.shape)
    plain = ordering is None and not recipe.fill
    if hermitian and not (plain and recipe.reads_lower is not False):
        half = cut_triangle(pattern, recipe.reads_lower is not False, pattern.dtype)[0]
        pattern = half.to_scipy(copy=False)
        pattern = pattern + pattern.T
    order = _order_of(ordering, pattern, hermitian)
    if not plain:
        pattern = _filled(pattern if hermitian else pattern.T.tocsr(), order, recipe.fill)
    sides = [True] if hermitian else [True, False]
    parts = [cut_triangle(pattern, lower, pattern.dtype)[0] for lower in sides]
    is_fill = tuple(part.data for part in parts) if recipe.fill else ()
    return Structure(parts[0].sparsity, None if hermitian else parts[1].sparsity, order, is_fill)


def with_upper_of(matrix: sp.csr_array, structure: Structure) -> Structure:
    """The structure with a U that has room for the mirror of L, and for this matrix."""
    own = structure_of(matrix, Recipe("ssor"), structure.order, hermitian=False).triangles[1]
    upper, lower = (part.to_scipy(np.ones(part.nnz, bool)) for part in (own, structure.lower))
    return structure._replace(upper=Sparsity.of(upper + lower.T.tocsr(), lower=False, copy=False))


def ignored(matrix: sp.csr_array, reads_lower: bool) -> HostArray:
    """Which entries of CSR lie in the triangle that is not read."""
    return (np.greater if reads_lower else np.less)(matrix.indices, rows_of(matrix))


def _window(lower: Sparsity, upper: Sparsity) -> int:
    """A power of two above the entries of U that lie between a row and its oldest pivot."""
    oldest = taken(upper.indptr, taken(lower.indices, lower.indptr[:-1]))
    return 1 << int((upper.indptr[1:] - oldest).max(initial=0)).bit_length()


class FactorMap(NamedTuple):
    """Where the entries of one sorted CSR pattern go in the factors of a structure.

    See ``kernels.cpu.incomplete`` for ``sources`` and ``window``.
    """

    lower: Sparsity
    upper: Sparsity
    order: HostArray | None
    sources: tuple[HostArray, HostArray]
    window: int
    outside: HostArray  # The offsets of entries that count and have no place, so must be zero.
    unmatched: bool  # Whether a Hermitian A has an entry above the diagonal and none below.
    flip: HostArray | None  # If U is the transpose of L: for each of its entries, the offset in L.

    @classmethod
    def of(cls, matrix: sp.csr_array, structure: Structure, recipe: Recipe) -> "FactorMap":
        lower, upper, order, is_fill = structure
        graph, dtype, flip = _graph_of(matrix, order), sp.get_index_dtype(maxval=matrix.nnz), None
        if upper is None:
            upper, flip = lower.transposed()
        below, above = (np.empty(part.nnz, dtype) for part in (lower, upper))
        parts = (lower.indptr, lower.indices, below), (upper.indptr, upper.indices, above)
        symbolic.find_sources(graph, parts, np.full(lower.n, ZERO, dtype))
        skipped = np.zeros(matrix.nnz + 1, bool)  # The last is for ZERO.
        if recipe.reads_lower is not None:
            skipped[:-1] = ignored(matrix, recipe.reads_lower)
            below[skipped[below]] = above[skipped[above]] = ZERO
        if is_fill:
            masks = is_fill if flip is None else (is_fill[0], taken(is_fill[0], flip))
            for sources, mask in zip((below, above), masks, strict=True):
                sources |= -mask.view(np.int8)  # ZERO has every bit set.
        counts = [np.count_nonzero(part >= 0) for part in (below, above, above[upper.indptr[:-1]])]
        outside, unmatched = np.empty(0, np.int64), False
        if counts[0] + counts[1] - counts[2] + np.count_nonzero(skipped) < matrix.nnz:
            skipped[below] = skipped[above] = True
            if flip is not None and recipe.reads_lower is None:
                unpaired = ~skipped[:-1] & ignored(matrix, True)
                skipped[:-1] |= unpaired
                unmatched = bool(unpaired.any())
            outside = np.flatnonzero(~skipped[:-1])
        below = below if flip is None else taken(below, flip)
        return cls(
            lower, upper, order, (below, above), _window(lower, upper), outside, unmatched, flip
        )

    def row(self, row: int) -> int:
        """A row of the factors as a row of A."""
        return row if self.order is None else int(self.order[row])

    def refuse_outside(self, matrix: sp.csr_array) -> None:
        """Raise if a matrix of this pattern has a nonzero that the structure has no place for."""
        if self.outside.size and (found := self.outside[matrix.data[self.outside] != 0]).size:
            raise outside_pattern(entry_at(matrix, found[0]))
