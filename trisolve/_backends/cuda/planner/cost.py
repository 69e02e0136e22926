"""The cost model that chooses among tilings: a plan is played through, step by step.

It sees only the runs. So it takes a step to need all of the layer before its own, and the one run
of another cell that each of its runs names. ``benchmarks/plan_model.py`` follows every entry.

Its constants are a fit to the timings of an H100; ``benchmarks/cost_model.py`` checks and repeats
that. Those of a shallow plan are borrowed from the tiles'.
"""

import math
from typing import NamedTuple

import numpy as np

from ...._types import Array, HostArray
from ....kernels.cpu.intrinsics import word
from ....kernels.cpu.jit import kernel
from .layout import (
    BATCHES,
    CELL,
    CHAIN,
    FIRST_RUN,
    HEIGHT,
    KIND,
    LAST_RUN,
    LAYER,
    LOG_LANES,
    PLACE,
    ROUNDS,
    STEP,
    SUM,
    THREADS,
    WARP,
    WARPS,
    Cut,
    Runs,
)

PROCESSORS = 132
RESIDENT_TILES, RESIDENT_SHALLOW_BLOCKS = 2 * PROCESSORS, 3 * PROCESSORS
BYTES_PER_NS = 2500
LAUNCH = 6000  # Nanoseconds for the memset and the launch, with nothing to do.
TIE = 1.1  # The model cannot tell times apart that are this close.
BUSY = 0.25  # The share of the GPU that a plan with much to load keeps at work.
LOOKAHEAD = 1.5  # Blocks for each tile that is at work: the others load their entries meanwhile.


class Costs(NamedTuple):
    """Times are in nanoseconds, for a block that has a processor to itself."""

    tile: float = 150.0  # From taking a ticket to the first step, and writing x at the end.
    value: float = 0.85  # What each of a tile's values of b and x adds to that.
    load: float = 260.0  # A batch of entries.
    poll: float = 225.0  # Reading an x from global memory that is there already.
    global_hop: float = 360.0  # From a publish until another tile has seen it.
    step: float = 118.0  # From a publish to the next, through shared memory.
    shuffle: float = 46.0  # Adding over twice the lanes.
    round: float = 26.0  # One round of a chain.
    crowding: float = 1.9  # What the first four are multiplied by on a shared processor.

    def on(self, blocks: int) -> "Costs":
        """The costs among so many blocks, of which some share a processor if there are too few.

        Its ``crowding`` is what is left to add once they all do.
        """
        shared = min(max(2 - RESIDENT_TILES / blocks, 0), 1)
        factor = 1 + shared * (self.crowding - 1)
        slowed = {name: factor * getattr(self, name) for name in ("tile", "value", "load", "poll")}
        return self._replace(**slowed, crowding=self.crowding / factor)

    def occupancy(self, busy: float) -> float:
        """What tiles that take so long in all would take of the whole GPU."""
        return self.crowding * float(busy) / RESIDENT_TILES


FITTED = Costs()
# The kernel that was timed had more cycles between a poll and its publish. These two are scaled by
# the cycles that ``benchmarks/plans.py`` counts, until a GPU has timed today's.
COSTS = FITTED._replace(step=90.0, shuffle=26.0)


class Estimate(NamedTuple):
    """In nanoseconds, for float64 and one group of right-hand sides."""

    columns: int  # In a group, which a block takes together.
    rows: int
    entries: int
    path: float  # Until the last row is solved.
    occupancy: float  # What the tiles would take of the whole GPU, if none waited for another.
    blocks: int  # More would only wait, or slow the others down.
    lanes: float  # At work in the average step.
    costs: Costs

    def groups(self, k: int, items: int = 1) -> int:
        """For k right-hand sides of each item of a batch. Each group is a pass over the plan."""
        return -(-k * items // self.columns)

    def _traffic(self, k: int, items: int = 1) -> float:
        """For indices, values, b and x, and as much as those two for the polled x."""
        groups = self.groups(k, items)
        matrices = groups * 4 * (self.entries + self.rows) + max(groups, items) * 8 * self.entries
        return (matrices + (k * items + groups * self.columns) * 16 * self.rows) / BYTES_PER_NS

    def bulk(self, k: int, items: int = 1) -> float:
        """The time that so many right-hand sides take, however shallow the triangle is."""
        return max(self.groups(k, items) * self.occupancy, self._traffic(k, items))

    def floor(self, stages: int) -> float:
        """What no plan of this triangle with so many stages can beat, for one group."""
        return LAUNCH + self._traffic(self.columns) + stages * self.costs.step

    def time(self, k: int, items: int = 1) -> float:
        """Further groups hide behind the first one's path, but only in part. Traffic does not."""
        further = (self.groups(k, items) - 1) * self.occupancy
        return LAUNCH + self._traffic(k, items) + math.hypot(self.path, further)


# A step's two times. CLOCK is when its x can be read. ALONE counts from its tile's start, as if no
# other tile held that up.
CLOCK, ALONE = range(2)


@kernel
def _play(
    back: Array,
    steps: Array,
    tiles: Array,
    costs: Costs,
    columns: int,
    blocks: int,
    solved: Array,
    warps: Array,
    spans: Array,
) -> None:
    """Each tile's times into ``spans``, and into ``solved`` when another tile can read each run.

    Both start as zeros. ``warps`` has room for the times of each warp's last step.
    """
    # Of the layer before a step's own and of that one: the part in this tile, and the part outside.
    near = near_alone = far = own = own_alone = own_far = 0.0
    for tile in range(len(spans)):
        first, end = word(tiles[tile], STEP), word(tiles[tile + 1], STEP)
        free = spans[tile - blocks, CLOCK] if tile >= blocks else 0.0
        start = costs.tile + (tiles[tile + 1, PLACE] - tiles[tile, PLACE]) * columns * costs.value
        sums = sums_alone = last = last_alone = 0.0
        for index in range(first, end):
            step, before, warp = steps[index], steps[max(index - 1, 0)], warps[index % WARPS]
            if step[LAYER] != before[LAYER]:
                near, near_alone, far = own, own_alone, own_far
                own = own_alone = own_far = 0.0
                if step[CELL] != before[CELL]:
                    near = near_alone = far = 0.0
            if index - first < WARPS:
                warp[CLOCK], warp[ALONE] = free + start, start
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


def estimate(
    runs: Runs, cut: Cut, entries: int, columns: int, costs: Costs = COSTS, blocks: int = 0
) -> Estimate:
    """For a triangle of so many entries; on so many blocks, or else on the best number."""
    lanes = cut.steps[:, HEIGHT] << cut.steps[:, LOG_LANES]
    busy_lanes = columns * int(lanes.sum()) / max(len(lanes), 1)

    def played(most: int) -> tuple[Estimate, HostArray]:
        own, spans = costs.on(most), np.zeros((len(cut.tiles) - 1, 2))
        scratch = np.zeros(len(runs.back)), np.empty((WARPS, 2))
        _play(runs.back, cut.steps, cut.tiles, own, columns, most, *scratch, spans)
        ends, lengths = spans.T
        times = float(ends.max(initial=0)), own.occupancy(lengths.sum())
        return Estimate(columns, cut.n, entries, *times, most, busy_lanes, costs), spans

    if blocks:
        return played(min(blocks, RESIDENT_TILES))[0]
    alone, spans = played(PROCESSORS)
    starts, ends = np.sort(spans[:, CLOCK] - spans[:, ALONE]), np.sort(spans[:, CLOCK])
    at_work = np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, "right")
    if (wanted := math.ceil(LOOKAHEAD * at_work.max(initial=0))) <= PROCESSORS:
        return alone._replace(blocks=wanted)
    crowded = played(RESIDENT_TILES)[0]
    # More blocks keep more loads under way, so they win a tie where there is much to load.
    is_busy = BUSY * alone.path <= alone.occupancy
    return crowded if crowded.path < alone.path * (TIE if is_busy else 1 / TIE) else alone


def estimate_shallow(
    cut: Cut, batches: HostArray, entries: int, columns: int, alone: Costs
) -> Estimate:
    """``batches`` has the most that a row of each level takes. Every level costs a global hop."""
    n = cut.n
    costs = alone.on(blocks := -(-(n * columns << cut.log_lanes) // THREADS))
    start, batch = costs.tile + THREADS * costs.value, costs.load + costs.poll
    work, later = costs.step + cut.log_lanes * costs.shuffle, int((batches - 1).clip(0).sum())
    path = (
        start + costs.load + work + (len(batches) - 1) * (costs.global_hop + work) + later * batch
    )
    busy = blocks * (start + batch * float(batches.mean()))
    occupancy = costs.occupancy(busy) * RESIDENT_TILES / RESIDENT_SHALLOW_BLOCKS
    return Estimate(columns, n, entries, max(path, occupancy), occupancy, blocks, WARP, alone)
