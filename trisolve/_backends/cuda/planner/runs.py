"""Sorting a tiling's rows into plan order, and describing them in a table small enough to download.

A *layer* is the chains of one cell and one stage. In it come first the rows that stand alone, those
with the most lanes leading, and then the true chains. A *run* is consecutive rows of a layer that
need the same lanes and batches; but each row of a true chain is a run of its own.
"""

import numpy as np

from ...._data.arrays import array_module, to_host
from ...._data.indexing import counts_of, stable_order, taken
from ...._types import Array, HostArray
from .graph import Graph, off_diagonal_counts
from .layout import BATCH, LONGEST_RUN, MOST_IN_TABLE, Runs

_IN_CHAIN = 7  # The last rank in a layer.


def _latest_outside(graph: Graph, cell: Array, run: Array, count: int) -> Array:
    """For each run, the one of the latest stage that it needs in another cell; or itself."""
    xp, columns, rows = array_module(run), graph.sparsity.indices, graph.entry_rows
    needed = taken(graph.stage.astype(np.int64) << 32 | run + 1, columns)
    needed *= taken(cell, columns) != taken(cell, rows)
    latest = xp.zeros(count, np.uint64)
    xp.maximum.at(latest, taken(run, rows), needed.view(np.uint64))
    found = latest.view(np.int64) & 2**32 - 1
    return xp.where(found > 0, found - 1, xp.arange(count, dtype=np.int64))


def _downloaded(*columns: Array) -> HostArray:
    """Counts of one length as bytes, which stop at ``MOST_IN_TABLE``."""
    xp = array_module(columns[0])
    table = xp.empty((len(columns), len(columns[0])), np.uint8)
    for at, column in enumerate(columns):
        table[at] = xp.minimum(column, MOST_IN_TABLE)
    return to_host(table)


def sort_into_runs(graph: Graph, cell: Array) -> tuple[Array, Runs]:
    """The rows by place, where the graph lies; and their runs, on the host."""
    xp, n, rank = array_module(cell), len(cell), graph.log_slots - graph.log_lanes
    if graph.head is not None:
        rank = xp.where(taken(counts_of(graph.head, n), graph.head) > 1, _IN_CHAIN, rank)
    keys = (cell.astype(np.int64) << 30 | graph.stage) << 3 | rank
    rows = taken(graph.order, stable_order(taken(keys, graph.order)))
    keys, batches = taken(keys, rows), taken((graph.outer - 1) // BATCH >> graph.log_lanes, rows)
    batches = xp.maximum(batches, 0)
    begins = keys & 7 == _IN_CHAIN
    begins[1:] |= (keys[1:] != keys[:-1]) | (batches[1:] != batches[:-1])
    begins[::LONGEST_RUN] = True
    firsts = xp.flatnonzero(begins)
    count, leaders, layers = len(firsts), taken(rows, firsts), taken(keys, firsts) >> 3

    gaps = xp.full(count, MOST_IN_TABLE, np.int64)
    gaps[1:] = layers[1:] - layers[:-1]
    run = xp.empty_like(rows)
    run[rows] = begins.cumsum(dtype=np.int32) - 1
    back = xp.arange(count, dtype=np.int64) - _latest_outside(graph, cell, run, count)
    back = xp.minimum(back, 2**16 - 1)
    columns = [counts_of(run, count), gaps, taken(graph.log_lanes, leaders)]
    columns += taken(batches, firsts) + 1, back & 0xFF, back >> 8
    if graph.chained:
        columns.append(taken(off_diagonal_counts(graph.sparsity) - graph.outer, leaders))
    sizes, gaps, log_lanes, batches, low, high, *rest = _downloaded(*columns)
    links = np.zeros(count + 1, np.uint8)
    links[:-1] = rest[0] if rest else 0
    return rows, Runs(sizes, gaps, log_lanes, batches, links, high.astype(np.int32) << 8 | low)
