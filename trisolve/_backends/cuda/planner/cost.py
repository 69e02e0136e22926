"""The cost model that chooses among tilings: a plan is played through, step by step.

Its constants are estimates for a large data-centre GPU, and none has been measured.
``benchmarks/gpu.py`` lists each candidate's time beside its prediction, to correct them by.
"""

import math
from typing import NamedTuple

import numpy as np

from ...._types import Array
from ....kernels.cpu.intrinsics import word
from ....kernels.cpu.jit import helper, kernel
from ....kernels.cpu.ordering import off_diagonal
from .graph import Graph
from .layout import CHAIN, PLACE, STEP, SUM, WARPS
from .steps import BATCHES, HEIGHT, KIND, LOG_LANES, ROUNDS, Cut


class Costs(NamedTuple):
    """Times are in nanoseconds."""

    launch: int = 4000  # The memset and the launch.
    tile: int = 1500  # From taking a ticket to the first step, and writing x at the end.
    load: int = 300  # A batch of entries.
    poll: int = 160  # Reading an x from global memory that is there already.
    global_hop: int = 450  # From a publish until another tile has seen it.
    step: int = 90  # From a publish to the next, through shared memory.
    shuffle: int = 25  # Adding over twice the lanes.
    round: int = 45  # One round of a chain.
    bytes_per_ns: int = 2500
    resident_blocks: int = 264

    def lead(self, chained: bool) -> int:
        """The stages that pass while a warp gets a batch. A stage of chains has two waits."""
        stage = 2 * self.step + self.round if chained else self.step
        return max(round((self.load + self.poll) / stage), 1)

    def most_chained_stages(self, levels: int) -> float:
        """Up to so many, the rounds that replace steps make up for each stage's second wait."""
        return levels * (self.step - self.round) / (2 * self.step - self.round)


COSTS = Costs()
LOOKAHEAD = 3  # Blocks for each tile that is at work: the others load their entries meanwhile.


class Estimate(NamedTuple):
    """In nanoseconds, for float64 and one group of right-hand sides."""

    columns: int  # In a group, which a block takes together.
    path: float  # Until the last row is solved.
    occupancy: float  # What the tiles would take of the whole GPU, if none waited for another.
    index_traffic: float
    value_traffic: float
    vector_traffic: float  # For a column: b and x. Filling and writing the polled x is as much.
    blocks: int  # More would only spin.
    lanes: float  # At work in the average step.

    def groups(self, k: int, items: int = 1) -> int:
        """For k right-hand sides of each item of a batch. Each group is a pass over the plan."""
        return -(-k * items // self.columns)

    def _traffic(self, k: int, items: int = 1) -> float:
        groups = self.groups(k, items)
        matrices = groups * self.index_traffic + max(groups, items) * self.value_traffic
        return matrices + (k * items + groups * self.columns) * self.vector_traffic

    def bulk(self, k: int, items: int = 1) -> float:
        """The time that so many right-hand sides take, however shallow the triangle is."""
        return max(self.groups(k, items) * self.occupancy, self._traffic(k, items))

    def floor(self, stages: int) -> float:
        """What no plan of this triangle with so many stages can beat, for one group."""
        return COSTS.launch + max(stages * COSTS.step, self._traffic(self.columns))

    def time(self, k: int, items: int = 1) -> float:
        return COSTS.launch + max(self.path, self.bulk(k, items))


# A step's two times. CLOCK is when its x can be read. ALONE counts from its tile's start, as if no
# other tile held that up.
CLOCK, ALONE = range(2)
FAR = -1  # In place of ALONE, once the step's tile is over.


@helper
def _latest(graph: Graph, rows: Array, step_of: Array, times: Array) -> tuple[float, float, bool]:
    """The times at which all that the rows need is there, and whether some of it is far."""
    clock = alone = least = 0.0
    for member in range(rows.size):
        begin, end = off_diagonal(graph.indptr, word(rows, member), graph.lower)
        for at in range(begin, end):
            other = np.uint64(word(step_of, word(graph.indices, at)))
            # One instruction each; Numba's max also looks for NaN.
            clock = clock if clock > times[other, CLOCK] else times[other, CLOCK]
            alone = alone if alone > times[other, ALONE] else times[other, ALONE]
            least = least if least < times[other, ALONE] else times[other, ALONE]
    return clock, alone, least == FAR


@kernel
def _play(
    graph: Graph,
    cut: Cut,
    costs: Costs,
    limit: float,
    step_of: Array,
    free: Array,
    times: Array,
    spans: Array,
) -> None:
    """Each step's times into the next row of ``times``, and each tile's into ``spans``.

    All arrays start as zeros, so a link reads the row before the first step's. ``free`` has the
    times at which the blocks can take another tile.
    """
    for tile in range(len(spans)):
        first, end = cut.tiles[tile, STEP] + 1, cut.tiles[tile + 1, STEP] + 1
        place, block = cut.tiles[tile, PLACE], min(tile, free.size - 1)
        for other in range(free.size if tile >= free.size else 0):
            block = other if free[other] < free[block] else block
        summed, sums, sums_alone = 0, 0.0, 0.0
        for index in range(first, end):
            step = cut.steps[index - 1]
            clock, alone = free[block] + costs.tile, costs.tile
            if index - WARPS >= first:
                clock, alone = times[index - WARPS, CLOCK], times[index - WARPS, ALONE]
            rows = cut.rows[place + summed * (step[KIND] != CHAIN) :][: step[HEIGHT]]
            ready, ready_alone, far = sums, sums_alone, False
            if step[KIND] != CHAIN:
                ready, ready_alone, far = _latest(graph, rows, step_of, times)
            loading = step[BATCHES] * costs.load + far * costs.poll
            work = costs.step + step[LOG_LANES] * costs.shuffle + step[ROUNDS] * costs.round
            clock = times[index, CLOCK] = max(clock + loading, ready) + work
            alone = times[index, ALONE] = max(alone + loading, ready_alone) + work
            if step[KIND] == SUM:
                summed += rows.size
                sums, sums_alone = max(sums, clock), max(sums_alone, alone)
            else:
                for at in range(rows.size):
                    step_of[np.uint64(word(rows, at))] = index
                place, summed, sums, sums_alone = place + rows.size, 0, 0.0, 0.0
        for index in range(first, end):
            for column in CLOCK, ALONE:
                spans[tile, column] = max(spans[tile, column], times[index, column])
            times[index, CLOCK], times[index, ALONE] = times[index, CLOCK] + costs.global_hop, FAR
        free[block] = spans[tile, CLOCK]
        if costs.launch + free[block] > limit:
            return


def estimate(graph: Graph, cut: Cut, columns: int, limit: float = math.inf) -> Estimate:
    """Once the time is known to pass ``limit``, the rest of the plan is left out."""
    n, free = len(cut.rows), np.zeros(COSTS.resident_blocks)
    times, spans = np.zeros((len(cut.steps) + 1, 2)), np.zeros((len(cut.tiles) - 1, 2))
    _play(graph, cut, COSTS, limit, np.zeros(n, np.int32), free, times, spans)
    ends, lengths = spans.T
    starts = np.sort(ends - lengths)
    at_work = np.arange(1, len(starts) + 1) - np.searchsorted(np.sort(ends), starts, "right")
    lanes = cut.steps[:, HEIGHT] << cut.steps[:, LOG_LANES]
    return Estimate(
        columns,
        float(ends.max(initial=0)),
        float(lengths.sum()) / COSTS.resident_blocks,
        4 * (len(graph.indices) + n) / COSTS.bytes_per_ns,
        8 * len(graph.indices) / COSTS.bytes_per_ns,
        2 * 8 * n / COSTS.bytes_per_ns,
        LOOKAHEAD * int(at_work.max(initial=0)),
        columns * int(lanes.sum()) / max(len(lanes), 1),
    )
