"""The tilings: ways to group a graph's chains into cells, from which tiles are cut.

A tiling gives each row the number of its cell, which never falls along a dependency. A dependency
inside a tile is cheap, so a good cell is deep along the critical path. But its warps need time to
load between their steps, so it may only be a few warp passes wide.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from ...._data.indexing import inverted, stable_order
from ...._types import Array
from ...boxes import best_sides, box_counts
from .graph import Graph
from .layout import WARP, WARPS
from .steps import Limits

DEEPEST_RIBBON = 64


class Cells(NamedTuple):
    cell: Array | None  # By row; None for one cell.
    fit_a_grid: bool = False  # Whether the rows of a typical level each have a point of their own.


def levels(graph: Graph, limits: Limits) -> Cells:
    """One cell, so that each stage spreads over the whole GPU."""
    return Cells(None)


def bands(graph: Graph, limits: Limits) -> Cells | None:
    """A piece need not spread evenly over its stages, so it gets less than the full width."""
    return _pieces(graph, WARPS, max(limits.passes - 1, 1))


def ribbons(graph: Graph, limits: Limits) -> Cells | None:
    """Bands whose pieces are one step wide, and as deep as then fills a tile."""
    depth = min(limits.rows << graph.typical_log_lanes >> graph.log_slots, DEEPEST_RIBBON)
    return None if graph.chained else _pieces(graph, depth, 1)


def _pieces(graph: Graph, depth: int, passes: int) -> Cells | None:
    """Pieces of a band of stages, in the matrix's order, which tends to keep neighbours close."""
    if graph.stages <= 2:
        return None
    first_lanes, cells_from = graph.passes.bands(graph, depth)
    room = depth * passes << graph.log_slots
    pieces = (np.diff(first_lanes) + (room - 1)) // room
    if pieces.max() == 1:  # The same as levels.
        return None
    # Bands of one piece that follow each other make one cell, since the path runs on through them.
    added = pieces.copy()
    added[1:] -= (pieces[1:] == 1) & (pieces[:-1] == 1)
    # As if each band had begun where its first cell would, were all cells full.
    return Cells(cells_from((added.cumsum() - pieces) * room - first_lanes[:-1], room))


def boxes(graph: Graph, limits: Limits) -> Cells | None:
    """The boxes of ``_backends/boxes.py``, as many lanes wide as a tile's warps can load."""
    if not graph.may_have_boxes:
        return None
    (rows, points, lanes, *_), n, space = graph.section, graph.sparsity.n, graph.space
    most_points = max((limits.passes << graph.log_slots) // -(-lanes // points), 1)
    sides = best_sides(space, most_points, limits.rows * points // rows)
    if (size := prod(counts := box_counts(space, sides))) > n:
        return None
    if size * (depth := sides[0]) > n and graph.passes.filled_boxes(space, sides) * depth > n:
        return None
    # In the order in which they can start: crossing a box in depth takes several times a hop.
    x, y, z = map(np.arange, counts)
    start = (1 + depth // limits.lead) * x[:, None, None] + (y[:, None] + z)
    numbers = inverted(stable_order(start.ravel()))
    return Cells(graph.passes.boxes(space, sides, numbers), points == rows)


TILINGS: dict[str, Callable[[Graph, Limits], Cells | None]] = {
    "boxes": boxes,
    "bands": bands,
    "ribbons": ribbons,
    "levels": levels,
}


def worth_trying(graph: Graph) -> list[str]:
    """Of bands and ribbons only one, since each costs a sort of the rows.

    Ribbons have fewer hops along the path and more across it. Long rows make them deeper still.
    Chains need several steps side by side, and a group of columns leaves a step too few rows.
    """
    width = graph.sparsity.n // WARP // max(graph.stages, 1)
    is_deep = graph.stages << graph.typical_log_lanes > WARPS * width
    suits = is_deep and not graph.chained and 1 << graph.log_slots == WARP
    return ["boxes", "ribbons" if suits else "bands", "levels"]
