"""Cutting runs into steps, and steps into tiles, on the host."""

from typing import NamedTuple

import numpy as np

from ...._types import Array, HostArray
from ....kernels.cpu.intrinsics import word
from ....kernels.cpu.jit import helper, kernel
from .layout import (
    BATCHES,
    CELL,
    CHAIN,
    FIRST_RUN,
    HEIGHT,
    KIND,
    LAST_RUN,
    LAYER,
    LINKS,
    LOG_LANES,
    MOST_IN_TABLE,
    PLACE,
    ROUNDS,
    SOLVE,
    STEP,
    STEP_FIELDS,
    SUM,
    SUM_LANES,
    TILE_LINKS,
    TILE_STEPS,
    WARP,
    WARPS,
    Cut,
    Order,
    Runs,
)


class Limits(NamedTuple):
    """What a tile may hold."""

    rows: int
    lead: int  # The stages that pass while a warp loads a batch.
    is_huge: bool  # Whether the triangle has more than ``TILE_ENTRIES``.

    @property
    def passes(self) -> int:
        """The warp passes that a stage can have, if no warp is to be late for its next."""
        return max(WARPS // self.lead, 1)


@helper
def _add_passes(
    runs: Runs, steps: Array, count: int, run: int, end: int, kind: int, log_slots: int, most: int
) -> int:
    """Cover a range of runs with steps, at up to 2^most lanes a row. Returns the new count."""
    used = 0
    while run < end:
        step, height, log_lanes, longest, links = steps[count], 0, 0, 0, 0
        step[FIRST_RUN] = run
        while run < end:
            wider = max(log_lanes, min(word(runs.log_lanes, run), most))
            more = min((1 << log_slots - wider) - height, word(runs.rows, run) - used)
            if more <= 0:
                break
            height, log_lanes, links = height + more, wider, links + word(runs.links, run)
            longest = max(longest, word(runs.batches, run) << word(runs.log_lanes, run))
            step[LAST_RUN], used = run, used + more
            if used == word(runs.rows, run):
                run, used = run + 1, 0
        step[KIND], step[HEIGHT], step[LOG_LANES] = kind, height, log_lanes
        step[BATCHES], step[LINKS], step[ROUNDS] = (longest - 1 >> log_lanes) + 1, links, 0
        count += 1
    return count


@helper
def _pack_chains(runs: Runs, first: int, end: int) -> tuple[int, int]:
    """Where the chains of one step end, and its rounds."""
    run, lanes, rounds = first, 0, 0
    while run < end:
        size = 0
        while size == 0 or word(runs.links, run + size):
            lanes, size = lanes + (1 << word(runs.log_lanes, run + size)), size + 1
        if run > first and (run + size - first > WARP or lanes > SUM_LANES):
            break
        run, rounds = run + size, max(rounds, size - 1)
    return run, rounds


@kernel
def _cut_steps(runs: Runs, log_slots: int, steps: Array) -> int:
    """Fill in the steps. Returns their number."""
    run = count = layer = cell = 0
    while run < runs.rows.size:
        known, chains, end = count, run, run + 1
        layer, cell = layer + word(runs.gap, run), cell + (word(runs.gap, run) == MOST_IN_TABLE)
        while end < runs.rows.size and not word(runs.gap, end):
            end += 1
        while chains < end and not word(runs.links, chains + 1):
            chains += 1
        count = _add_passes(runs, steps, count, run, chains, SOLVE, log_slots, log_slots)
        run = chains
        while run < end:
            first, most, summed = run, log_slots + 1, count
            run, rounds = _pack_chains(runs, first, end)
            while summed == count or (summed - count) * WARP > SUM_LANES:
                most -= 1
                summed = _add_passes(runs, steps, count, first, run, SUM, log_slots, most)
            step, count = steps[summed], summed + 1
            step[KIND], step[HEIGHT], step[LOG_LANES], step[BATCHES] = CHAIN, run - first, 0, 1
            step[LINKS], step[ROUNDS], step[FIRST_RUN], step[LAST_RUN] = 0, rounds, first, run - 1
        for index in range(known, count):
            steps[index, LAYER], steps[index, CELL] = layer, cell
        layer &= 2**30 - 1  # It must fit int32. Only its differences count, and only for speed.
    return count


@helper
def _starts_tile(steps: Array, first: int, at: int, end: int, lead: int) -> bool:
    """Whether steps[at:end] should start a new tile, not join the one that begins at ``first``."""
    cell = steps[at, CELL]
    if cell != steps[at - 1, CELL]:  # Cells share a tile only if each step gets a warp.
        beyond = max(first + WARPS, at)
        return beyond < len(steps) and steps[beyond, CELL] == cell
    for index in range(max(at, first + WARPS), end):
        stages = steps[index, LAYER] - steps[index - WARPS, LAYER]
        if stages < lead * np.int64(steps[index, BATCHES]):
            return True  # Its warp would still be loading when its turn comes.
    return False


@kernel
def _cut_tiles(steps: Array, limits: Limits, tiles: Array) -> int:
    """Fill in the tiles, whose first row is zeros. Returns their number."""
    count = at = place = tile_links = 0
    while at < len(steps):
        end, links, batches = at, 0, 0
        while end == at or steps[end - 1, KIND] == SUM:  # A chain stays with its sums.
            links, batches = links + steps[end, LINKS], max(batches, steps[end, BATCHES])
            end += 1
        place, tile = place + steps[end - 1, HEIGHT], tiles[max(count - 1, 0)]
        if (
            count == 0
            or place - tile[PLACE] > limits.rows
            or end - tile[STEP] > TILE_STEPS
            or tile_links + links > TILE_LINKS
            or (limits.is_huge and batches >= MOST_IN_TABLE)  # Such a row may have any length.
            or _starts_tile(steps, tile[STEP], at, end, limits.lead)
        ):
            count, tile_links = count + 1, 0
        tiles[count, PLACE], tiles[count, STEP] = place, end
        at, tile_links = end, tile_links + links
    return count


def cut_steps(runs: Runs, log_slots: int) -> HostArray:
    """The table of steps."""
    # There is room for the most that there can be: a run's own, and one for a chain.
    passes = runs.rows.astype(np.int32) << runs.log_lanes >> log_slots
    steps = np.empty((int(passes.sum()) + 2 * len(passes), STEP_FIELDS), np.int32)
    return steps[: _cut_steps(runs, log_slots, steps)]


def cut_tiles(order: Order, steps: HostArray, limits: Limits) -> Cut:
    tiles = np.zeros((len(steps) + 1, 2), np.int32)
    return Cut(order, steps, tiles[: _cut_tiles(steps, limits, tiles) + 1].copy())
