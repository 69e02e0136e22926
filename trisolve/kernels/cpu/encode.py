"""Writing the CPU plan: tiles of consecutive rows, each a sequence of slices.

A plan is two streams that the solve reads once, front to back. Rows and columns in ``code`` count
from their tile's base, so they usually fit 16 bits. A slice starts with ``length << 2 | kind``:

==========  ===================================================  ============================
kind        code after the header                                values
==========  ===================================================  ============================
``PACK``    WIDTH rows, then ``length`` times WIDTH columns      alike, then WIDTH diagonals
``SPREAD``  as ``PACK``, with columns so far apart that x is     as ``PACK``
            prefetched
``SHORT``   the row, ``length`` columns                          alike, then the diagonal
``LONG``    the row, a count of runs, the first column of each,  WIDTH for each run, one for
            ``length`` columns                                   each column, the diagonal
==========  ===================================================  ============================

The rows of a pack are independent. A shorter row is padded with its own index, and a pack of fewer
rows repeats its last. A run is WIDTH consecutive columns. A row's columns go from the farthest to
the nearest, which is the last to be solved.
"""

from .intrinsics import word
from .jit import Array, helper, kernel
from .lanes import WIDTH
from .ordering import off_diagonal

SHORT, LONG, PACK, SPREAD = range(4)
FIRST, ROWS, BASE, CODE, VALUES, TILE_FIELDS = range(6)  # The columns of the table of tiles.

# A tile ends once its levels are wide enough to hide the latency of x[i - 1] -> x[i], or else when
# its part of b and x would outgrow the second-level cache.
MIN_TILE, MAX_TILE, WIDE_LEVEL = 2048, 16384, 32
LONG_ROW = 12  # From here on a row alone fills a vector.
LONGEST_PACKED = 32  # Longer rows gain more from runs than from being packed.
CODE_PER_ENTRY = 2  # No slice takes more words than this for each stored entry.
FAR_APART = 1 << 15  # A pack's columns at such distances span more than the second-level cache.


@kernel
def cut_tiles(indptr: Array, indices: Array, lower: bool, stage: Array, tiles: Array) -> int:
    """Cut the tiles, and return their number.

    stage[row] becomes the row's level within its tile, counted on from the tile before.
    """
    n = stage.size
    count = size = floor = top = 0
    base = n
    for step in range(n):
        row = step if lower else n - 1 - step
        begin, end = off_diagonal(indptr, row, lower)
        level = floor
        for at in range(begin, end):
            above = word(stage, word(indices, at)) + 1
            level = above if above > level else level
        stage[row] = level
        top = level + 1 if level >= top else top
        leftmost = word(indices, word(indptr, row))
        base = leftmost if leftmost < base else base
        size += 1
        wide = size >= MIN_TILE and size >= WIDE_LEVEL * (top - floor)
        if wide or size == MAX_TILE or step == n - 1:
            tiles[count, FIRST] = row + 1 - size if lower else row
            tiles[count, ROWS] = size
            tiles[count, BASE] = base
            count, size, floor, base = count + 1, 0, top, n
    return count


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
    place = at = values = 0
    for tile in range(tiles.shape[0] - 1):
        base, stop = tiles[tile, BASE], place + tiles[tile, ROWS]
        while place < stop:
            row = word(order, place)
            begin, end = off_diagonal(indptr, row, lower)
            length = end - begin
            rows = stored = 0
            while (
                rows < WIDTH
                and place + rows < stop
                and length <= LONGEST_PACKED
                and word(stage, word(order, place + rows)) == word(stage, row)
            ):
                other = word(order, place + rows)
                stored += word(indptr, other + 1) - word(indptr, other)
                rows += 1
            if 4 * stored >= 3 * WIDTH * (length + 1):  # At most a quarter of a pack is padding.
                for lane in range(WIDTH):
                    row = word(order, place + (lane if lane < rows else rows - 1))
                    begin, end = off_diagonal(indptr, row, lower)
                    code[at + 1 + lane] = row - base
                    for j in range(length):
                        entry = begin + j if lower else end - 1 - j
                        column = word(indices, entry) if j < end - begin else row
                        code[at + 1 + (j + 1) * WIDTH + lane] = column - base
                middle = at + 1 + (length + 1) // 2 * WIDTH
                code[at] = length << 2 | (SPREAD if _is_spread(code, middle) else PACK)
                place += rows
                at += 1 + (length + 1) * WIDTH
                values += (length + 1) * WIDTH
                continue
            header = at
            code[at + 1] = row - base
            at += 2 + (length >= LONG_ROW)
            # Two passes over the row: the first writes its runs, the second what is left.
            runs = 0
            for loose in range(2):
                j = 0
                while j < length:
                    entry = begin + j if lower else end - 1 - j
                    low = entry if lower else entry + 1 - WIDTH
                    is_run = length >= LONG_ROW and _is_run(indices, low, length - j)
                    if is_run != loose:
                        code[at] = word(indices, low if is_run else entry) - base
                        at += 1
                        runs += is_run
                    j += WIDTH if is_run else 1
            code[header] = (length - runs * WIDTH) << 2 | (LONG if length >= LONG_ROW else SHORT)
            if length >= LONG_ROW:
                code[header + 2] = runs
            place += 1
            values += length + 1
        tiles[tile + 1, CODE] = at
        tiles[tile + 1, VALUES] = values


@helper
def _is_spread(code: Array, first: int) -> bool:
    far = 0
    for at in range(first + 1, first + WIDTH):
        far += abs(word(code, at) - word(code, at - 1)) > FAR_APART
    return 2 * far >= WIDTH


@helper
def _is_run(indices: Array, low: int, left: int) -> bool:
    # The nearest column stays out of runs: a vector load of a value just stored would stall.
    return left > WIDTH and word(indices, low + WIDTH - 1) - word(indices, low) == WIDTH - 1


@kernel
def find_sources(
    indptr: Array, indices: Array, lower: bool, tiles: Array, code: Array, sources: Array
) -> None:
    """The offset of each value, in the order that ``code`` reads them. Padding is left as it is."""
    at = out = 0
    for tile in range(tiles.shape[0] - 1):
        while at < tiles[tile + 1, CODE]:
            kind, length = word(code, at) & 3, word(code, at) >> 2
            lanes = WIDTH if kind >= PACK else 1
            runs = word(code, at + 2) if kind == LONG else 0
            loose = out + runs * WIDTH
            for lane in range(lanes):
                begin, end = off_diagonal(
                    indptr, tiles[tile, BASE] + word(code, at + 1 + lane), lower
                )
                sources[loose + length * lanes + lane] = end if lower else begin - 1
                j, to = 0, loose + lane
                while j < end - begin:
                    entry = begin + j if lower else end - 1 - j
                    low = entry if lower else entry + 1 - WIDTH
                    if out < loose and _is_run(indices, low, end - begin - j):
                        for i in range(WIDTH):
                            sources[out + i] = low + i
                        out += WIDTH
                        j += WIDTH
                    else:
                        sources[to] = entry
                        to += lanes
                        j += 1
            at += 1 + (length + 1) * lanes + runs + (kind == LONG)
            out = loose + (length + 1) * lanes
