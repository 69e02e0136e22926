"""The tilings: ways to group a graph's chains into cells, from which tiles are cut.

A *layer* is the chains of one cell and one stage; layers go in dependency order. A dependency
inside a tile is cheap, so a good cell is deep along the critical path. But its warps need time to
load between their steps, so it may only be a few warp passes wide.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...._types import Array
from ....kernels.cpu.boxes import (
    best_sides,
    cross_section,
    find_boxes,
    find_coordinates,
    find_strides,
)
from ....kernels.cpu.intrinsics import word
from ....kernels.cpu.jit import kernel
from .graph import Graph
from .layout import WARPS
from .steps import Limits

BAND_DEPTH = WARPS


class Cells(NamedTuple):
    layer: Array  # By row; only that of a chain's head counts.
    cell: Array  # By layer.


def levels(graph: Graph, limits: Limits) -> Cells:
    """One cell, so that each stage spreads over the whole GPU."""
    return Cells(graph.stage, np.zeros(graph.stages, np.int64))


@kernel
def _cut_bands(graph: Graph, most_log_lanes: int, room: int, filled: Array, piece: Array) -> None:
    for chain in range(graph.heads.size):
        row = word(graph.heads, chain)
        band = word(graph.stage, row) // BAND_DEPTH
        piece[np.uint64(row)] = filled[band] // room
        while row >= 0:
            filled[band] += 1 << min(word(graph.log_lanes, row), most_log_lanes)
            row = word(graph.successor, row)


def bands(graph: Graph, limits: Limits) -> Cells | None:
    """Pieces of a band of stages, in the matrix's own order, which tends to keep neighbours close.

    A piece need not spread evenly over its stages, so it gets less than the full width.
    """
    if graph.stages <= 2:
        return None
    room = (BAND_DEPTH * max(limits.passes - 1, 1)) << limits.log_slots
    filled = np.zeros(graph.stages // BAND_DEPTH + 1, np.int64)
    layer = np.zeros(len(graph.stage), np.uint32)
    _cut_bands(graph, limits.log_slots, room, filled, layer)
    pieces, stages = -(-filled // room), np.arange(graph.stages)
    if pieces.max() == 1:  # The same as levels.
        return None
    first_pieces = (np.cumsum(pieces) - pieces)[stages // BAND_DEPTH]
    first_layers = first_pieces * BAND_DEPTH + stages % BAND_DEPTH
    layer *= BAND_DEPTH
    layer += first_layers.astype(np.uint32)[graph.stage]
    # Bands of one piece that follow each other make one cell, since the path runs on through them.
    whole = np.repeat(pieces == 1, pieces)
    return Cells(layer, np.repeat(np.cumsum(~(whole & np.roll(whole, 1))), BAND_DEPTH))


def boxes(graph: Graph, limits: Limits) -> Cells | None:
    """The boxes of ``kernels/cpu/boxes.py``, as many lanes wide as a tile's warps can load."""
    if graph.stages <= 2 or not (strides := find_strides(graph.indptr, graph.indices)):
        return None
    triangle, chains = (graph.indptr, graph.indices, graph.lower), (graph.heads, graph.successor)
    space = find_coordinates(*triangle, *chains, graph.stage, strides)
    middle, points = cross_section(space)
    lanes = (1 << np.minimum(graph.log_lanes[middle], limits.log_slots)).sum()
    most_points = max((limits.passes << limits.log_slots) // -(-lanes // points), 1)
    sides = best_sides(space, most_points, limits.rows * points // len(middle))
    if (found := find_boxes(space, sides)) is None:
        return None
    (box, occupied), depth = found, sides[0]
    used = np.flatnonzero(occupied)
    if len(used) * depth > len(graph.heads):  # Mostly empty.
        return None
    # In the order in which they can start: crossing a box in depth takes several times a hop.
    x, y, z = np.unravel_index(used, occupied.shape)
    order = np.argsort((1 + depth // limits.lead) * x + y + z, kind="stable")
    first_layers = np.empty(used[-1] + 1, np.int32)
    first_layers[used[order]] = np.arange(len(used)) * depth
    first_layers[used] -= x * depth
    return Cells(
        np.add(first_layers[box], graph.stage, out=box), np.repeat(np.arange(len(used)), depth)
    )


TILINGS: dict[str, Callable[[Graph, Limits], Cells | None]] = {
    "boxes": boxes,
    "bands": bands,
    "levels": levels,
}
