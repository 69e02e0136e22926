"""Writing the GPU plan: tiles, each a sequence of slices.

A row's *place* is its position in plan order. A tile is a range of places that one block solves, so
a dependency is in shared memory exactly when its place is in that range. A slice is up to
``WARP / lanes`` rows of one level, and so independent. Its header is two uint32:

- where its entries end, counted from the tile's first;
- ``first row within the tile | rows << 16 | log2(lanes) << 24``.

The rows of a slice take turns, ``lanes`` entries each, so that a warp's loads coalesce. A row's
entries go from the farthest to the nearest; a shorter row is padded with place -1 and value 0.
Diagonals are kept apart, by place.
"""

from ...kernels.cpu.emit import word
from ...kernels.cpu.jit import Array, helper, kernel
from ...kernels.cpu.ordering import off_diagonal

WARP = 32
THREADS = 512  # In a block; also the most rows in a tile.
BATCH = 4  # Entries that a lane loads and polls at once.
PLACE, SLICE, ENTRY, TILE_FIELDS = range(4)  # The columns of the table of tiles.

# One block streams a tile alone, so a tile of long rows ends early; but each warp should get a row.
TILE_ENTRIES, MIN_TILE_ROWS = 8192, THREADS // WARP
MAX_TILE_ENTRIES = 2**30  # With one more row and the padding, offsets still fit 32 bits.


@kernel
def find_levels(indptr: Array, indices: Array, lower: bool, levels: Array) -> None:
    """levels[row] = the length of the longest chain of dependencies that ends in the row."""
    n = levels.size
    for step in range(n):
        row = step if lower else n - 1 - step
        begin, end = off_diagonal(indptr, row, lower)
        level = 0
        for at in range(begin, end):
            level = max(level, word(levels, word(indices, at)) + 1)
        levels[row] = level


@kernel
def assign_tiles(indptr: Array, order: Array, tile_of: Array) -> None:
    """Cut a dependency order into tiles."""
    tile = rows = entries = 0
    for place in range(order.size):
        row = word(order, place)
        length = word(indptr, row + 1) - word(indptr, row)
        limit = TILE_ENTRIES if rows >= MIN_TILE_ROWS else MAX_TILE_ENTRIES
        if rows == THREADS or (rows > 0 and entries + length > limit):
            tile, rows, entries = tile + 1, 0, 0
        tile_of[row] = tile
        rows, entries = rows + 1, entries + length


@helper
def _is_tight(rows: int, padded_length: int, stored: int) -> bool:
    """Whether padding leaves a slice within 1.3 times its entries, diagonals included."""
    return 10 * rows * (padded_length + 1) <= 13 * stored


@helper
def _rounded_up(length: int, log_lanes: int) -> int:
    return -(-length >> log_lanes) << log_lanes


@kernel
def cut_slices(
    indptr: Array, rows: Array, levels: Array, tile_of: Array, tiles: Array, slices: Array
) -> None:
    """Write the headers, for rows sorted by tile, by level and then longest first."""
    place = count = entries = 0
    while place < rows.size:
        row = word(rows, place)
        tile, stored = word(tile_of, row), word(indptr, row + 1) - word(indptr, row)
        log_lanes = 0
        while (
            BATCH << log_lanes < stored - 1
            and 1 << log_lanes < WARP
            and _is_tight(1, _rounded_up(stored - 1, log_lanes + 1), stored)
        ):
            log_lanes += 1
        length, height = _rounded_up(stored - 1, log_lanes), 1
        while height < WARP >> log_lanes and place + height < rows.size:
            other = word(rows, place + height)
            more = stored + word(indptr, other + 1) - word(indptr, other)
            alike = word(tile_of, other) == tile and word(levels, other) == word(levels, row)
            if not (alike and _is_tight(height + 1, length, more)):
                break
            height, stored = height + 1, more
        entries += height * length
        slices[count, 0] = entries - tiles[tile, ENTRY]
        slices[count, 1] = (place - tiles[tile, PLACE]) | height << 16 | log_lanes << 24
        place, count = place + height, count + 1
        tiles[tile + 1, PLACE] = place
        tiles[tile + 1, SLICE] = count
        tiles[tile + 1, ENTRY] = entries


@kernel
def lay_out(
    indptr: Array,
    source: Array,
    lower: bool,
    rows: Array,
    tiles: Array,
    slices: Array,
    result: Array,
) -> None:
    """Copy one item for each off-diagonal entry from CSR order into ``result``, full of padding."""
    for tile in range(tiles.shape[0] - 1):
        origin = tiles[tile, ENTRY]
        for index in range(tiles[tile, SLICE], tiles[tile + 1, SLICE]):
            shape = word(slices, 2 * index + 1)
            first, height, log_lanes = shape & 0xFFFF, shape >> 16 & 0xFF, shape >> 24
            for member in range(height):
                row = word(rows, tiles[tile, PLACE] + first + member)
                begin, end = off_diagonal(indptr, row, lower)
                for nth in range(end - begin):
                    turn = (nth >> log_lanes) * height + member
                    to = origin + (turn << log_lanes) + (nth & ((1 << log_lanes) - 1))
                    result[to] = source[begin + nth if lower else end - 1 - nth]
            origin = tiles[tile, ENTRY] + word(slices, 2 * index)
