"""The tilings: ways to group a graph's chains into cells, from which tiles are cut.

A *layer* is the chains of one cell and one stage; layers go in dependency order. A dependency
inside a tile is cheap, so a good cell is deep along the critical path. But its warps need time to
load between their steps, so it may only be a few warp passes wide.
"""

from collections.abc import Callable
from math import isqrt
from typing import NamedTuple

import numpy as np

from ....kernels.cpu.intrinsics import word
from ....kernels.cpu.jit import Array, kernel
from ....kernels.cpu.ordering import off_diagonal
from .graph import Graph
from .layout import WARPS
from .steps import Limits

BAND_DEPTH = WARPS
# Where a long array is sampled, as shares of its length: evenly, and in step with no grid.
SAMPLE = np.sort(np.arange(1024) * ((5**0.5 - 1) / 2) % 1)
GAP = 2.5  # Distances this many times apart, with none between, belong to different directions.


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


def _sample(size: int) -> Array:
    return (SAMPLE * size).astype(np.int64)


def _strides(graph: Graph) -> list[int]:
    """Up to two distances from the diagonal that separate the directions of a grid."""
    entries = _sample(len(graph.indices)).astype(graph.indptr.dtype)
    rows = np.searchsorted(graph.indptr, entries, "right") - 1
    distances = np.sort(abs(rows - graph.indices[entries]))
    distances = distances[distances > 0]
    # A gap may hold a few strays, such as the entries of a periodic or ragged boundary.
    strays = len(distances) // 50 + 1
    gaps: list[int] = []
    ratios = distances[strays:] / distances[:-strays]
    ratios[: 2 * strays] = 0  # The few smallest distances of any matrix lie far apart.
    while len(gaps) < 2 and ratios.max(initial=0) >= GAP:
        at = int(ratios.argmax())
        gaps.append(isqrt(int(distances[at]) * int(distances[at + strays])) + 1)
        ratios[max(at - strays, 0) : at + strays + 1] = 0
    return sorted(gaps)


@kernel
def _find_coordinates(graph: Graph, near: int, far: int, second: Array, third: Array) -> None:
    """The longest paths that count only entries at least ``near``, or ``far``, from the diagonal.

    Like the stage, neither can fall along a dependency. Both arrays start as -1.
    """
    for chain in range(graph.heads.size):
        row, y, z = word(graph.heads, chain), 0, 0
        while row >= 0:
            begin, end = off_diagonal(graph.indptr, row, graph.lower)
            for at in range(begin, end):
                other = word(graph.indices, at)
                y = max(y, word(second, other) + (abs(row - other) >= near))
                z = max(z, word(third, other) + (abs(row - other) >= far))
            row = word(graph.successor, row)
        row = word(graph.heads, chain)
        while row >= 0:
            second[row], third[row] = y, z
            row = word(graph.successor, row)


def _box_shape(
    graph: Graph, limits: Limits, second: Array, third: Array, extents: list[int]
) -> tuple[int, int, int]:
    """The sides that fit a tile and leave the fewest boxes on a path from corner to corner."""
    median = np.sort(graph.stage[_sample(len(second))])[len(SAMPLE) // 2]
    middle = np.flatnonzero(graph.stage == median)
    points = len(np.unique(second[middle].astype(np.int64) * extents[2] + third[middle]))
    lanes = (1 << np.minimum(graph.log_lanes[middle], limits.log_slots)).sum()
    most_points = max((limits.passes << limits.log_slots) // -(-lanes // points), 1)
    sides = np.arange(1, most_points + 1)
    y, z = np.nonzero(np.outer(sides, sides) <= most_points)
    y, z = y + 1, z + 1
    x = np.maximum(limits.rows * points // (len(middle) * y * z), 1).clip(max=extents[0])
    best = np.argmin(extents[0] / x + np.maximum(extents[1] / y, 1) + np.maximum(extents[2] / z, 1))
    return int(x[best]), int(y[best]), int(z[best])


@kernel
def _find_boxes(
    coordinates: tuple[Array, ...], sides: tuple[int, ...], occupied: Array, box: Array
) -> None:
    """box[row] = its box's flat index in ``occupied``. It may be one of the coordinates."""
    for row in range(box.size):
        x = np.uint32(coordinates[0][row]) // np.uint32(sides[0])
        y = np.uint32(coordinates[1][row]) // np.uint32(sides[1])
        z = np.uint32(coordinates[2][row]) // np.uint32(sides[2])
        occupied[x, y, z] = True
        box[row] = (x * occupied.shape[1] + y) * occupied.shape[2] + z


def boxes(graph: Graph, limits: Limits) -> Cells | None:
    """Boxes in three coordinates that never fall along a dependency, so that no two form a cycle.

    Any matrix has such coordinates. On a grid they follow its directions, so cells are compact.
    """
    if graph.stages <= 2 or not (strides := _strides(graph)):
        return None
    n = len(graph.stage)
    second, third = np.full((2, n), -1, np.int32)
    _find_coordinates(graph, *[*strides, n][:2], second, third)
    coordinates = graph.stage, second, third
    extents = [int(coordinate.max()) + 1 for coordinate in coordinates]
    sides = _box_shape(graph, limits, second, third, extents)
    counts = [-(-extent // side) for extent, side in zip(extents, sides, strict=True)]
    depth = sides[0]
    if counts[0] * counts[1] * counts[2] > n:
        return None
    box, occupied = second, np.zeros(counts, bool)
    _find_boxes(coordinates, sides, occupied, box)
    used = np.flatnonzero(occupied)
    if len(used) * depth > len(graph.heads):  # Mostly empty.
        return None
    # In the order in which they can start: crossing a box in depth takes several times a hop.
    x, y, z = np.unravel_index(used, counts)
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
