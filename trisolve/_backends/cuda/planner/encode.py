"""Writing out the arrays of the plan that was chosen, where its graph lies."""

import numpy as np

from ...._data.arrays import array_module, like
from ...._data.indexing import (
    groups_of,
    index_dtype,
    inverted,
    selected,
    stable_order,
    starts_of,
    taken,
)
from ...._types import Array
from ....kernels.cpu.jit import kernel
from .graph import Graph
from .layout import BATCH, CHAIN, ENTRY, PLACE, STEP, SUM, TILE_FIELDS, VALUE, WARP, Arrays
from .steps import HEIGHT, KIND, LAYER, LINKS, LOG_LANES, SUM_LANES, Cut

ONE_BATCH = BATCH * SUM_LANES // WARP  # The entries that a row of the longest chain takes at once.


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


def _age_keys(graph: Graph, rows: Array, place: Array, offsets: Array, bounds: Array) -> Array:
    """Keys that sort a plan's entries, which come row by row and farthest first.

    Batches are waited for in turn, so a row of several is sorted by the *age* of its entries: the
    bit length of the stages that they lie back. Links have age 0, and come last in their tile.
    ``bounds`` has the first place of each tile, and then the last one's end.
    """
    xp, n = array_module(rows), len(rows)
    back = taken(taken(graph.stage, rows), place)
    back -= taken(graph.stage, taken(graph.sparsity.indices, offsets))
    keys = taken(
        bounds.astype(index_dtype(64 * n)), taken(groups_of(bounds, n), place) + (back == 0)
    )
    keys += place
    keys <<= 5
    back *= taken(taken(graph.outer, rows) > ONE_BATCH, place)
    keys += 31
    keys -= xp.searchsorted(1 << xp.arange(30, dtype=np.int32), back, "right")
    return keys


def lay_out(graph: Graph, cut: Cut) -> tuple[Arrays, Array]:
    """The plan's arrays, and for each of its values the offset in the sparsity."""
    sparsity, rows, xp = graph.sparsity, cut.rows, array_module(cut.rows)
    n, size, index = sparsity.n, sparsity.nnz - sparsity.n, sparsity.offset_dtype
    _write_steps(cut.steps, cut.tiles, headers := np.empty(len(cut.steps), np.uint32))
    tiles = np.zeros((len(cut.tiles), TILE_FIELDS), np.int64)
    tiles[:, : STEP + 1] = cut.tiles
    tiles, first_places = like(rows, tiles), like(rows, cut.tiles[:, PLACE].copy())

    counts = sparsity.off_diagonal_counts() if graph.chained else graph.outer
    starts = starts_of(taken(counts, rows), index)
    sources, place = xp.empty(sparsity.nnz, index), groups_of(starts, size)
    offsets, diagonal = sources[:size], sources[size:]
    diagonal[:] = taken(sparsity.diagonal_offsets, rows)
    # A row's entries lead up to its diagonal, which would come where the next row starts.
    toward, away = (xp.add, xp.subtract)[:: 1 if sparsity.lower else -1]
    toward(taken(away(diagonal, starts[1:]), place), xp.arange(size, dtype=index), out=offsets)
    if not cut.is_shallow and (graph.chained or graph.longest > ONE_BATCH):
        order = stable_order(_age_keys(graph, rows, place, offsets, first_places))
        offsets[:], place = taken(offsets, order), taken(place, order)
        del order
    place_of = inverted(rows)
    places, links = taken(place_of, taken(sparsity.indices, offsets)), xp.empty(0, np.uint32)
    tiles[:, VALUE] = first_entries = taken(starts, first_places)

    if graph.head is not None:
        position = places - taken(taken(place_of, taken(graph.head, rows)), place)
        is_link = position >= 0  # Any other entry lies in an earlier layer.
        position, linked = selected(is_link, position, place)
        bits = (np.uint32(1) << position.astype(np.uint32)).astype(np.uint32)
        xp.add.at(links := xp.zeros(n, np.uint32), linked, bits)
        (places,), starts = selected(~is_link, places), starts_of(taken(graph.outer, rows), index)
        first_entries = taken(starts, first_places)
    tiles[:, ENTRY] = first_entries
    tile = xp.searchsorted(first_places[1:], xp.arange(n, dtype=np.int32), "right").astype(np.int32)
    ends = (starts[1:] - taken(first_entries, tile)).astype(np.int32, copy=False)
    slots = xp.empty(0, np.uint16)
    if not cut.is_shallow:
        rows = stable_order(taken(tile, place_of))
        slots = (taken(place_of, rows) - taken(first_places, tile)).astype(np.uint16)
    arrays = Arrays(tiles, headers, rows, slots, ends, links, places)
    return arrays, sources
