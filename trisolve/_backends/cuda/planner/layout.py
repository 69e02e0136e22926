"""The layout of a GPU plan, as ``planned.cu`` reads it: tiles, each a sequence of steps.

A row's *place* is its position in plan order. A *tile* is a range of places that one block solves,
so a dependency is in shared memory exactly when its place is in that range. A *step* is one pass
of a warp over consecutive places, and a tile's warps take its steps in turn. There are three kinds:

- ``SOLVE`` solves rows that are independent of each other, with a power of two of lanes for each.
- ``CHAIN`` solves rows that depend on each other, one to a lane. Such an entry is a *link*.
- ``SUM`` adds up the other entries of a chain's rows. These steps come just before their ``CHAIN``,
  and cover the same places.

A step's header is ``first | (rows - 1) << 10 | log2(lanes) << 15 | kind << 18 | extra << 20``,
where ``first`` is its first row. ``extra`` is a chain's first link. For another step it is the
first row of the layer before its own: a hint of what is solved last. All count from the tile's.

A *shallow* plan has its rows in the order of their levels, with the same lanes for each. It is laid
out as one tile with no steps and no slots, of which each block takes as many rows as fill it.

Nothing is padded: entries lie row after row, as in CSR.
"""

from typing import NamedTuple

import numpy as np

from ...._types import Array, HostArray

WARP = 32
THREADS = 512  # In a block.
WARPS = THREADS // WARP
BATCH = 4  # Entries that a lane loads and polls at once.
CACHE_LINE = 128
# The right-hand sides that a block takes at a time, with lanes across them. They are columns of b,
# or of the items of a batch. More than BLOCK_COLUMNS are for triangles too narrow to fill a warp.
GROUP_COLUMNS = 1, 2, 4, 8, 16
BLOCK_COLUMNS = 8

# What a tile can hold. In complex128 that is just under the 48 KiB of shared memory of any GPU.
TILE_VALUES = 1024  # Rows times columns.
CHAINED_TILE_ROWS = TILE_VALUES // 2
TILE_STEPS = 256
TILE_LINKS = 640
TILE_ENTRIES = 2**30  # In one step. A tile has under twice as many, so offsets in it have 32 bits.

SOLVE, SUM, CHAIN = range(3)
PLACE, STEP, ENTRY, VALUE, TILE_FIELDS = range(5)


# A chain's sums share half of a block's lanes, so that they all run at once, beside the chain.
SUM_LANES = WARP * WARPS // 2
ONE_BATCH = BATCH * SUM_LANES // WARP  # The entries that a row of the longest chain takes at once.

SHALLOW_LEVELS = 64  # With more, most of the threads that a shallow plan keeps resident would poll.
LONGEST_RUN = 128
MOST_IN_TABLE = 255
IN_CHAIN = 7  # The last rank in a layer.
ROW_BITS = 29  # A GPU plans up to 2^ROW_BITS rows itself, so that an entry's sort key fits a word.

# The columns of the table of steps. A SUM counts its rows' links, and its CHAIN the rounds. A step
# has rows of the runs from FIRST_RUN to LAST_RUN. LAYER counts stages within a CELL.
KIND, HEIGHT, LOG_LANES, BATCHES, LINKS, ROUNDS, FIRST_RUN, LAST_RUN, LAYER, CELL = range(10)
STEP_FIELDS = 10


class Order(NamedTuple):
    """The rows in plan order, where the graph lies. Only a GPU's passes keep the last two."""

    rows: Array  # By place.
    places: Array | None = None  # By row.
    # By place, and one more: in the low 32 bits, the entries off the diagonal of all earlier rows.
    sums: Array | None = None


class Cut(NamedTuple):
    order: Order | None  # A shallow one is sorted by level only when it is laid out.
    steps: HostArray  # With STEP_FIELDS columns.
    tiles: HostArray  # Each one's first PLACE and STEP; then the ends of both.
    log_lanes: int = 0  # Of every row, if it is shallow.

    @classmethod
    def shallow(cls, n: int, log_lanes: int) -> "Cut":
        tiles = np.array([[0, 0], [n, 0]], np.int32)
        return cls(None, np.empty((0, STEP_FIELDS), np.int32), tiles, log_lanes)

    @property
    def n(self) -> int:
        return int(self.tiles[-1, PLACE])

    @property
    def is_shallow(self) -> bool:
        return self.n > 0 and len(self.steps) == 0

    @property
    def has_long_rows(self) -> bool:
        """Whether a row of some step has more entries than ``ONE_BATCH``, links aside."""
        return bool((BATCH * self.steps[:, BATCHES] << self.steps[:, LOG_LANES] > ONE_BATCH).any())


class Runs(NamedTuple):
    """The rows in plan order, as ``runs.py`` describes them to the host. All are by run."""

    rows: HostArray
    gap: HostArray  # The stages since the run before it; ``MOST_IN_TABLE`` in a new cell.
    log_lanes: HostArray
    batches: HostArray  # Of each row, up to ``MOST_IN_TABLE``.
    links: HostArray  # Not zero for a row that continues a chain. It ends with one more zero.
    back: HostArray  # How many runs back it needs one of another cell; or zero.

    @classmethod
    def of(cls, n: int, firsts: HostArray, gap: HostArray, *rest: HostArray) -> "Runs":
        """From the lowest byte of each run's first place, and the other fields by run."""
        log_lanes, batches, links, back = map(np.ascontiguousarray, rest)
        rows = np.diff(firsts, append=np.uint8(n % 256))  # No run is longer than a byte can tell.
        return cls(rows, gap.copy(), log_lanes, batches, np.append(links, np.uint8(0)), back)


class Arrays(NamedTuple):
    """The pattern's part of a plan, under the names of the kernel's parameters.

    The values come as one more array: for each tile its entries and then its links, row by row
    and farthest first; and after the last tile the diagonal, by place.
    """

    tiles: Array  # int64: each tile's first PLACE, STEP, ENTRY and VALUE; then all four's ends.
    steps: Array  # uint32 headers.
    rows: Array  # int32: the matrix's rows, tile by tile and ascending; by place if shallow.
    slots: Array  # uint16, for each of those: its place, counted from the tile's first.
    ends: Array  # int32, by place: where the row's entries end, counted from the tile's first.
    links: Array  # uint32, by place: bit r is a link to its chain's row r. Empty if none has.
    places: Array  # int32, by entry: the place that it waits for.
