"""Cutting cells into steps, and steps into tiles."""

from typing import NamedTuple

import numpy as np

from ...._types import Array
from ....kernels.cpu.intrinsics import word
from ....kernels.cpu.jit import helper, kernel
from .graph import Graph
from .layout import (
    BATCH,
    CHAIN,
    ENTRY,
    PLACE,
    SOLVE,
    STEP,
    SUM,
    TILE_ENTRIES,
    TILE_FIELDS,
    TILE_LINKS,
    TILE_STEPS,
    VALUE,
    WARP,
    WARPS,
)

# The columns of the table of steps. A SUM counts its rows' links, and its CHAIN the rounds.
KIND, HEIGHT, LOG_LANES, BATCHES, ENTRIES, LINKS, ROUNDS, LAYER, CELL, STEP_FIELDS = range(10)

# A chain's sums share half of a block's lanes, so that they all run at once, beside the chain.
SUM_LANES = WARP * WARPS // 2


class Limits(NamedTuple):
    """What a tile may hold."""

    rows: int
    log_slots: int  # Of the lanes that a warp has for each column.
    lead: int  # The stages that pass while a warp loads a batch.

    @property
    def passes(self) -> int:
        """The warp passes that a stage can have, if no warp is to be late for its next."""
        return max(WARPS // self.lead, 1)


class Cut(NamedTuple):
    rows: Array  # By place.
    steps: Array  # With STEP_FIELDS columns.
    tiles: Array  # As the plan has them.


@kernel
def _sort(graph: Graph, layer: Array, ranks: int, ends: Array, order: Array) -> None:
    """Sort the chains by layer, and then by rank: rows with the most lanes first, true chains last.

    ``ends`` starts as zeros, and is left with the end of each layer's each rank in ``order``.
    """
    for placing in range(2):
        for chain in range(graph.heads.size):
            row = word(graph.heads, chain)
            rank = ranks - 1
            if word(graph.successor, row) < 0:
                rank = max(ranks - 2 - word(graph.log_lanes, row), 0)
            key = np.uint64(word(layer, row) * ranks + rank)
            if placing:
                order[np.uint64(ends[key])] = row
            ends[key] += 1
        start = 0
        for at in range(0 if placing else ends.size):
            start, ends[at] = start + word(ends, at), start


@helper
def _add_passes(
    graph: Graph,
    rows: Array,
    steps: Array,
    count: int,
    begin: int,
    end: int,
    kind: int,
    log_slots: int,
    most: int,
) -> int:
    """Cover a range of places with steps, at up to 2^most lanes a row. Returns the new count."""
    while begin < end:
        height = log_lanes = longest = entries = links = 0
        while begin + height < end:
            row = word(rows, begin + height)
            wider = max(log_lanes, min(word(graph.log_lanes, row), most))
            if (height + 1) << wider > 1 << log_slots:
                break
            outer = word(graph.outer, row)
            height, log_lanes = height + 1, wider
            longest, entries = max(longest, outer), entries + outer
            if kind == SUM:
                links += word(graph.indptr, row + 1) - word(graph.indptr, row) - 1 - outer
        step = steps[count]
        step[KIND], step[HEIGHT], step[LOG_LANES] = kind, height, log_lanes
        step[BATCHES] = (max(longest - 1, 0) // BATCH >> log_lanes) + 1
        step[ENTRIES], step[LINKS], step[ROUNDS] = entries, links, 0
        begin, count = begin + height, count + 1
    return count


@helper
def _pack_chains(
    graph: Graph, heads: Array, at: int, end: int, rows: Array, first: int
) -> tuple[int, int, int]:
    """Place the chains of one step. Returns the next chain and place, and its rounds."""
    place, lanes, rounds = first, 0, 0
    while at < end:
        row, size = word(heads, at), 0
        while row >= 0:
            rows[place + size] = row
            lanes += 1 << word(graph.log_lanes, row)
            row, size = word(graph.successor, row), size + 1
        if place > first and (place + size - first > WARP or lanes > SUM_LANES):
            break
        at, place, rounds = at + 1, place + size, max(rounds, size - 1)
    return at, place, rounds


@kernel
def _cut_steps(
    graph: Graph, heads: Array, ends: Array, ranks: int, log_slots: int, rows: Array, steps: Array
) -> int:
    """Fill in the rows and the steps. Returns the number of steps."""
    at = place = count = 0
    for layer in range(ends.size // ranks):
        first, known = place, count
        chains, end = word(ends, (layer + 1) * ranks - 2), word(ends, (layer + 1) * ranks - 1)
        while at < chains:
            rows[place] = word(heads, at)
            at, place = at + 1, place + 1
        count = _add_passes(graph, rows, steps, count, first, place, SOLVE, log_slots, log_slots)
        while at < end:
            first, most = place, log_slots
            at, place, rounds = _pack_chains(graph, heads, at, end, rows, first)
            summed = _add_passes(graph, rows, steps, count, first, place, SUM, log_slots, most)
            while (summed - count) * WARP > SUM_LANES:
                most -= 1
                summed = _add_passes(graph, rows, steps, count, first, place, SUM, log_slots, most)
            step, count = steps[summed], summed + 1
            step[KIND], step[HEIGHT], step[LOG_LANES], step[BATCHES] = CHAIN, place - first, 0, 1
            step[ENTRIES], step[LINKS], step[ROUNDS] = 0, 0, rounds
        for index in range(known, count):
            steps[index, LAYER] = layer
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
    count = at = place = entry = value = 0
    while at < len(steps):
        end, entries, links = at, 0, 0
        while end == at or steps[end - 1, KIND] == SUM:  # A chain stays with its sums.
            end, entries, links = end + 1, entries + steps[end, ENTRIES], links + steps[end, LINKS]
        place += steps[end - 1, HEIGHT]
        entry, value = entry + entries, value + entries + links
        tile = tiles[max(count - 1, 0)]
        if (
            count == 0
            or place - tile[PLACE] > limits.rows
            or end - tile[STEP] > TILE_STEPS
            or entry - tile[ENTRY] > TILE_ENTRIES
            or value - entry - (tile[VALUE] - tile[ENTRY]) > TILE_LINKS
            or _starts_tile(steps, tile[STEP], at, end, limits.lead)
        ):
            count += 1
        tile, at = tiles[count], end
        tile[PLACE], tile[STEP], tile[ENTRY], tile[VALUE] = place, end, entry, value
    return count


def cut_steps(graph: Graph, layer: Array, cell: Array, limits: Limits) -> tuple[Array, Array]:
    """The rows by place, and the table of steps."""
    n, ranks = len(graph.stage), min(int(graph.log_lanes.max(initial=0)), limits.log_slots) + 2
    ends = np.zeros(len(cell) * ranks, np.int32)
    heads = np.empty_like(graph.heads)
    _sort(graph, layer, ranks, ends, heads)
    # There is room for the most steps that there can be; pages that stay untouched cost nothing.
    steps = np.empty((2 * n - len(heads), STEP_FIELDS), np.int32)
    rows = np.empty(n, np.int32)
    steps = steps[: _cut_steps(graph, heads, ends, ranks, limits.log_slots, rows, steps)].copy()
    steps[:, CELL] = cell[steps[:, LAYER]]
    return rows, steps


def cut_tiles(rows: Array, steps: Array, limits: Limits) -> Cut:
    tiles = np.zeros((len(steps) + 1, TILE_FIELDS), np.int64)
    return Cut(rows, steps, tiles[: _cut_tiles(steps, limits, tiles) + 1].copy())
