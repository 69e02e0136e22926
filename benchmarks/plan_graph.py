"""A GPU plan read back from its arrays, as the kernel reads them: its proof and its critical path.

Nothing here comes from the planner. A warp publishes a slice only when all its rows are ready, so
the nodes of the graph are slices, not rows.
"""

from typing import NamedTuple

import numba
import numpy as np

from trisolve._backends.cuda.layout import THREADS, WARP


class PlanError(Exception):
    pass


def _require(condition, claim):
    if not np.all(condition):
        raise PlanError(f"it is not true that {claim}")


class Graph(NamedTuple):
    tile: np.ndarray  # Of each slice.
    starts: np.ndarray  # Where each slice's entries begin, and the last one's end.
    height: np.ndarray  # The rows of each slice.
    waits: np.ndarray  # For each entry, the slice that it waits for; -1 for padding.


def checked_graph(schedule, places):
    """Prove that a plan cannot deadlock, or raise ``PlanError``.

    Tickets hand tiles out in order, and a warp takes its slices in order. So if every slice waits
    only for earlier ones, the earliest unfinished slice is being worked on and can finish.
    """
    (first_place, first_slice, first_entry), n = schedule.tiles.T, len(schedule.rows)
    end, shape = schedule.slices.astype(np.int64).T
    first, height, lanes = shape & 0xFFFF, shape >> 16 & 0xFF, 1 << (shape >> 24)
    _require(schedule.tiles[0] == 0, "the first tile starts at zero")
    _require(schedule.tiles[-1] == (n, len(end), len(places)), "the tiles cover every array")
    _require(np.diff(first_slice) > 0, "every tile has slices")
    _require(np.diff(first_place) <= THREADS, "a tile fits shared memory")
    _require(np.bincount(schedule.rows, minlength=n) == 1, "each row has one place")
    _require((height > 0) & (height * lanes <= WARP), "a slice fits a warp")

    tile = np.repeat(np.arange(len(first_slice) - 1), np.diff(first_slice))
    begins = np.concatenate(([0], np.cumsum(height)))
    _require(first_place[tile] + first == begins[:-1], "each place is in one slice")
    _require(begins[first_slice] == first_place, "a tile's places are those of its slices")
    starts = np.concatenate(([0], first_entry[tile] + end))
    _require(starts[first_slice] == first_entry, "a tile's entries are those of its slices")
    _require(np.diff(starts) >= 0, "slices do not overlap")
    _require(np.diff(starts) % (height * lanes) == 0, "a slice is a whole number of turns")

    _require((places >= -1) & (places < n), "every entry is a place or padding")
    numbers = np.arange(len(end), dtype=np.int32)
    waits = np.append(np.repeat(numbers, height), np.int32(-1))[places]
    _require(waits < np.repeat(numbers, np.diff(starts)), "a slice waits only for earlier ones")
    return Graph(tile, starts, height, waits)


@numba.njit
def _longest(tile, starts, waits, entering, staying):
    """The costliest path: it pays entering[t] on coming into tile t, and ``staying`` within one."""
    cost = np.zeros(len(tile))
    for own in range(len(tile)):
        cost[own] = entering[tile[own]]
        for other in waits[starts[own] : starts[own + 1]]:
            if other >= 0:
                step = staying if tile[other] == tile[own] else entering[tile[own]]
                cost[own] = max(cost[own], cost[other] + step)
    return cost.max()


def latency(graph, through_shared, through_global):
    """The time of the critical path, if hops were all that took time."""
    entering = np.full(graph.tile[-1] + 1, float(through_global))
    arrays = graph.tile, graph.starts, graph.waits
    return _longest(*arrays, entering, float(through_shared)) - through_global


def global_hops(graph):
    return round(latency(graph, 0, 1))


def streamed_bytes(graph, itemsize=8):
    """The most bytes that the tiles along one dependency path hold, and those of all tiles."""
    sizes = (np.diff(graph.starts) + graph.height) * (itemsize + 4) + 8
    tiles = np.bincount(graph.tile, sizes)
    return int(_longest(graph.tile, graph.starts, graph.waits, tiles, 0.0)), int(tiles.sum())
