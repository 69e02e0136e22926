"""The symbolic step: an order, and the factors' positions with their fill.

Finding fill, or any order but a colouring, runs on the host. The rest runs where A lies.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import scipy.sparse as sp

from .._backends.cpu.pauses import resumed
from .._backends.cuda.positions import cut, inspected, inverted, rearranged
from .._data.arrays import grown, like, on_device
from .._data.progress import announce
from .._data.sparsity import Permutation, Sparsity
from .._data.triangle import cut_triangle
from .._data.validation import index_arrays
from .._solve.reading import Source
from .._types import Array, HostArray
from ..kernels.cpu import symbolic as kernels
from ..kernels.cpu.pauses import NEEDS_ROOM, TOO_FULL
from .colouring import COLOURINGS, coloured_on_gpu
from .faults import Cause, FactorError
from .frame import Frame, Sides
from .orderings import order_of, pattern_of
from .recipe import Recipe

# The factors may have so many times A's entries, or this many if that is more.
FILL_RATIO, FILL_FLOOR = 100, 10**7


def fill_limit(nnz: int, n: int) -> int:
    return max(FILL_RATIO * nnz, FILL_FLOOR, nnz + n)


def too_much_fill(recipe: Recipe, limit: int) -> FactorError:
    setting = f"fill={recipe.fill}" if recipe.drop is None else f"drop={recipe.drop!r}"
    return FactorError(
        f"{setting} would give factors of more than {limit:,} entries; the limit is {FILL_RATIO} "
        f"times A's entries, or {FILL_FLOOR:,} if that is more",
        Cause.TOO_FULL,
    )


class Structure(NamedTuple):
    """What the symbolic step finds: all that a recipe's factors are, but for their values."""

    recipe: Recipe
    lower: Sparsity
    upper: Sparsity | None  # None for the transpose of L; in SSOR, for one that is not known.
    frame: Frame = Frame()
    is_fill: tuple[Array, ...] = ()  # For each factor's entries; empty where there is no fill.
    pattern: Sides | None = None  # With ``drop``: the indptr and indices of the first A.

    @property
    def triangles(self) -> list[Sparsity]:
        return [self.lower, self.upper] if self.upper else [self.lower]

    def moved(self, move: Callable[[Array], Array]) -> "Structure":
        """The same in another memory. The pattern stays on the host, and so does a frame there."""
        upper, is_fill = self.upper and self.upper.moved(move), tuple(map(move, self.is_fill))
        return self._replace(
            lower=self.lower.moved(move), upper=upper, frame=self.frame.moved(move), is_fill=is_fill
        )


def graph_of(matrix: Source | sp.csr_array, frame: Frame) -> tuple[HostArray, ...]:
    """What the symbolic kernels take: CSR's index arrays, the rows' order, the columns' rank."""
    if frame.orders:
        order, rank = frame.orders[0].order, frame.orders[1].rank
    else:
        order = rank = np.arange(len(matrix.indptr) - 1, dtype=np.int32)
    return *index_arrays(matrix), order, rank


def _levels_up_to(
    fill: int, graph: tuple[HostArray, ...], below: HostArray, limit: int
) -> sp.csr_array | None:
    """Unsorted CSR whose values say which entries are fill; None if they would pass the limit."""
    n, room = len(below), (1 + min(fill, 3)) * len(graph[1]) + 2 * len(below) + 1
    starts, key_starts = np.zeros((2, n + 1), np.int64)
    columns, is_fill, keys = (np.empty(room, dtype) for dtype in (np.int32, bool, np.int64))
    work = np.full(n, kernels.ABSENT, np.int32), np.empty(n + 1, np.int64), below
    row, why = 0, NEEDS_ROOM
    while why == NEEDS_ROOM:
        columns, is_fill = (grown(array, starts[row], n) for array in (columns, is_fill))
        keys = grown(keys, key_starts[row], n)
        pattern, pivots = (starts, columns, is_fill), (key_starts, keys)
        row, why, _ = resumed(kernels.add_fill, row, graph, fill, limit, pattern, pivots, work)
    if why == TOO_FULL:
        return None
    size = starts[-1]
    starts = starts.astype(sp.get_index_dtype(maxval=size))
    return sp.csr_array((is_fill[:size], columns[:size], starts), shape=(n, n))


def _filled(transpose: sp.csr_array, frame: Frame, recipe: Recipe) -> sp.csr_array:
    """Sorted CSR of L + U whose values say which entries are fill, from A's transpose.

    Entries of level l meet each other from level 2 l + 1 on, and where there are too many of them,
    that takes far longer than finding them. So such lower levels are tried first.
    """
    n, graph, fill = transpose.shape[0], graph_of(transpose, frame), recipe.fill
    limit, below = fill_limit(transpose.nnz, n), np.zeros(n, int)
    if fill:
        announce(transpose.nnz, "finding the fill up to level %d", fill)
        kernels.count_below(graph, below)
    levels, size = [min(fill, n)], -1
    while levels[0] > 2:
        levels.insert(0, (levels[0] - 1) // 2)
    for level in levels:
        if (filled := _levels_up_to(level, graph, below, limit)) is None:
            raise too_much_fill(recipe, limit)
        if (found := filled).nnz == size:  # No higher level adds anything either.
            break
        size = found.nnz
    return found.T.tocsr()


def _mirrored(pattern: sp.csr_array, recipe: Recipe) -> sp.csr_array:
    """The triangle that a Hermitian method reads, and its transpose."""
    half = cut_triangle(pattern, recipe.reads_lower is not False, pattern.dtype)[0]
    return (pattern := half.to_scipy(copy=False)) + pattern.T


def _side(recipe: Recipe) -> bool | None:
    """Whether a structure comes from A's lower triangle or its upper; None for both."""
    return recipe.reads_lower is not False if recipe.is_hermitian else None


def _order_on_gpu(source: Source, recipe: Recipe, ordering: str | HostArray) -> Permutation:
    if not isinstance(ordering, str):
        return Permutation(order := like(source.indices, ordering), inverted(order))
    if ordering in COLOURINGS:
        announce(len(source.indices), "finding the %s ordering", ordering)
        return coloured_on_gpu(source, _side(recipe), by_blocks=ordering == "blocks")
    pattern = _mirrored(pattern_of(source), recipe) if recipe.is_hermitian else pattern_of(source)
    found = cast(HostArray, order_of(ordering, pattern, recipe.is_hermitian))
    return _order_on_gpu(source, recipe, found)


def _on_gpu(source: Source, recipe: Recipe, ordering: str | HostArray | None) -> Structure:
    """The structure without fill. Its order stays on the GPU too."""
    order = None if ordering is None else _order_on_gpu(source, recipe, ordering)
    hermitian, matrix = recipe.is_hermitian, cast(Any, source)
    if order or recipe.reads_lower is False:
        matrix = inspected(*rearranged(source, order and order.rank, _side(recipe), fold=hermitian))
    lower, *upper = cut(matrix, [True] if hermitian else [True, False], persistent=True)[0]
    return Structure(recipe, lower, upper[0] if upper else None, Frame(order and (order, order)))


def symbolic(source: Source, recipe: Recipe, ordering: str | HostArray | None) -> Structure:
    """The structure that follows from A's positions alone, where A lies."""
    hermitian = recipe.is_hermitian
    if on_device(source.indices) and not recipe.fill:
        return _on_gpu(source, recipe, ordering)
    pattern, plain = pattern_of(source), ordering is None and not recipe.fill
    if hermitian and not (plain and recipe.reads_lower is not False):
        pattern = _mirrored(pattern, recipe)
    frame = Frame.of(order_of(ordering, pattern, hermitian))
    if not plain:
        pattern = _filled(pattern if hermitian else pattern.T.tocsr(), frame, recipe)
    sides = [True] if hermitian else [True, False]
    parts = [cut_triangle(pattern, lower, pattern.dtype)[0] for lower in sides]
    is_fill = tuple(part.data for part in parts) if recipe.fill else ()
    upper = None if hermitian else parts[1].sparsity
    found = Structure(recipe, parts[0].sparsity, upper, frame, is_fill)
    return found.moved(partial(like, source.indices))
