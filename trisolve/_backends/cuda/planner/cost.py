"""The cost model that chooses among tilings: a plan is played through, step by step.

It sees only the runs. So it takes a step to need all of the layer before its own, and the one run
of another cell that each of its runs names. ``benchmarks/plan_model.py`` follows every entry.

Its constants are estimates for a large data-centre GPU. They serve to rank candidates: on an H100
a solve mostly takes one to two times as long as predicted. ``benchmarks/gpu.py`` lists both.
"""

from typing import NamedTuple

import numpy as np

from ...._types import Array
from ....kernels.cpu.intrinsics import word
from ....kernels.cpu.jit import kernel
from .layout import CHAIN, STEP, SUM, WARPS, Runs
from .steps import BATCHES, CELL, FIRST_RUN, HEIGHT, KIND, LAST_RUN, LAYER, LOG_LANES, ROUNDS, Cut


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
LOOKAHEAD = 1.5  # Blocks for each tile that is at work: the others load their entries meanwhile.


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


@kernel
def _play(
    back: Array, steps: Array, tiles: Array, costs: Costs, solved: Array, warps: Array, spans: Array
) -> None:
    """Each tile's times into ``spans``, and into ``solved`` when another tile can read each run.

    Both start as zeros. ``warps`` has room for the times of each warp's last step.
    """
    # Of the layer before a step's own and of that one: the part in this tile, and the part outside.
    near = near_alone = far = own = own_alone = own_far = 0.0
    for tile in range(len(spans)):
        first, end = word(tiles[tile], STEP), word(tiles[tile + 1], STEP)
        free = spans[tile - costs.resident_blocks, CLOCK] if tile >= costs.resident_blocks else 0.0
        sums = sums_alone = last = last_alone = 0.0
        for index in range(first, end):
            step, before, warp = steps[index], steps[max(index - 1, 0)], warps[index % WARPS]
            if step[LAYER] != before[LAYER]:
                near, near_alone, far = own, own_alone, own_far
                own = own_alone = own_far = 0.0
                if step[CELL] != before[CELL]:
                    near = near_alone = far = 0.0
            if index - first < WARPS:
                warp[CLOCK], warp[ALONE] = free + costs.tile, costs.tile
            ready, ready_alone, outside = sums, sums_alone, 0.0
            if step[KIND] != CHAIN:
                ready, ready_alone, outside = near, near_alone, far
                for run in range(step[FIRST_RUN], step[LAST_RUN] + 1):
                    if word(back, run):
                        outside = max(outside, solved[run - word(back, run)])
            loading = step[BATCHES] * costs.load + (outside > 0) * costs.poll
            work = costs.step + step[LOG_LANES] * costs.shuffle + step[ROUNDS] * costs.round
            clock = warp[CLOCK] = max(warp[CLOCK] + loading, max(ready, outside)) + work
            alone = warp[ALONE] = max(warp[ALONE] + loading, ready_alone) + work
            last, last_alone = max(last, clock), max(last_alone, alone)
            if step[KIND] == SUM:
                sums, sums_alone = max(sums, clock), max(sums_alone, alone)
                continue
            own, own_alone, sums, sums_alone = max(own, clock), max(own_alone, alone), 0.0, 0.0
            for run in range(step[FIRST_RUN], step[LAST_RUN] + 1):
                solved[run] = max(solved[run], clock + costs.global_hop)
        spans[tile, CLOCK], spans[tile, ALONE] = last, last_alone
        far = max(far, near + costs.global_hop) if near else far
        own_far = max(own_far, own + costs.global_hop)
        near = near_alone = own = own_alone = 0.0


def estimate(runs: Runs, cut: Cut, entries: int, columns: int) -> Estimate:
    """For a triangle of so many entries."""
    n, spans = len(cut.rows), np.zeros((len(cut.tiles) - 1, 2))
    solved, warps = np.zeros(len(runs.back)), np.empty((WARPS, 2))
    _play(runs.back, cut.steps, cut.tiles, COSTS, solved, warps, spans)
    ends, lengths = spans.T
    starts = np.sort(ends - lengths)
    at_work = np.arange(1, len(starts) + 1) - np.searchsorted(np.sort(ends), starts, "right")
    lanes = cut.steps[:, HEIGHT] << cut.steps[:, LOG_LANES]
    return Estimate(
        columns,
        float(ends.max(initial=0)),
        float(lengths.sum()) / COSTS.resident_blocks,
        4 * (entries + n) / COSTS.bytes_per_ns,
        8 * entries / COSTS.bytes_per_ns,
        2 * 8 * n / COSTS.bytes_per_ns,
        int(np.ceil(LOOKAHEAD * at_work.max(initial=0))),
        columns * int(lanes.sum()) / max(len(lanes), 1),
    )
