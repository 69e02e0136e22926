"""Writing out the arrays of the plan that was chosen."""

import numpy as np
import scipy.sparse as sp

from ...._types import Array
from ....kernels.cpu.intrinsics import word
from ....kernels.cpu.jit import helper, kernel
from ....kernels.cpu.ordering import off_diagonal
from .graph import Graph
from .layout import BATCH, CHAIN, ENTRY, PLACE, STEP, SUM, VALUE, WARP, Arrays
from .steps import HEIGHT, KIND, LINKS, LOG_LANES, SUM_LANES, Cut

ONE_BATCH = BATCH * SUM_LANES // WARP  # The entries that a row of the longest chain takes at once.


@kernel
def _write_steps(cut: Cut, headers: Array) -> None:
    for tile in range(len(cut.tiles) - 1):
        first = summed = link = links = 0
        for index in range(cut.tiles[tile, STEP], cut.tiles[tile + 1, STEP]):
            step = cut.steps[index]
            header = (step[HEIGHT] - 1) << 10 | step[LOG_LANES] << 15 | step[KIND] << 18
            own_first = first if step[KIND] == CHAIN else first + summed
            headers[index] = header | own_first | link << 20
            if step[KIND] == SUM:
                summed, links = summed + step[HEIGHT], links + step[LINKS]
            else:
                first, summed, link = first + step[HEIGHT], 0, links


@helper
def _sort_by_age(graph: Graph, row: int, ages: Array, starts: Array) -> None:
    """starts[age] = where the row's entries of that age begin, with the oldest first."""
    begin, end = off_diagonal(graph.indptr, row, graph.lower)
    for age in range(starts.size):
        starts[age] = 0
    for at in range(begin, end):
        starts[word(ages, word(graph.stage, row) - word(graph.stage, word(graph.indices, at)))] += 1
    start = 0
    for age in range(starts.size - 1, 0, -1):
        start, starts[age] = start + starts[age], start


@kernel
def _write_entries(
    graph: Graph, place_of: Array, ages: Array, starts: Array, arrays: Arrays, sources: Array
) -> None:
    """A row's entries go from the farthest to the nearest.

    Batches are waited for in turn, so a row of several is first sorted by the *age* of its entries:
    the bit length of the stages that they lie back. Links have age 0.
    """
    diagonal = sources[arrays.tiles[-1, VALUE] :]
    for tile in range(len(arrays.tiles) - 1):
        origin, done, head = arrays.tiles[tile], 0, 0
        link = origin[VALUE] + arrays.tiles[tile + 1, ENTRY] - origin[ENTRY]
        for place in range(origin[PLACE], arrays.tiles[tile + 1, PLACE]):
            row = word(arrays.rows, place)
            begin, end = off_diagonal(graph.indptr, row, graph.lower)
            outer, nth = word(graph.outer, row), 0
            place_of[np.uint64(row)] = place
            diagonal[place] = end if graph.lower else begin - 1
            if outer == end - begin:
                head = place
            if outer > ONE_BATCH:
                _sort_by_age(graph, row, ages, starts)
            for turn in range(end - begin):
                at = begin + turn if graph.lower else end - 1 - turn
                other, age = word(graph.indices, at), 1
                if outer > ONE_BATCH or outer < end - begin:
                    age = word(ages, word(graph.stage, row) - word(graph.stage, other))
                if age == 0:
                    arrays.links[place] |= 1 << (word(place_of, other) - head)
                    sources[link], link = at, link + 1
                    continue
                if outer > ONE_BATCH:
                    nth = starts[age]
                    starts[age] += 1
                arrays.places[np.uint64(origin[ENTRY] + done + nth)] = word(place_of, other)
                sources[np.uint64(origin[VALUE] + done + nth)], nth = at, nth + 1
            done += outer
            arrays.ends[place] = done


def lay_out(graph: Graph, cut: Cut) -> tuple[Arrays, Array]:
    """The plan's arrays, and for each of its values the offset in the sparsity."""
    n, index = len(cut.rows), sp.get_index_dtype(maxval=len(graph.indices))
    arrays = Arrays(
        cut.tiles,
        np.empty(len(cut.steps), np.uint32),
        cut.rows,
        np.empty(n, np.int32),
        np.zeros(n if graph.chained else 0, np.uint32),
        np.empty(cut.tiles[-1, ENTRY], np.int32),
    )
    _write_steps(cut, arrays.steps)
    sources = np.empty(len(graph.indices), index)
    ages = np.frexp(np.arange(graph.stages + 1))[1]
    starts = np.empty(ages[-1] + 1, np.int64)
    _write_entries(graph, np.empty(n, np.int32), ages, starts, arrays, sources)
    return arrays, sources
