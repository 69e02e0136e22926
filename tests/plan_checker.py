"""The proof that a GPU plan cannot deadlock, from its arrays and the kernel's limits alone."""

import numpy as np
from plan_graph import read_graph

from trisolve._backends.cuda.planner import layout
from trisolve._backends.cuda.planner.layout import CHAIN, SOLVE, SUM, WARP


class PlanError(Exception):
    pass


def _require(condition, claim):
    if not np.all(condition):
        raise PlanError(f"it is not true that {claim}")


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


def _check_shallow(arrays):
    """Tickets hand places out in order, and the lanes of a warp go round one loop."""
    lengths, n = np.diff(arrays.ends, prepend=0), len(arrays.rows)
    _require((lengths >= 0) & (len(lengths) == n), "rows do not overlap")
    _require(arrays.ends[-1] == len(arrays.places), "the rows cover every entry")
    own = np.repeat(np.arange(n), lengths)
    _require((arrays.places >= 0) & (arrays.places < own), "a row waits only for earlier ones")


def rows_by_place(arrays):
    if not len(arrays.slots):
        return arrays.rows
    first_place = arrays.tiles[:, 0]
    firsts, sizes = (
        np.repeat(own, np.diff(first_place)) for own in (first_place[:-1], np.diff(first_place))
    )
    _require(arrays.slots < sizes, "a slot lies in its tile")
    places = firsts + arrays.slots
    _require(np.bincount(places, minlength=len(places)) == 1, "each place has one row")
    return arrays.rows[np.argsort(places)]


def checked_graph(arrays, columns=1):
    """Prove that a plan cannot deadlock, or raise ``PlanError``. A shallow plan has no graph.

    Tickets hand tiles out in order, and a warp takes its steps in order. So if every step waits
    only for earlier ones, the earliest unfinished step is being worked on and can finish.
    """
    (first_place, first_step, first_entry, _), n = arrays.tiles.T, len(arrays.rows)
    words = arrays.steps.astype(np.int64)
    _require(arrays.tiles[0] == 0, "the first tile starts at zero")
    _require(
        arrays.tiles[-1, :3] == (n, len(words), len(arrays.places)), "the tiles cover every array"
    )
    _require(np.bincount(rows_by_place(arrays), minlength=n) == 1, "each row has one place")
    if not len(words):
        return _check_shallow(arrays)
    _require(len(arrays.slots) == n, "each row has a slot")
    _require(np.diff(first_step) > 0, "every tile has steps")
    _require(np.diff(first_step) <= layout.TILE_STEPS, "steps fit shared memory")
    _require(np.diff(first_place) * columns <= layout.TILE_VALUES, "x fits shared memory")
    graph = read_graph(arrays)
    _, kind, place, height, lanes, starts, waits = graph
    _require(height * lanes * columns <= WARP, "a step fits a warp")
    _require(kind <= (CHAIN if columns == 1 else SOLVE), "the kernel has each kind of step")

    begins = _offsets(np.where(kind == SUM, 0, height))
    _require((place == begins[:-1]) | (kind == SUM), "each place is solved by one step")
    _require(begins[first_step] == first_place, "a tile's places are those of its steps")
    _require(starts[first_place] == first_entry, "a tile's entries are those of its rows")
    _require(np.diff(starts) >= 0, "rows do not overlap")

    _require((arrays.places >= 0) & (arrays.places < n), "every entry is a place")
    _check_chains(graph, arrays, words >> 20)
    read = np.where(kind == CHAIN, 0, starts[place + height] - starts[place])
    _require(waits < np.repeat(np.arange(len(words)), read), "a step waits only for earlier ones")
    return graph
