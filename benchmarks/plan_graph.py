"""A GPU plan read back from its arrays, as the kernel reads them, and its critical path.

Nothing here comes from the planner but the kernel's limits. A warp publishes only when all its
rows are ready, so the nodes of the graph are steps, not rows.
"""

from typing import NamedTuple

import numba
import numpy as np

from trisolve._backends.cuda.planner.layout import BATCH, CACHE_LINE, CHAIN, PLACE, SUM, WARP, WARPS


class Graph(NamedTuple):
    tile: np.ndarray  # This and the next four are by step.
    kind: np.ndarray
    place: np.ndarray
    height: np.ndarray
    lanes: np.ndarray
    starts: np.ndarray  # Where each place's entries begin, and the last one's end.
    waits: np.ndarray  # For each entry, the step that it waits for.


def read_graph(arrays):
    first_place, first_step, first_entry, _ = arrays.tiles.T
    words = arrays.steps.astype(np.int64)
    first, height, lanes = words & 0x3FF, (words >> 10 & 0x1F) + 1, 1 << (words >> 15 & 7)
    kind = words >> 18 & 3
    tile = np.repeat(np.arange(len(first_step) - 1), np.diff(first_step))
    starts = np.concatenate(([0], np.repeat(first_entry[:-1], np.diff(first_place)) + arrays.ends))
    solvers = np.repeat(np.arange(len(words), dtype=np.int32), np.where(kind == SUM, 0, height))
    waits = solvers.take(arrays.places, mode="clip")
    return Graph(tile, kind, first_place[tile] + first, height, lanes, starts, waits)


@numba.njit
def _longest(graph):
    """For each step, the most global hops, waits and serial loads on any path that ends in it."""
    counts = np.zeros((len(graph.tile), 3), np.int64)
    for own in range(len(counts)):
        hops = waits = loads = 0
        batches, other = 1, own - 1
        while graph.kind[own] == CHAIN and other >= 0 and graph.kind[other] == SUM:
            hops, waits = max(hops, counts[other, 0]), max(waits, counts[other, 1] + 1)
            loads, other = max(loads, counts[other, 2]), other - 1
        for place in range(
            graph.place[own], graph.place[own] + graph.height[own] * (graph.kind[own] != CHAIN)
        ):
            for entry in range(graph.starts[place], graph.starts[place + 1]):
                other = graph.waits[entry]
                later = (graph.starts[place + 1] - 1 - entry) // (BATCH * graph.lanes[own])
                batches = max(batches, later + 1)
                hops = max(hops, counts[other, 0] + (graph.tile[other] != graph.tile[own]))
                waits = max(waits, counts[other, 1] + 1)
                # The next batch is under way during this wait, and the later ones follow it.
                loads = max(loads, counts[other, 2] + max(later - 1, 0))
        if own >= WARPS and graph.tile[own - WARPS] == graph.tile[own]:  # The warp's last step.
            loads = max(loads, counts[own - WARPS, 2] + batches)
        counts[own] = hops, waits, loads
    return counts


def cache_lines(arrays, itemsize=8):
    """Those of a contiguous b that a warp meets in one read, on average. It takes one column."""
    sizes = np.diff(arrays.tiles[:, PLACE])
    position = np.arange(len(arrays.rows)) - np.repeat(arrays.tiles[:-1, PLACE], sizes)
    read = np.cumsum(position % WARP == 0)
    return len(np.unique(read << 32 | arrays.rows // (CACHE_LINE // itemsize))) / read[-1]


def lanes_at_work(graph, columns, right_hand_sides):
    """Of a warp's, in the average step of a plan whose groups have so many columns."""
    groups = -(-right_hand_sides // columns)
    return float((graph.height * graph.lanes).mean()) * right_hand_sides / groups


def counts(graph):
    """The largest of each along any dependency path.

    A global hop is a dependency on another tile, and a wait a step that polls. A serial load is a
    batch of entries that its warp can ask for only after an earlier publish, its own or another's.
    """
    found = _longest(graph).max(axis=0, initial=0).tolist()
    return dict(zip(("global_hops", "waits", "serial_loads"), found, strict=True))
