"""Cutting rows into the CPU's tiles, and timing the graph of those tiles.

Time counts entries. With threads to spare, a tile starts when the last that it needs has finished.
A table has a line for each tile, and one more for where their parts of the plan end.
"""

import numpy as np

from ..._types import Array
from .intrinsics import keep_loops_rolled, keep_loops_scalar, word
from .jit import kernel
from .lanes import WIDTH
from .ordering import off_diagonal

# The columns of the table. A base is a tile's least row or column; the last three are offsets.
ROWS, BASE, START, FINISH, CODE, VALUES, LINES, TILE_FIELDS = range(8)

# A tile ends once its levels are wide enough to hide the latency of x[i - 1] -> x[i], or else when
# its part of b and x would outgrow the second-level cache.
MIN_TILE, MAX_TILE, WIDE_LEVEL = 2048, 16384, 32
LONG_ROW = WIDTH + 1  # The least that fills a vector without its nearest entry; see ``encode``.
# A tile is of nodes if this share of its entries is in rows that seem to repeat so many columns of
# the row before, as the unknowns of one mesh node do. Its rows then keep their order.
NODE_SHARE, NODE_COLUMNS = 0.35, 16
HEAVY_TILE = 8000  # The entries of such rows that make a tile.
TILE_COST = 500  # To take a ticket, and to start on cold streams.
NEAR = 512  # The rows of the smallest branch that is worth a tile.
LINE_BITS = 3  # A cache line holds 2^3 rows of float64.


def most_tiles(rows: int, entries: int, cells: int, least: int) -> int:
    return rows // min(least, MIN_TILE) + entries // HEAVY_TILE + cells


@kernel
def find_gaps(indptr: Array, indices: Array, lower: bool, gaps: Array) -> None:
    """gaps[t] = whether no entry ``NEAR`` the diagonal joins the first t + 1 rows to the others.

    Rows count in dependency order. There are gaps between the subtrees of a factor, for example.
    """
    keep_loops_scalar()
    keep_loops_rolled()
    n = earliest = gaps.size
    for turn in range(n - 1, -1, -1):
        gaps[np.uint64(turn)] = earliest > turn
        row = turn if lower else n - 1 - turn
        begin, end = off_diagonal(indptr, row, lower)
        near, far = 0, end - begin  # Counted from the diagonal, the entries up to `near` are near.
        while near < far:
            nth = (near + far) >> 1
            distance = abs(row - word(indices, end - 1 - nth if lower else begin + nth))
            if distance > NEAR:
                far = nth
            else:
                near, earliest = nth + 1, min(earliest, turn - distance)


@kernel
def cut_tiles(
    indptr: Array,
    indices: Array,
    lower: bool,
    order: Array,
    ends: Array,
    gaps: Array,
    least: int,
    stage: Array,
    finish: Array,
    tiles: Array,
) -> int:
    """Cut rows in a dependency ``order`` into tiles, and return their number.

    A tile ends at each of ``ends``, and elsewhere only if it has ``least`` rows. If there are
    ``gaps``, it ends sooner at one, and later elsewhere. stage[row] becomes the row's level within
    its tile, or in a tile of nodes its place, counted on from the tile before. ``finish`` starts as
    zeros, and gets the time at which the tile of each stage has finished.
    """
    keep_loops_scalar()
    keep_loops_rolled()
    n = base = stage.size
    count = cell = size = work = shared = length = floor = top = start = 0
    for place in range(n):
        row = word(order, place)
        begin, end = off_diagonal(indptr, row, lower)
        level = floor
        for at in range(begin, end):
            needed = word(stage, word(indices, at))
            level, start = max(level, needed + 1), max(start, word(finish, needed))
        stage[np.uint64(row)], top = level, max(top, level + 1)
        base = min(base, word(indices, word(indptr, row)))
        if end - begin == length + 1 > NODE_COLUMNS and abs(row - word(order, place - 1)) == 1:
            last = word(indptr, word(order, place - 1))
            is_alike = word(indices, begin) == word(indices, last)
            shared += length * (is_alike & (word(indices, end - 1) == word(indices, last + length)))
        size, work, length = size + 1, work + end - begin + 1, end - begin
        enough = max(least, WIDE_LEVEL * (top - floor))
        full = size >= enough
        if gaps.size and gaps[np.uint64(place)]:
            full |= work >= max(HEAVY_TILE, LONG_ROW * size) or 4 * size >= 3 * MAX_TILE
        elif gaps.size:
            full = 2 * size >= 3 * enough
        if full or size == MAX_TILE or place + 1 == word(ends, cell):
            cell += place + 1 == word(ends, cell)
            tiles[count, ROWS], tiles[count, BASE] = size, base
            tiles[count, START], tiles[count, FINISH] = start, start + work + TILE_COST
            if shared > NODE_SHARE * work:
                top = floor + size
                for nth in range(size):
                    stage[np.uint64(word(order, place - nth))] = top - 1 - nth
            for level in range(floor, top):
                finish[np.uint64(level)] = start + work + TILE_COST
            count, size, work, shared, floor, start, base = count + 1, 0, 0, 0, top, 0, n
    return count


@kernel
def list_lines(order: Array, tiles: Array, listed: Array, lines: Array) -> None:
    """For each tile, the rows of ``order`` that first touch a cache line of b and x.

    ``listed`` has a -1 for each line.
    """
    keep_loops_scalar()
    keep_loops_rolled()
    place = count = 0
    for tile in range(len(tiles) - 1):
        for _ in range(tiles[tile, ROWS]):
            row = word(order, place)
            lines[np.uint64(count)] = row
            count += word(listed, row >> LINE_BITS) != tile
            listed[np.uint64(row >> LINE_BITS)], place = tile, place + 1
        tiles[tile + 1, LINES] = count
