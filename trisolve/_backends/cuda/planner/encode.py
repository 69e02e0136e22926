"""Writing out the arrays of the plan that was chosen, in NumPy; and the steps of any plan."""

import numpy as np

from ...._data.indexing import groups_of, index_dtype, inverted, stable_order, starts_of, taken
from ...._types import Array, HostArray
from ....kernels.cpu.jit import kernel
from .graph import Graph
from .layout import (
    CHAIN,
    ENTRY,
    HEIGHT,
    KIND,
    LAYER,
    LINKS,
    LOG_LANES,
    ONE_BATCH,
    PLACE,
    STEP,
    SUM,
    TILE_FIELDS,
    VALUE,
    Arrays,
    Cut,
)
from .rows import outer_of, stages_of


@kernel
def _write_steps(steps: Array, tiles: Array, headers: Array) -> None:
    for tile in range(len(tiles) - 1):
        first = summed = link = links = layer_first = recent = 0
        for index in range(tiles[tile, STEP], tiles[tile + 1, STEP]):
            step = steps[index]
            if step[LAYER] != steps[max(index - 1, 0), LAYER]:
                recent, layer_first = layer_first, first
            header = (step[HEIGHT] - 1) << 10 | step[LOG_LANES] << 15 | step[KIND] << 18
            own_first, extra = (first, link) if step[KIND] == CHAIN else (first + summed, recent)
            headers[index] = header | own_first | extra << 20
            if step[KIND] == SUM:
                summed, links = summed + step[HEIGHT], links + step[LINKS]
            else:
                first, summed, link = first + step[HEIGHT], 0, links


def tiles_and_steps(cut: Cut) -> tuple[HostArray, HostArray]:
    """Those two of a plan's ``Arrays``. The tiles still lack their ENTRY and VALUE."""
    _write_steps(cut.steps, cut.tiles, headers := np.empty(len(cut.steps), np.uint32))
    tiles = np.zeros((len(cut.tiles), TILE_FIELDS), np.int64)
    tiles[:, : STEP + 1] = cut.tiles
    return tiles, headers


def _age_keys(
    graph: Graph, cut: Cut, rows: HostArray, place: HostArray, offsets: HostArray
) -> HostArray:
    """Keys that sort a plan's entries, which come row by row and farthest first.

    Batches are waited for in turn, so a row of several is sorted by the *age* of its entries: the
    bit length of the stages that they lie back. Links have age 0, and come last in their tile.
    """
    stage, bounds = stages_of(graph), cut.tiles[:, PLACE]
    back = taken(taken(stage, rows), place)
    back -= taken(stage, taken(graph.sparsity.indices, offsets))
    tile = taken(groups_of(bounds, cut.n), place)
    keys = taken(bounds.astype(index_dtype(64 * cut.n)), tile + (back == 0))
    keys += place
    keys <<= 5
    back *= taken(taken(outer_of(graph), rows) > ONE_BATCH, place)
    keys += 31
    keys -= np.searchsorted(1 << np.arange(30, dtype=np.int32), back, "right")
    return keys


def lay_out(graph: Graph, cut: Cut) -> tuple[Arrays, HostArray]:
    """The plan's arrays, and for each of its values the offset in the sparsity."""
    sparsity, (tiles, headers) = graph.sparsity, tiles_and_steps(cut)
    rows = cut.order.rows if cut.order else stable_order(stages_of(graph))
    n, size, index = sparsity.n, sparsity.nnz - sparsity.n, sparsity.offset_dtype
    starts, firsts = starts_of(taken(sparsity.off_diagonal_counts(), rows), index), tiles[:, PLACE]
    sources, place = np.empty(sparsity.nnz, index), groups_of(starts, size)
    offsets, diagonal = sources[:size], sources[size:]
    diagonal[:] = taken(sparsity.diagonal_offsets, rows)
    # A row's entries lead up to its diagonal, which would come where the next row starts.
    toward, away = (np.add, np.subtract)[:: 1 if sparsity.lower else -1]
    toward(taken(away(diagonal, starts[1:]), place), np.arange(size, dtype=index), out=offsets)
    if graph.chained or cut.has_long_rows:
        order = stable_order(_age_keys(graph, cut, rows, place, offsets))
        offsets[:], place = taken(offsets, order), taken(place, order)
        del order
    place_of = inverted(rows)
    places, links = taken(place_of, taken(sparsity.indices, offsets)), np.empty(0, np.uint32)
    tiles[:, VALUE] = starts[firsts]

    if graph.chains:
        position = places - taken(taken(place_of, taken(graph.chains.head, rows)), place)
        is_link = position >= 0  # Any other entry lies in an earlier layer.
        bits = np.uint32(1) << position[is_link].astype(np.uint32)
        np.add.at(links := np.zeros(n, np.uint32), place[is_link], bits)
        places, starts = places[~is_link], starts_of(taken(graph.chains.outer, rows), index)
    tiles[:, ENTRY], tile = starts[firsts], groups_of(firsts, n)
    ends = (starts[1:] - taken(starts[firsts], tile)).astype(np.int32, copy=False)
    slots = np.empty(0, np.uint16)
    if not cut.is_shallow:
        rows = stable_order(taken(tile, place_of))
        slots = (taken(place_of, rows) - taken(firsts.astype(np.int32), tile)).astype(np.uint16)
    return Arrays(tiles, headers, rows, slots, ends, links, places), sources
