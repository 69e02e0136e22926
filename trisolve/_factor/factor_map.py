"""Where A's values go in its factors. A map is made where A lies."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._backends.base import Answer, ArrayOps
from .._backends.choose import ops_for
from .._backends.cuda.incomplete import Schedule
from .._data.arrays import array_module, like, on_device, to_host
from .._data.indexing import index_dtype, taken
from .._data.maps import EntryMap, located, looked_up
from .._data.sparsity import Sparsity, entry_at, rows_of
from .._solve.reading import Source
from .._types import Array, HostArray
from ..kernels.cpu import symbolic
from ..kernels.cpu.gather import ZERO
from .recipe import Recipe
from .symbolic import Structure, graph_of


def ignored(matrix: Source | sp.csr_array, reads_lower: bool) -> Array:
    """Which entries of CSR lie in the triangle that is not read."""
    rows = rows_of(matrix)
    return matrix.indices > rows if reads_lower else matrix.indices < rows


def nonzero_among(source: Source, offsets: Array) -> Answer:
    """Whether A has a nonzero at one of these offsets, of which some may be ``ZERO``."""
    if not offsets.size:
        return False
    ops = ops_for(source.data)
    return ops.has_nonzero(ops.gather(source.data, EntryMap(offsets), source.data.dtype))


def _window(lower: Sparsity, upper: Sparsity) -> int:
    """A power of two above the entries of U that lie between a row and its oldest pivot."""
    oldest = upper.indptr.take(lower.indices.take(lower.indptr[:-1]))
    return 1 << int((upper.indptr[1:] - oldest).max(initial=0)).bit_length()


def _sources(source: Source, parts: list[Sparsity], structure: Structure) -> list[Array]:
    """For each entry of each part of the permuted A, its offset in A or ``ZERO``."""
    if on_device(source.indices):
        order = None if structure.order is None else like(source.indices, structure.order)
        rows = order if structure.matched is None else like(source.indices, structure.matched)
        return [
            located(source, looked_up(rows, rows_of(part)), looked_up(order, part.indices))
            for part in parts
        ]
    indptr, indices, order, rank = graph_of(source, structure.order)
    graph = indptr, indices, order if structure.matched is None else structure.matched, rank
    dtype = index_dtype(len(source.indices))
    found = [np.empty(part.nnz, dtype) for part in parts]
    each = ((part.indptr, part.indices, to) for part, to in zip(parts, found, strict=True))
    symbolic.find_sources(graph, *each, np.full(parts[0].n, ZERO, dtype))
    return found


def _is_known(source: Source, structure: Structure, hermitian: bool) -> Array:
    """Which entries lie on the factors' diagonal, or where the first matrix had one."""
    assert structure.pattern
    indptr, indices = (like(source.indices, array) for array in structure.pattern)
    first, rows, columns = (
        Source(indices, indices, indptr, source.dtype),
        rows_of(source),
        source.indices,
    )
    is_known = located(first, rows, columns) >= 0
    if hermitian:
        is_known |= located(first, columns, rows) >= 0
    return is_known if structure.matched is not None else is_known | (rows == columns)


class FactorMap(NamedTuple):
    """Where the entries of one sorted CSR pattern go in the factors of a structure.

    See ``kernels.cpu.incomplete`` for ``sources`` and ``window``.
    """

    lower: Sparsity
    upper: Sparsity
    rows: HostArray | None  # This and the next are the structure's.
    order: HostArray | None
    sources: tuple[Array, Array]
    flip: Array | None  # If U is the transpose of L: for each of its entries, the offset in L.
    # The next four are offsets in A.
    outside: Array  # The entries that count and have no place, so must be zero.
    unmatched: Array  # Those of a Hermitian A above the diagonal that have none below.
    probe: Array  # If one triangle is read: perhaps one of its entries off the diagonal.
    dropped: Array  # Those that have no place, and may be nonzero all the same.
    scales: Array | None  # What each entry is multiplied by.
    ones: HostArray | None  # What a vector of ones then becomes, in the factors' order.
    window: int = 0  # For the host's kernels.
    schedule: Schedule | None = None  # For a GPU's.

    @classmethod
    def of(
        cls,
        source: Source,
        structure: Structure,
        recipe: Recipe,
        transposed: Callable[[], tuple[Sparsity, Array]] | None = None,
    ) -> "FactorMap":
        """The structure lies where A does. A's values are not read.

        ``transposed`` stands for that method of its L, for a caller that needs the result too.
        """
        lower, upper, order, is_fill, *_ = structure
        xp, nnz, flip = array_module(source.indices), len(source.indices), None
        if upper is None:
            upper, flip = (transposed or lower.transposed)()
        below, above = _sources(source, [lower, upper], structure)
        skipped = xp.zeros(nnz + 1, bool)  # The last is for ZERO.
        masks = is_fill if flip is None or not is_fill else (is_fill[0], taken(is_fill[0], flip))
        for sources, mask in zip((below, above), masks, strict=False):
            sources |= -mask.view(np.int8)  # ZERO has every bit set.
        if recipe.reads_lower is not None:
            skipped[:-1] = ignored(source, recipe.reads_lower)
            for sources in below, above:
                sources |= -skipped[sources].view(np.int8)
        counts = [xp.count_nonzero(part >= 0) for part in (below, above, above[upper.indptr[:-1]])]
        outside = unmatched = probe = dropped = xp.empty(0, np.int64)
        if structure.pattern:
            outside = xp.flatnonzero(
                ~(skipped[:-1] | _is_known(source, structure, flip is not None))
            )
            skipped[below] = skipped[above] = skipped[outside] = True
            dropped = xp.flatnonzero(~skipped[:-1])
        elif counts[0] + counts[1] - counts[2] + xp.count_nonzero(skipped) < nnz:
            skipped[below] = skipped[above] = True
            if flip is not None and recipe.reads_lower is None:
                skipped[unmatched := xp.flatnonzero(~skipped[:-1] & ignored(source, True))] = True
            outside = xp.flatnonzero(~skipped[:-1])
        below = below if flip is None else taken(below, flip)
        if recipe.reads_lower is not None and lower.n and int(upper.indptr[1]) > 1:
            probe = xp.maximum(below[1:2], above[1:2])  # The second entry of U's first row.
        scales = ones = None
        if structure.scales:
            r, c = (like(below, side) for side in structure.scales)
            scales = taken(r, rows_of(source)) * taken(c, source.indices)
            ones = 1 / structure.scales[1][slice(None) if order is None else order]
        offsets = (below, above), flip, outside, unmatched, probe, dropped
        found = cls(lower, upper, structure.rows, order, *offsets, scales, ones)
        return found if on_device(below) else found._replace(window=_window(lower, upper))

    def _moved(self, move: Callable[[Array], Array]) -> "FactorMap":
        """With all its own arrays moved, but not the structure's."""
        return self._replace(
            upper=self.upper if self.flip is None else self.upper.moved(move),
            sources=(move(self.sources[0]), move(self.sources[1])),
            flip=None if self.flip is None else move(self.flip),
            outside=move(self.outside),
            unmatched=move(self.unmatched),
            probe=move(self.probe),
            dropped=move(self.dropped),
            scales=None if self.scales is None else move(self.scales),
            schedule=self.schedule and self.schedule.moved(move),
        )

    def persistent(self, ops: ArrayOps) -> "FactorMap":
        return self._moved(ops.persistent)

    def row(self, row: int) -> int:
        """A row of the factors as a row of A."""
        return row if self.rows is None else int(self.rows[row])

    def scaled(self, source: Source) -> Source:
        """The matrix that is factorised, in A's own order and dtype."""
        data = source.data
        return source._replace(data=ops_for(data).convert(data, data.dtype, factors=self.scales))

    def first_outside(self, source: Source) -> tuple[int, int]:
        """The row and column of the first nonzero among ``outside``, for an A that has one."""
        offsets = to_host(self.outside)
        return entry_at(source, int(offsets[to_host(source.data)[offsets] != 0][0]))
