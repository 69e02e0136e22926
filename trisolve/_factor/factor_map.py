"""Where A's values go in its factors. A map is made where A lies."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backends.base import Backend, Plan, Transposed
from .._backends.cpu.threads import together
from .._backends.cuda.positions import locate
from .._data.arrays import array_module, like, moved, on_device
from .._data.indexing import index_dtype, taken
from .._data.maps import EntryMap, located, map_to_sums
from .._data.options import Options
from .._data.sparsity import Sparsity, rows_of
from .._solve.reading import Source
from .._types import Array, HostArray
from ..kernels.cpu import symbolic
from .frame import Frame
from .recipe import Recipe
from .symbolic import Structure, graph_of
from .validation import ignored


def _host_sources(
    source: Source, structure: Structure, upper: Sparsity, flip: HostArray | None, counts: bool
) -> tuple[HostArray, HostArray, int | None]:
    """What the GPU's ``locate`` gives."""
    recipe, lower, _, frame, is_fill, _ = structure
    dtype = index_dtype(len(source.indices))
    below, above = found = [np.empty(part.nnz, dtype) for part in (lower, upper)]
    each = ((part.indptr, part.indices, to) for part, to in zip((lower, upper), found, strict=True))
    symbolic.find_sources(
        graph_of(source, frame), bool(frame.orders), *each, np.zeros(lower.n, dtype)
    )
    masks = is_fill if flip is None or not is_fill else (is_fill[0], taken(is_fill[0], flip))
    if recipe.reads_lower is not None:
        unread = np.append(ignored(source, recipe.reads_lower), False)  # The last is for ZERO.
        masks = tuple(
            unread[own] | mask for own, mask in zip(found, masks or (False, False), strict=True)
        )
    for sources, mask in zip(found, masks, strict=False):
        sources |= -mask.view(np.int8)  # ZERO has every bit set.
    hits = None
    if counts:  # Both triangles have the diagonal.
        diagonal = taken(above, upper.indptr[:-1])
        hits = sum(int(np.count_nonzero(own >= 0)) for own in found) - int((diagonal >= 0).sum())
    return below if flip is None else taken(below, flip), above, hits


def _sources(
    source: Source, structure: Structure, upper: Sparsity, flip: Array | None, counts: bool
) -> tuple[Array, Array, int | None]:
    """The sources of L and U; and if it ``counts``, how many of A's entries are among them."""
    if not on_device(source.indices):
        return _host_sources(source, structure, upper, flip, counts)
    recipe, lower, _, frame, is_fill, _ = structure
    orders = frame.orders and [like(source.indices, own.order) for own in frame.orders]
    return locate(source, (lower, upper), flip, is_fill, orders, recipe.reads_lower, counts)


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
    source: Source, structure: Structure, below: Array, above: Array
) -> tuple[Array, Array, Array]:
    """A map's ``outside``, ``unmatched`` and ``dropped``."""
    xp, nnz, side = array_module(below), len(source.indices), structure.recipe.reads_lower
    is_done, none = xp.zeros(nnz + 1, bool), xp.empty(0, np.int64)  # The last is for ZERO.
    if side is not None:
        is_done[:-1] = ignored(source, side)
    if structure.pattern:  # An entry that the first matrix lacked is outside, even on fill.
        outside = xp.flatnonzero(~(is_done[:-1] | _is_known(source, structure)))
        is_done[below] = is_done[above] = is_done[outside] = True
        return outside, none, xp.flatnonzero(~is_done[:-1])
    is_done[below] = is_done[above] = True
    is_left = ~is_done[:-1]
    if structure.upper or side is not None:
        return xp.flatnonzero(is_left), none, none
    is_above = ignored(source, True)
    return xp.flatnonzero(is_left & ~is_above), xp.flatnonzero(is_left & is_above), none


def _entries_read(source: Source, side: bool | None) -> int:
    if source.census:
        return source.census.read(side)
    return len(source.indices) - (side is not None and int(ignored(source, side).sum()))


def _offsets(
    source: Source, structure: Structure, upper: Sparsity, flip: Array | None, is_first: bool
) -> Any:
    """A map's fields from ``sources`` to ``witness``.

    A structure has a place for all that it read of its first matrix. But a Hermitian one may have
    read only half.
    """
    xp, side = array_module(source.indices), structure.recipe.reads_lower
    fits = is_first and not structure.pattern and bool(structure.upper or side is not None)
    below, above, hits = _sources(source, structure, upper, flip, not (fits or structure.pattern))
    placeless = (none := xp.empty(0, np.int64), none, none)
    if not (fits or (hits is not None and hits == _entries_read(source, side))):
        placeless = _without_place(source, structure, below, above)
    has_second = side is not None and upper.n > 0 and int(upper.indptr[1]) > 1
    witness = xp.maximum(below[1:2], above[1:2]) if has_second else none  # In U's first row.
    return (below, above), *placeless, witness


def _unscaled_ones(source: Source, frame: Frame) -> Array | None:
    """The vector that stands for A's ones among the factors' unknowns; None for ones."""
    return like(source.indices, 1 / frame.scales_in_order(1)) if frame.scales else None


class Modification(NamedTuple):
    """How to keep A's row sums, whatever its columns have been scaled by.

    That takes a v for which L U v is to be A v, and v times the entries that ``drop`` gave no
    place. Each of those is a term, and so is its conjugate if it stands for its mirror too.
    """

    v: Array | None  # None for ones.
    columns: Array | None = None  # By term: where it reads v.
    sums: EntryMap | None = None  # From the terms to their rows.

    @classmethod
    def of(cls, source: Source, structure: Structure, dropped: Array) -> "Modification":
        frame, here = structure.frame, partial(like, source.indices)
        v = _unscaled_ones(source, frame)
        if not dropped.size:
            return cls(v)
        rows, columns = rows_of(source)[dropped], source.indices[dropped]
        if frame.orders:
            rows, columns = here(frame.orders[0].rank)[rows], here(frame.orders[1].rank)[columns]
        if structure.recipe.reads_lower is not None:
            joined = array_module(rows).concatenate
            rows, columns = joined([rows, columns]), joined([columns, rows])
        return cls(v, columns, map_to_sums(rows, structure.lower.n))


def _scales_by_entry(source: Source, frame: Frame) -> Array | None:
    """What each of A's entries is multiplied by, where they lie."""
    if frame.scales is None:
        return None
    r, c = (like(source.indices, side) for side in frame.scales)
    return taken(r, rows_of(source)) * taken(c, source.indices)


class Solves(NamedTuple):
    """What a map needs of a preconditioner's analysis."""

    plans: tuple[Plan, Plan]  # Of the solves with L and with U.
    transposed: Transposed  # Of the structure's last triangle.
    options: Options
    threads: int  # Those that may share a step of the set-up.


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
    witness: Array  # One off the diagonal that is read, if any: a nonzero spares ``refuse_unread``.
    scales: Array | None  # What the frame multiplies each of A's entries by.
    modification: Modification | None
    schedule: Any
    # For L and for U, ``Plan.slots``; if the plans take the values just as a kernel writes them.
    packing: tuple[Array, ...]

    @classmethod
    def of(
        cls, source: Source, structure: Structure, backend: Backend, solves: Solves, is_first: bool
    ) -> "FactorMap":
        """For an A on this back end, of which only the positions and the dtype count.

        ``is_first`` says that the structure was made from this very matrix.
        """
        structure, plans = structure.moved(backend.fetched), solves.plans
        recipe, lower, upper, frame, *_ = structure
        upper, flip = (upper, None) if upper else moved(solves.transposed(), backend.fetched)
        scheduled = lower, upper, flip, solves.transposed, plans[0], bool(recipe.modified)
        steps: list[Callable[[], Any]] = [
            partial(_offsets, source, structure, upper, flip, is_first),
            partial(backend.schedule, *scheduled),
        ]
        if recipe.is_plain_elimination and solves.options.keeps(source.data.dtype):
            steps += [partial(plans[0].slots, lower), partial(plans[1].slots, upper)]
        offsets, *planned = together(steps, solves.threads)
        schedule, *packing = moved(tuple(planned), backend.fetched)
        found = recipe, frame, backend, lower, upper, flip, *offsets
        scales = _scales_by_entry(source, frame)
        modification = Modification.of(source, structure, offsets[3]) if recipe.modified else None
        return cls._make([*found, scales, modification, schedule, tuple(packing)])

    @property
    def triangles(self) -> tuple[Sparsity, Sparsity]:
        return self.lower, self.upper

    def rescaled(self, source: Source, frame: Frame) -> "FactorMap":
        """For a frame that has other scales."""
        own = self.modification and self.modification._replace(v=_unscaled_ones(source, frame))
        return self._replace(frame=frame, scales=_scales_by_entry(source, frame), modification=own)
