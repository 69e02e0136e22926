"""Where A's values go in its factors. A map is made where A lies."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backends.base import Backend, Plan, Transposed
from .._backends.cpu.threads import together
from .._data.arrays import array_module, like, moved, on_device
from .._data.indexing import index_dtype, taken
from .._data.maps import located, looked_up
from .._data.options import Options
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
        rows = columns = frame.orders and like(source.indices, frame.orders[0].order)
        if frame.orders and frame.orders[1] is not frame.orders[0]:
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
    counts = [xp.count_nonzero(at >= 0) for at in (below, above, taken(above, upper.indptr[:-1]))]
    if counts[0] + counts[1] - counts[2] == left:  # Both triangles have the diagonal.
        return none, none, none
    is_done[below] = is_done[above] = True
    is_left = ~is_done[:-1]
    if structure.upper or side is not None:
        return xp.flatnonzero(is_left), none, none
    is_above = ignored(source, True)
    return xp.flatnonzero(is_left & ~is_above), xp.flatnonzero(is_left & is_above), none


def _offsets(source: Source, structure: Structure, upper: Sparsity, flip: Array | None) -> Any:
    """A map's fields from ``sources`` to ``witness``."""
    recipe, lower, _, frame, is_fill, _ = structure
    below, above = _sources(source, [lower, upper], frame)
    masks = is_fill if flip is None or not is_fill else (is_fill[0], taken(is_fill[0], flip))
    for sources, mask in zip((below, above), masks, strict=False):
        sources |= -mask.view(np.int8)  # ZERO has every bit set.
    placeless = _without_place(source, structure, upper, below, above)
    below = below if flip is None else taken(below, flip)
    has_second = recipe.reads_lower is not None and lower.n > 0 and int(upper.indptr[1]) > 1
    second = slice(1, 1 + has_second)  # That entry of U's first row.
    return (below, above), *placeless, array_module(below).maximum(below[second], above[second])


def scales_by_entry(source: Source, frame: Frame) -> Array | None:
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
    scales: Array | None  # From ``scales_by_entry``.
    schedule: Any = None
    # For L and for U, ``Plan.slots``; if the plans take the values just as a kernel writes them.
    packing: tuple[Array, ...] = ()

    @classmethod
    def of(
        cls, source: Source, structure: Structure, backend: Backend, solves: Solves
    ) -> "FactorMap":
        """For an A on this back end, of which only the positions and the dtype count."""
        structure, plans = structure.moved(backend.fetched), solves.plans
        recipe, lower, upper, frame, *_ = structure
        upper, flip = (upper, None) if upper else moved(solves.transposed(), backend.fetched)
        steps: list[Callable[[], Any]] = [partial(_offsets, source, structure, upper, flip)]
        steps.append(partial(backend.schedule, lower, upper, flip, solves.transposed, plans[0]))
        if recipe.is_plain_elimination and solves.options.keeps(source.data.dtype):
            steps += [partial(plans[0].slots, lower), partial(plans[1].slots, upper)]
        offsets, *planned = together(steps, solves.threads)
        schedule, *packing = moved(tuple(planned), backend.fetched)
        found = recipe, frame, backend, lower, upper, flip, *offsets, scales_by_entry(source, frame)
        return cls._make([*found, schedule, tuple(packing)])

    @property
    def triangles(self) -> tuple[Sparsity, Sparsity]:
        return self.lower, self.upper

    def moved(self, move: Callable[[Array], Array]) -> "FactorMap":
        """With its own arrays moved, but not the structure's."""
        own = self._fields.index("flip" if self.flip is None else "upper")
        return FactorMap._make([*self[:own], *moved(self[own:], move)])
