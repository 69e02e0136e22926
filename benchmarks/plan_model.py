"""The cost model on a finished plan, entry by entry: the yardstick for the planner's own estimate.

It has the planner's constants, so its times are no measurements.
"""

import numba
import numpy as np
from plan_graph import read_graph

from trisolve._backends.cuda.planner.cost import COSTS, PROCESSORS
from trisolve._backends.cuda.planner.layout import BATCH, CHAIN, PLACE, SUM, WARPS


@numba.njit
def _tile_times(graph, rounds, values, costs, blocks):
    """When each tile ends, and how long it takes if no other holds it up."""
    clock, alone = np.zeros((2, len(graph.tile)))
    ends, lengths = np.zeros((2, graph.tile[-1] + 1))
    free, block = np.zeros(blocks), 0
    for own, tile in enumerate(graph.tile):
        if own == 0 or tile != graph.tile[own - 1]:
            block = free.argmin()
            begun = free[block]
        warp_alone = costs.tile + values[tile] * costs.value
        warp = begun + warp_alone
        if own >= WARPS and graph.tile[own - WARPS] == tile:
            warp, warp_alone = clock[own - WARPS], alone[own - WARPS]
        ready, ready_alone, far, longest, other = 0.0, 0.0, False, 1, own - 1
        while graph.kind[own] == CHAIN and other >= 0 and graph.kind[other] == SUM:
            ready, ready_alone = max(ready, clock[other]), max(ready_alone, alone[other])
            other -= 1
        first = graph.place[own]
        for place in range(first, first + graph.height[own] * (graph.kind[own] != CHAIN)):
            longest = max(longest, graph.starts[place + 1] - graph.starts[place])
            for other in graph.waits[graph.starts[place] : graph.starts[place + 1]]:
                if graph.tile[other] == tile:
                    ready, ready_alone = max(ready, clock[other]), max(ready_alone, alone[other])
                else:
                    ready, far = max(ready, clock[other] + costs.global_hop), True
        loading = -(-longest // (BATCH * graph.lanes[own])) * costs.load + far * costs.poll
        work = costs.step + np.log2(graph.lanes[own]) * costs.shuffle + rounds[own] * costs.round
        clock[own] = max(warp + loading, ready) + work
        alone[own] = max(warp_alone + loading, ready_alone) + work
        free[block] = ends[tile] = max(ends[tile], clock[own])
        lengths[tile] = max(lengths[tile], alone[own])
    return ends, lengths


def modelled_time(candidate, arrays):
    """In nanoseconds: what ``candidate.time`` estimates, from the arrays that it is laid out in."""
    if candidate.cut.is_shallow:  # Its estimate leaves out nothing that the arrays would add.
        return candidate.time
    graph, estimate = read_graph(arrays), candidate.estimate
    rounds, solving = np.zeros(len(graph.tile), int), graph.kind != SUM
    if len(arrays.links):
        rounds[solving] = np.maximum.reduceat(np.frexp(arrays.links)[1], graph.place[solving])
    values = np.diff(arrays.tiles[:, PLACE]) * estimate.columns
    blocks = max(estimate.blocks, PROCESSORS)
    ends, lengths = _tile_times(graph, rounds, values, costs := COSTS.on(blocks), blocks)
    exact = {"path": ends.max(), "occupancy": costs.occupancy(lengths.sum())}
    return candidate._replace(estimate=estimate._replace(**exact)).time
