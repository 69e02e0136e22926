"""A GPU plan read back from its arrays, as the kernel reads them: its proof and its critical path.

Nothing here comes from the planner but the kernel's limits. A warp publishes only when all its
rows are ready, so the nodes of the graph are steps, not rows.
"""

from typing import NamedTuple

import numba
import numpy as np

from trisolve._backends.cuda.planner import layout
from trisolve._backends.cuda.planner.layout import BATCH, CHAIN, SOLVE, SUM, WARP, WARPS


class PlanError(Exception):
    pass


def _require(condition, claim):
    if not np.all(condition):
        raise PlanError(f"it is not true that {claim}")


class Graph(NamedTuple):
    tile: np.ndarray  # This and the next four are by step.
    kind: np.ndarray
    place: np.ndarray
    height: np.ndarray
    lanes: np.ndarray
    starts: np.ndarray  # Where each place's entries begin, and the last one's end.
    waits: np.ndarray  # For each entry, the step that it waits for.


def _offsets(sizes):
    return np.concatenate(([0], np.cumsum(sizes)))


def _check_chains(graph, arrays, first_link):
    """Each row of a chain takes its x from rows that are complete by then, in the same step."""
    tile, kind, place, height = graph[:4]
    first_place, _, first_entry, first_value = arrays.tiles.T
    sums, chains = np.flatnonzero(kind == SUM), np.flatnonzero(kind == CHAIN)
    after = np.minimum(sums + 1, len(kind) - 1)
    _require(
        (after > sums) & (tile[after] == tile[sums]) & (kind[after] != SOLVE),
        "a chain follows its sums",
    )
    covered = [np.repeat(place[s] - _offsets(height[s])[:-1], height[s]) for s in (sums, chains)]
    _require(np.array_equal(*covered), "each row of a chain has one sum")
    _require(
        place[sums] >= place[chains[np.searchsorted(chains, sums)]], "sums precede their own chain"
    )
    _require(
        np.diff(first_place)[tile[chains]] <= layout.CHAINED_TILE_ROWS, "sums fit shared memory"
    )

    _require(len(arrays.links) == len(arrays.rows) or not len(chains), "chains have links")
    links = arrays.links if len(chains) else np.zeros(len(arrays.rows), np.uint32)
    position, link_starts = np.frexp(links)[1], _offsets(np.bitwise_count(links).astype(np.int64))
    solving = kind != SUM
    lane = np.arange(len(links)) - np.repeat(place[solving], height[solving])
    _require(
        position <= lane * np.repeat(kind[solving] == CHAIN, height[solving]),
        "links stay in their step",
    )
    _require(
        (position == 0) | (position == np.roll(position, 1) + 1), "a chain's rows follow each other"
    )
    _require(link_starts[first_place] == first_value - first_entry, "each link has one value")
    counts = np.diff(link_starts[first_place])
    _require(counts <= layout.TILE_LINKS, "links fit shared memory")
    _require(counts[tile[chains]] > 0, "a tile with chains has links")
    in_tile = link_starts[place] - link_starts[first_place[tile]]
    _require(first_link[chains] == in_tile[chains], "a chain finds its links")


def checked_graph(arrays, columns=1):
    """Prove that a plan cannot deadlock, or raise ``PlanError``.

    Tickets hand tiles out in order, and a warp takes its steps in order. So if every step waits
    only for earlier ones, the earliest unfinished step is being worked on and can finish.
    """
    (first_place, first_step, first_entry, _), n = arrays.tiles.T, len(arrays.rows)
    words = arrays.steps.astype(np.int64)
    first, height, lanes = words & 0x3FF, (words >> 10 & 0x1F) + 1, 1 << (words >> 15 & 7)
    kind = words >> 18 & 3
    _require(arrays.tiles[0] == 0, "the first tile starts at zero")
    _require(
        arrays.tiles[-1, :3] == (n, len(words), len(arrays.places)), "the tiles cover every array"
    )
    _require(np.diff(first_step) > 0, "every tile has steps")
    _require(np.diff(first_step) <= layout.TILE_STEPS, "steps fit shared memory")
    _require(np.diff(first_place) * columns <= layout.TILE_VALUES, "x fits shared memory")
    _require(np.bincount(arrays.rows, minlength=n) == 1, "each row has one place")
    _require(height * lanes * columns <= WARP, "a step fits a warp")
    _require(kind <= (CHAIN if columns == 1 else SOLVE), "the kernel has each kind of step")

    tile = np.repeat(np.arange(len(first_step) - 1), np.diff(first_step))
    place, solved = first_place[tile] + first, np.where(kind == SUM, 0, height)
    begins = _offsets(solved)
    _require((place == begins[:-1]) | (kind == SUM), "each place is solved by one step")
    _require(begins[first_step] == first_place, "a tile's places are those of its steps")
    starts = np.concatenate(([0], np.repeat(first_entry[:-1], np.diff(first_place)) + arrays.ends))
    _require(starts[first_place] == first_entry, "a tile's entries are those of its rows")
    _require(np.diff(starts) >= 0, "rows do not overlap")

    _require((arrays.places >= 0) & (arrays.places < n), "every entry is a place")
    numbers = np.arange(len(words), dtype=np.int32)
    graph = Graph(
        tile, kind, place, height, lanes, starts, np.repeat(numbers, solved)[arrays.places]
    )
    _check_chains(graph, arrays, words >> 20)
    read = np.where(kind == CHAIN, 0, starts[place + height] - starts[place])
    _require(graph.waits < np.repeat(numbers, read), "a step waits only for earlier ones")
    return graph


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


def counts(graph):
    """The largest of each along any dependency path.

    A global hop is a dependency on another tile, and a wait a step that polls. A serial load is a
    batch of entries that its warp can ask for only after an earlier publish, its own or another's.
    """
    found = _longest(graph).max(axis=0, initial=0).tolist()
    return dict(zip(("global_hops", "waits", "serial_loads"), found, strict=True))
