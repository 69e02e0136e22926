"""The maps from the entries of one canonical CSR pattern to those of a structure."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.sparsity import Sparsity, entry_at, rows_of, taken
from .._data.triangle import outside
from .._types import HostArray
from ..kernels.cpu import symbolic
from ..kernels.cpu.gather import ZERO
from .recipe import Recipe
from .structure import Structure, graph_of


class Listing(NamedTuple):
    """See ``kernels.cpu.incomplete`` for ``sources`` and ``window``."""

    lower: Sparsity
    upper: Sparsity
    order: HostArray | None
    sources: tuple[HostArray, HostArray]
    window: int
    strays: HostArray  # The offsets of entries that count and have no place, so they must be zero.
    unmatched: bool  # Whether a Hermitian A has an entry above the diagonal and none below.
    flip: HostArray | None  # If U is the transpose of L: for each of its entries, the offset in L.

    def row(self, row: int) -> int:
        """A row of the factors as a row of A."""
        return row if self.order is None else int(self.order[row])

    def refuse_strays(self, matrix: Any) -> None:
        """For CSR's three arrays, by their names."""
        if self.strays.size and (found := self.strays[matrix.data[self.strays] != 0]).size:
            raise outside(entry_at(matrix, found[0]))


def ignored(matrix: Any, reads_lower: bool) -> HostArray:
    """Which entries of CSR lie in the triangle that is not read."""
    return (np.greater if reads_lower else np.less)(matrix.indices, rows_of(matrix))


def _window(lower: Sparsity, upper: Sparsity) -> int:
    oldest = taken(upper.indptr, taken(lower.indices, lower.indptr[:-1]))
    return 1 << int((upper.indptr[1:] - oldest).max(initial=0)).bit_length()


def listing_of(matrix: Any, structure: Structure, recipe: Recipe) -> Listing:
    lower, upper, order, is_fill = structure
    graph, dtype, flip = graph_of(matrix, order), sp.get_index_dtype(maxval=matrix.nnz), None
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
    strays, unmatched = np.empty(0, np.int64), False
    if counts[0] + counts[1] - counts[2] + np.count_nonzero(skipped) < matrix.nnz:
        skipped[below] = skipped[above] = True
        if flip is not None and recipe.reads_lower is None:
            unpaired = ~skipped[:-1] & ignored(matrix, True)
            skipped[:-1] |= unpaired
            unmatched = bool(unpaired.any())
        strays = np.flatnonzero(~skipped[:-1])
    below = below if flip is None else taken(below, flip)
    return Listing(
        lower, upper, order, (below, above), _window(lower, upper), strays, unmatched, flip
    )
