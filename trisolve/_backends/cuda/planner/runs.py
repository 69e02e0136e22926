"""Sorting a tiling's rows into plan order, and describing them in a small table.

A *layer* is the chains of one cell and one stage. In it come first the rows that stand alone, those
with the most lanes leading, and then the true chains. A *run* is consecutive rows of a layer that
need the same lanes and batches; but each row of a true chain is a run of its own.
"""

import numpy as np

from ...._data.indexing import counts_of, stable_order, taken
from ...._data.sparsity import rows_of
from ...._types import HostArray
from .graph import Graph
from .layout import BATCH, IN_CHAIN, LONGEST_RUN, MOST_IN_TABLE, Order, Runs
from .rows import log_lanes_of, order_of, outer_of, stages_of


def _runs_back(graph: Graph, cell: HostArray, run: HostArray, count: int) -> HostArray:
    """For each run, how many runs back lies that of the latest stage it needs in another cell.

    ``run`` has each row's, counted from 1.
    """
    columns, rows = graph.sparsity.indices, rows_of(graph.sparsity)
    needed = taken(np.add(stages_of(graph), 1, dtype=np.int64) << 32 | run, columns)
    needed *= taken(cell, columns) != taken(cell, rows)
    own = np.arange(count + 1)
    np.maximum.at(latest := own.copy(), taken(run, rows), needed)
    return np.minimum(own - latest & 2**32 - 1, 2**16 - 1).astype(np.uint16)[1:]


def sort_into_runs(graph: Graph, cell: HostArray | None) -> tuple[Order, Runs]:
    """``Passes.runs``, in NumPy."""
    n, outer, turns = graph.sparsity.n, outer_of(graph), order_of(graph)
    rank = graph.log_slots - (log_lanes := log_lanes_of(graph, outer))
    if graph.chains:
        rank[taken(counts_of(graph.chains.head, n), graph.chains.head) > 1] = IN_CHAIN
    keys = np.left_shift(stages_of(graph), 3, dtype=np.int64) | rank
    if cell is not None:
        keys |= np.left_shift(n - 1 - cell if graph.is_reversed else cell, 33, dtype=np.int64)
    order = stable_order(keys := taken(keys, turns))
    rows, keys = taken(turns, order), taken(keys, order)
    batches = np.clip((outer - 1) // BATCH >> log_lanes, 0, MOST_IN_TABLE - 1).astype(np.uint8) + 1
    batches, begins = taken(batches, rows), keys & 7 == IN_CHAIN
    begins[1:] |= (keys[1:] != keys[:-1]) | (batches[1:] != batches[:-1])
    begins[::LONGEST_RUN] = True

    leaders = rows[firsts := np.flatnonzero(begins)]
    gaps = np.minimum(np.diff(keys[firsts] >> 3, prepend=-MOST_IN_TABLE), MOST_IN_TABLE)
    links = np.diff(graph.sparsity.indptr)[leaders] - 1 - outer[leaders]
    back = np.zeros(len(firsts), np.uint16)
    if cell is not None:
        run = np.empty_like(rows)
        run[rows] = begins.cumsum(dtype=np.int32)
        back = _runs_back(graph, cell, run, len(firsts))
    table = firsts, gaps, log_lanes[leaders], batches[firsts], links
    return Order(rows), Runs.of(n, *(column.astype(np.uint8) for column in table), back)
