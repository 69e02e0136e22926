"""Sorting a tiling's rows into plan order, and describing them in a table small enough to download.

A *layer* is the chains of one cell and one stage. In it come first the rows that stand alone, those
with the most lanes leading, and then the true chains. A *run* is consecutive rows of a layer that
need the same lanes and batches; but each row of a true chain is a run of its own.
"""

import numpy as np

from ...._data.arrays import array_module, to_host
from ...._data.indexing import counts_of, stable_order, taken
from ...._types import Array
from .graph import Graph
from .layout import BATCH, LONGEST_RUN, MOST_IN_TABLE, Runs

_IN_CHAIN = 7  # The last rank in a layer.


def _runs_back(graph: Graph, cell: Array, run: Array, count: int) -> Array:
    """For each run, how many runs back lies that of the latest stage it needs in another cell.

    ``run`` has each row's, counted from 1.
    """
    xp, columns, rows = array_module(run), graph.sparsity.indices, graph.entry_rows
    needed = taken(xp.add(graph.stage, 1, dtype=np.int64) << 32 | run, columns)
    needed *= taken(cell, columns) != taken(cell, rows)
    own = xp.arange(count + 1, dtype=np.uint64)
    xp.maximum.at(latest := own.copy(), taken(run, rows), needed.view(np.uint64))
    back = xp.empty(count + 1, np.uint16)
    return xp.minimum(own - latest & 2**32 - 1, 2**16 - 1, out=back, casting="unsafe")[1:]


def sort_into_runs(graph: Graph, cell: Array | None) -> tuple[Array, Runs]:
    """The rows by place, where the graph lies; and their runs, on the host. None is one cell."""
    xp, n, rank = array_module(graph.stage), graph.sparsity.n, graph.log_slots - graph.log_lanes
    if graph.head is not None:
        rank = xp.where(taken(counts_of(graph.head, n), graph.head) > 1, _IN_CHAIN, rank)
    keys = xp.left_shift(graph.stage, 3, dtype=np.int64) | rank
    if cell is not None:
        keys |= xp.left_shift(cell, 33, dtype=np.int64)
    keys = taken(keys, graph.order)
    order = stable_order(keys)
    rows, keys, begins = taken(graph.order, order), taken(keys, order), xp.empty(n, bool)
    xp.not_equal(keys[1:], keys[:-1], out=begins[1:])
    begins[::LONGEST_RUN] = True

    columns = {"log_lanes": taken(graph.log_lanes, rows)}  # By place. Each needs only a byte.
    if graph.longest > BATCH << graph.log_slots:
        later = xp.clip((graph.outer - 1) // BATCH >> graph.log_lanes, 0, MOST_IN_TABLE - 1)
        columns["batches"] = batches = taken(later + 1, rows)
        begins[1:] |= batches[1:] != batches[:-1]
    if graph.chained:
        columns["links"] = taken(graph.sparsity.off_diagonal_counts() - graph.outer, rows)
        begins |= keys & 7 == _IN_CHAIN

    count, back = len(firsts := xp.flatnonzero(begins)), None
    layers, table = taken(keys, firsts), xp.empty((2 + len(columns), count), np.uint8)
    del keys, order
    layers >>= 3
    table[0] = firsts
    xp.minimum(layers[1:] - layers[:-1], MOST_IN_TABLE, out=table[1, 1:], casting="unsafe")
    del layers
    for at, column in enumerate(columns.values(), 2):
        table[at] = taken(column, firsts)
    if cell is not None:
        run = xp.empty_like(rows)
        run[rows] = begins.cumsum(dtype=np.int32)
        back = _runs_back(graph, cell, run, count)

    last_bytes, gaps, *rest = to_host(table)
    found, gaps[:1] = dict(zip(columns, rest, strict=True)), MOST_IN_TABLE
    return rows, Runs(
        np.diff(last_bytes, append=np.uint8(n % 256)),  # No run is longer than a byte can tell.
        gaps,
        found["log_lanes"],
        found.get("batches", np.ones(count, np.uint8)),
        np.append(found.get("links", np.zeros(count, np.uint8)), np.uint8(0)),
        np.zeros(count, np.uint16) if back is None else to_host(back),
    )
