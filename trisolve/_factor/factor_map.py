"""Where A's values go in its factors. A map is made where A lies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backends.base import Backend
from .._backends.factorisation import Transposed
from .._data.arrays import array_module, like, on_device
from .._data.indexing import index_dtype, taken
from .._data.maps import located, looked_up
from .._data.sparsity import Sparsity, rows_of
from .._solve.reading import Source
from .._types import Array
from ..kernels.cpu import symbolic
from .frame import Frame
from .recipe import Recipe
from .symbolic import Structure, graph_of
from .validation import ignored


def _sources(source: Source, parts: list[Sparsity], frame: Frame) -> list[Array]:
    """For each entry of each part of the permuted A, its offset in A or ``ZERO``."""
    if on_device(source.indices):
        rows = columns = None
        if frame.orders:
            rows = columns = like(source.indices, frame.orders[0].order)
            if frame.orders[1] is not frame.orders[0]:
                columns = like(source.indices, frame.orders[1].order)
        places = ((looked_up(rows, rows_of(p)), looked_up(columns, p.indices)) for p in parts)
        return located(source, *places)
    dtype = index_dtype(len(source.indices))
    found = [np.empty(part.nnz, dtype) for part in parts]
    each = ((part.indptr, part.indices, to) for part, to in zip(parts, found, strict=True))
    graph, scratch = graph_of(source, frame), np.zeros(parts[0].n, dtype)
    symbolic.find_sources(graph, bool(frame.orders), *each, scratch)
    return found


def _is_known(source: Source, structure: Structure) -> Array:
    """Which entries lie on the factors' diagonal, or where the first matrix had one."""
    assert structure.pattern
    indptr, indices = (like(source.indices, array) for array in structure.pattern)
    first = Source(indices, indices, indptr, source.dtype)
    rows, columns = rows_of(source), source.indices
    is_known = located(first, (rows, columns))[0] >= 0
    if structure.recipe.is_hermitian:
        is_known |= located(first, (columns, rows))[0] >= 0
    return is_known if structure.recipe.matching else is_known | (rows == columns)


def _without_place(
    source: Source, structure: Structure, upper: Sparsity, below: Array, above: Array
) -> tuple[Array, Array, Array]:
    """A map's ``outside``, ``unmatched`` and ``dropped``.

    Sources in a triangle that is not read become ``ZERO``.
    """
    xp, nnz, side = array_module(below), len(source.indices), structure.recipe.reads_lower
    is_done = xp.zeros(nnz + 1, bool)  # By entry of A. The last is for ZERO.
    none, left = xp.empty(0, np.int64), nnz
    if side is not None:
        is_done[:-1] = ignored(source, side)
        left -= xp.count_nonzero(is_done)
        for sources in below, above:
            sources |= -is_done[sources].view(np.int8)
    if structure.pattern:  # An entry that the first matrix lacked is outside, even on fill.
        outside = xp.flatnonzero(~(is_done[:-1] | _is_known(source, structure)))
        is_done[below] = is_done[above] = is_done[outside] = True
        return outside, none, xp.flatnonzero(~is_done[:-1])
    counts = [
        xp.count_nonzero(part >= 0) for part in (below, above, taken(above, upper.indptr[:-1]))
    ]
    if counts[0] + counts[1] - counts[2] == left:  # Both triangles have the diagonal.
        return none, none, none
    is_done[below] = is_done[above] = True
    is_left = ~is_done[:-1]
    if structure.upper or side is not None:
        return xp.flatnonzero(is_left), none, none
    is_above = ignored(source, True)
    return xp.flatnonzero(is_left & ~is_above), xp.flatnonzero(is_left & is_above), none


def scales_by_entry(source: Source, frame: Frame) -> Array | None:
    """What each of A's entries is multiplied by, where they lie."""
    if frame.scales is None:
        return None
    r, c = (like(source.indices, side) for side in frame.scales)
    return taken(r, rows_of(source)) * taken(c, source.indices)


class Packing(NamedTuple):
    """Where the factors' values go if a kernel writes them for the plans: L's, and then U's."""

    slots: list[Array]  # For each entry, its offset among the plan's values.
    sizes: list[int]  # How many values the plan has.


class FactorMap(NamedTuple):
    """All that the numeric step needs for matrices of one sorted CSR pattern, but their values."""

    recipe: Recipe
    frame: Frame
    backend: Backend  # The one that factorises. The arrays below lie in its memory.
    lower: Sparsity
    upper: Sparsity
    flip: Array | None  # This and the next are as in a ``Task``.
    sources: tuple[Array, Array]
    # The next four are offsets of A's entries.
    outside: Array  # Those that count and have no place in the factors, so must be zero.
    unmatched: Array  # Those of a Hermitian A above the diagonal that have none below.
    dropped: Array  # Those that ``drop`` gave no place, and that may be nonzero all the same.
    witness: Array  # If one triangle is read: perhaps one of its entries off the diagonal.
    scales: Array | None  # From ``scales_by_entry``.
    # The last two follow from the plans, which add them.
    schedule: Any = None
    packing: Packing | None = None

    @classmethod
    def of(
        cls, source: Source, structure: Structure, backend: Backend, transposed: Transposed
    ) -> "FactorMap":
        """For an A on this back end. ``transposed`` is L's, and is used if there is no U."""
        recipe, lower, upper, frame, is_fill, _ = structure.moved(backend.fetched)
        xp, flip = array_module(source.indices), None
        if upper is None:
            upper, flip = transposed()
            upper, flip = upper.moved(backend.fetched), backend.fetched(flip)
        below, above = _sources(source, [lower, upper], frame)
        masks = is_fill if flip is None or not is_fill else (is_fill[0], taken(is_fill[0], flip))
        for sources, mask in zip((below, above), masks, strict=False):
            sources |= -mask.view(np.int8)  # ZERO has every bit set.
        outside, unmatched, dropped = _without_place(source, structure, upper, below, above)
        witness = xp.empty(0, np.int64)
        below = below if flip is None else taken(below, flip)
        if recipe.reads_lower is not None and lower.n and int(upper.indptr[1]) > 1:
            witness = xp.maximum(below[1:2], above[1:2])  # The second entry of U's first row.
        offsets = flip, (below, above), outside, unmatched, dropped, witness
        return cls(recipe, frame, backend, lower, upper, *offsets, scales_by_entry(source, frame))

    @property
    def triangles(self) -> tuple[Sparsity, Sparsity]:
        return self.lower, self.upper

    def moved(self, move: Callable[[Array], Array]) -> "FactorMap":
        """With all its own arrays moved, but not the structure's."""
        packing = self.packing
        return self._replace(
            upper=self.upper if self.flip is None else self.upper.moved(move),
            flip=None if self.flip is None else move(self.flip),
            sources=(move(self.sources[0]), move(self.sources[1])),
            outside=move(self.outside),
            unmatched=move(self.unmatched),
            dropped=move(self.dropped),
            witness=move(self.witness),
            scales=None if self.scales is None else move(self.scales),
            schedule=self.schedule and self.schedule.moved(move),
            packing=packing and packing._replace(slots=[*map(move, packing.slots)]),
        )
