"""Orders with few levels: colour by colour, for a greedy colouring of rows or of blocks of them.

Each takes the first colour that none of its earlier neighbours has. Both devices find the same.
"""

from math import prod
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._backends.boxes import box_counts, find_strides
from .._backends.cuda.passes import DevicePasses
from .._backends.cuda.paths import colours_of
from .._backends.cuda.planner.graph import Passes
from .._backends.cuda.planner.host import HOST_PASSES
from .._backends.cuda.positions import cut, inspected, rearranged, sorted_rows
from .._backends.cuda.runtime import gpu_of
from .._data.indexing import taken
from .._data.sparsity import Permutation, Sparsity, rows_of
from .._data.triangle import cut_triangle
from .._solve.reading import Source
from .._types import Array, HostArray
from ..kernels.cpu import symbolic
from ..kernels.cpu.ordering import sorted_by

COLOURINGS = "multicolor", "blocks"
# Points along each direction. Larger blocks save few more steps of a solver, and add levels.
_SIDES = 16, 16, 16


def _blocks(lower: Sparsity, passes: Passes) -> Array | None:
    """Each row's block of the grid that the triangle shows; None if it shows none.

    A coordinate of the planner's counts steps in its own direction and in all slower ones.
    """
    if not (strides := find_strides(lower, passes.distances)):
        return None
    space = passes.trace(lower, strides)[0]
    if prod(box_counts(space, _SIDES)) > lower.n:
        return None
    first, second, third = space.coordinates
    grid = space._replace(coordinates=(first - second, second - third, third))
    return passes.boxes(grid, _SIDES, None)


def coloured_on_host(pattern: sp.csr_array, is_symmetric: bool, by_blocks: bool) -> HostArray:
    """The order for canonical CSR whose values are all True."""
    n, blocks, graph = pattern.shape[0], None, pattern
    if by_blocks:
        blocks = _blocks(cut_triangle(pattern, True, pattern.dtype)[0].sparsity, HOST_PASSES)
    if blocks is not None:
        rows, columns = taken(blocks, rows_of(pattern)), taken(blocks, pattern.indices)
        between = np.flatnonzero(rows != columns)
        graph = sp.csr_array((pattern.data[between], (rows[between], columns[between])), (n, n))
    graph, colours = graph if is_symmetric else graph + graph.T, np.empty(n, np.int32)
    symbolic.colour(graph.indptr, graph.indices, colours, np.full(n + 1, -1, np.int32))
    return sorted_by(np.arange(n, dtype=np.int32), colours if blocks is None else colours[blocks])


def coloured_on_gpu(source: Source, reads_lower: bool | None, by_blocks: bool) -> Permutation:
    """The order for one triangle of a matrix, or for None both."""
    blocks = None
    if by_blocks:
        below: Any = source
        if reads_lower is False:
            below = inspected(*rearranged(source, None, False, fold=True))
        (lower,), _ = cut(below, [True], persistent=False)
        blocks = _blocks(lower, DevicePasses(gpu_of(source.indices)))
    graph = [source.indptr, source.indices]
    if blocks is not None or not reads_lower:  # All earlier neighbours must lie below the diagonal.
        graph = rearranged(source, blocks, reads_lower, fold=True, merge=blocks is not None)
    colours = colours_of(*graph)
    colours = colours if blocks is None else taken(colours, blocks)
    return Permutation(*sorted_rows(colours, ranks=True)[:2])
