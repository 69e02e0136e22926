"""Writing the CPU plan: each tile as a sequence of slices, and then the word ``END``.

A plan is two streams that the solve reads once, front to back. Rows and columns in ``code`` count
from their tile's base, so they usually fit 16 bits. A slice starts with ``length << 4 | kind``:

===========  ===================================================  ============================
kind         code after the header                                values
===========  ===================================================  ============================
``SHORT``    the row, ``length`` columns                          alike, then the diagonal
``LONG``     the row, a count of runs, the first column of each,  WIDTH for each run, one for
             ``length`` columns                                   each column, the diagonal
``PACK``     WIDTH rows, then ``length`` times WIDTH columns      alike, then WIDTH diagonals
``STENCIL``  WIDTH rows whose entries lie equally far from their  as ``PACK``
             diagonals, and the ``length`` columns of the first
``SPREAD``   as ``PACK``, with columns so far apart that x is     as ``PACK``
             prefetched
``STRIP``    a stencil of consecutive rows: the first row and     as ``PACK``
             its columns
``CHAIN``    the first of ``length`` consecutive rows that need   for each row, its entry and
             only the row before, and its column                  its diagonal
``NODE``     the first of a few consecutive rows, their number,   column by column, ending with
             and the ``length`` columns that they all have        the triangle among the rows
===========  ===================================================  ============================

The rows of a pack are independent. A shorter row is padded with its own index, and a pack of fewer
rows repeats its last. A run is WIDTH consecutive columns. A row's columns go from the farthest to
the nearest, which is the last to be solved. ``LONG`` has more than WIDTH columns outside its runs,
since its first gather reads WIDTH of them even if it masks some, and the nearest stays apart.
"""

import numpy as np

from ..._types import Array
from .intrinsics import keep_loops_rolled, keep_loops_scalar, prefetch, word
from .jit import helper, kernel
from .lanes import WIDTH
from .ordering import off_diagonal
from .tiles import BASE, CODE, LONG_ROW, ROWS, VALUES

SHORT, LONG, PACK, STENCIL, SPREAD, STRIP, CHAIN, NODE, END = range(9)
KIND_BITS = 4
CODE_PER_ENTRY = 2  # No slice takes more words than this for each stored entry.
LONGEST_PACKED = 64  # Longer rows gain more from runs than from being packed.
NODE_ROWS = WIDTH // 2  # The most. Each needs what the one before it does, and that row.
FEWEST_RUNS = 3  # Fewer do not pay for the branches of their loop.
SHORTEST_CHAIN, LONGEST_CHAIN = 8, 2048  # The header of the longest fits 16 bits.
ROWS_AHEAD = 32  # The rows of a level lie too far apart for the processor's own prefetcher.
FAR_APART = 1 << 15  # A pack's columns at such distances span more than the second-level cache.


@helper
def kind_at(code: Array, at: int) -> int:
    return word(code, at) & (1 << KIND_BITS) - 1


@helper
def length_at(code: Array, at: int) -> int:
    return word(code, at) >> KIND_BITS


@helper
def is_run(indices: Array, low: int, left: int) -> bool:
    # The nearest column stays out of runs: a vector load of a value just stored would stall.
    return left > WIDTH and word(indices, low + WIDTH - 1) - word(indices, low) == WIDTH - 1


@helper
def _packed_rows(indptr: Array, order: Array, stage: Array, place: int, stop: int) -> int:
    """How many rows from order[place] on make a pack, of which at most a quarter is padding."""
    first, rows, stored = word(order, place), 0, 0
    own, longest = word(stage, first), word(indptr, first + 1) - word(indptr, first)
    if longest - 1 > LONGEST_PACKED:
        return 0
    while rows < min(WIDTH, stop - place) and word(stage, word(order, place + rows)) == own:
        row = word(order, place + rows)
        rows, stored = rows + 1, stored + word(indptr, row + 1) - word(indptr, row)
    return rows if 4 * stored >= 3 * WIDTH * longest else 0


@helper
def _chained_rows(
    indptr: Array, indices: Array, lower: bool, order: Array, place: int, stop: int
) -> int:
    """How many rows from order[place] on make a chain."""
    row, step, rows = word(order, place), 1 if lower else -1, 0
    while rows < min(LONGEST_CHAIN, stop - place) and word(order, place + rows) == row:
        begin, end = off_diagonal(indptr, row, lower)
        if end - begin != 1 or word(indices, begin) != row - step:
            break
        row, rows = row + step, rows + 1
    return rows if rows >= SHORTEST_CHAIN else 0


@helper
def _node_rows(
    indptr: Array, indices: Array, lower: bool, order: Array, place: int, stop: int
) -> int:
    """How many rows from order[place] on make a node.

    Its solve loads up to three values past its own, so the plan's last rows are in none.
    """
    row, step, rows = word(order, place), 1 if lower else -1, 1
    length = word(indptr, row + 1) - word(indptr, row)
    while length > 1 and rows < min(NODE_ROWS, stop - place, order.size - NODE_ROWS - place):
        if word(order, place + rows) != row + step:
            break
        begin, end = off_diagonal(indptr, row + step, lower)
        if end - begin != length:
            break
        before, differ = word(indptr, row), 0
        for j in range(length):
            differ |= word(indices, begin + j) ^ word(indices, before + j)
        if differ:
            break
        row, rows, length = row + step, rows + 1, length + 1
    return rows


@helper
def _write_lane(
    indptr: Array,
    indices: Array,
    lower: bool,
    row: int,
    length: int,
    base: int,
    code: Array,
    at: int,
) -> None:
    begin, end = off_diagonal(indptr, row, lower)
    code[np.uint64(at)] = row - base
    for j in range(length):
        column = word(indices, begin + j if lower else end - 1 - j) if j < end - begin else row
        code[np.uint64(at + (j + 1) * WIDTH)] = column - base


@helper
def _is_stencil(code: Array, rows: int, length: int) -> bool:
    """For a pack. Its first row is its longest, so one with padding is no stencil."""
    for columns in range(rows + WIDTH, rows + (length + 1) * WIDTH, WIDTH):
        distance, differ = word(code, columns) - word(code, rows), 0
        for lane in range(1, WIDTH):
            differ |= word(code, columns + lane) - word(code, rows + lane) - distance
        if differ:
            return False
    return True


@helper
def _close_pack(code: Array, at: int, length: int) -> int:
    """Write the header of the pack at ``at``, and return where it ends."""
    middle, far = at + 1 + (length + 1) // 2 * WIDTH, 0
    for lane in range(middle + 1, middle + WIDTH):
        far += abs(word(code, lane) - word(code, lane - 1)) > FAR_APART
    code[at] = length << KIND_BITS | (SPREAD if 2 * far >= WIDTH else PACK)
    return at + 1 + (length + 1) * WIDTH


@helper
def _close_stencil(code: Array, at: int, length: int, lower: bool) -> int:
    """As ``_close_pack``, and drop the words that a stencil or a strip does not need."""
    step, is_strip = 1 if lower else -1, True
    for lane in range(at + 1, at + WIDTH):
        is_strip &= word(code, lane + 1) == word(code, lane) + step
    kept, first = (1, 0 if lower else WIDTH - 1) if is_strip else (WIDTH, 0)
    code[at] = length << KIND_BITS | (STRIP if is_strip else STENCIL)
    code[at + 1] = word(code, at + 1 + first)
    for j in range(length):
        code[np.uint64(at + 1 + kept + j)] = word(code, at + 1 + (j + 1) * WIDTH + first)
    return at + 1 + kept + length


@helper
def _write_row(
    indptr: Array, indices: Array, lower: bool, row: int, rows: int, base: int, code: Array, at: int
) -> int:
    """Write a row, or the node of so many ``rows`` that it begins."""
    begin, end = off_diagonal(indptr, row, lower)
    header, length = at, end - begin
    kind = NODE if rows > 1 else LONG if length >= LONG_ROW else SHORT
    most = (length - 1) // WIDTH - 1 if kind == LONG else 0  # The most runs.
    code[at + 1] = row - base
    at, runs = at + 2 + (kind != SHORT), 0
    for loose in range(most < FEWEST_RUNS, 2):  # A pass for the runs, and one for what is left.
        if loose:
            at, most = (at, runs) if runs >= FEWEST_RUNS else (at - runs, 0)
        j = runs = 0
        while j < length:
            entry = begin + j if lower else end - 1 - j
            low = entry if lower else entry + 1 - WIDTH
            in_run = runs < most and is_run(indices, low, length - j)
            if in_run != loose:
                code[np.uint64(at)] = word(indices, low if in_run else entry) - base
                at += 1
            j, runs = j + (WIDTH if in_run else 1), runs + in_run
    code[header] = (length - runs * WIDTH) << KIND_BITS | kind
    if kind != SHORT:
        code[header + 2] = runs if kind == LONG else rows
    return at


@kernel
def encode(
    indptr: Array,
    indices: Array,
    lower: bool,
    order: Array,
    stage: Array,
    tiles: Array,
    code: Array,
) -> None:
    """Write ``code`` for rows sorted by stage and then longest first, and each tile's offsets."""
    keep_loops_scalar()
    keep_loops_rolled()
    place = at = values = fetched = 0
    for tile in range(len(tiles) - 1):
        base, stop = tiles[tile, BASE], place + tiles[tile, ROWS]
        while place < stop:
            while fetched < min(place + ROWS_AHEAD, order.size - ROWS_AHEAD):
                prefetch(indptr, word(order, fetched + ROWS_AHEAD))
                prefetch(stage, word(order, fetched + ROWS_AHEAD))
                prefetch(indices, word(indptr, word(order, fetched)))
                fetched += 1
            row = word(order, place)
            length = word(indptr, row + 1) - word(indptr, row) - 1
            packed = _packed_rows(indptr, order, stage, place, stop)
            rows = packed or _chained_rows(indptr, indices, lower, order, place, stop)
            if packed:
                for lane in range(WIDTH):
                    row = word(order, place + min(lane, packed - 1))
                    _write_lane(indptr, indices, lower, row, length, base, code, at + 1 + lane)
                if _is_stencil(code, at + 1, length):
                    at = _close_stencil(code, at, length, lower)
                else:
                    at = _close_pack(code, at, length)
            elif rows:
                code[at], code[at + 1] = rows << KIND_BITS | CHAIN, row - base
                code[at + 2] = row - base - (1 if lower else -1)
                at += 3
            else:
                rows = _node_rows(indptr, indices, lower, order, place, stop)
                at = _write_row(indptr, indices, lower, row, rows, base, code, at)
                values += rows * (rows - 1) // 2
            place += rows
            values += (length + 1) * (WIDTH if packed else rows)
        code[at], at = END, at + 1
        tiles[tile + 1, CODE], tiles[tile + 1, VALUES] = at, values
