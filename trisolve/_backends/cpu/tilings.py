"""The ways to group a triangle's rows into the CPU's tiles, and the choice among them.

The choice depends on the sparsity alone, never on the machine or on ``threads``: another tiling
may add up a row in another order.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._data.sparsity import Sparsity
from ..._types import HostArray
from ...kernels.cpu.ordering import dependency_order, grouped_by, levels_of
from ...kernels.cpu.tiles import (
    FINISH,
    LINE_BITS,
    MAX_TILE,
    MIN_TILE,
    ROWS,
    START,
    TILE_FIELDS,
    WIDE_LEVEL,
    cut_tiles,
    find_gaps,
    most_tiles,
)
from ..boxes import best_sides, box_counts, boxes_of, cross_section, find_space, find_strides
from .threads import stop_if_abandoned, threads_that_pay

BOX_ROWS = 8192
FEWEST_PLANES = 16  # A thinner grid is better cut as a plane one.
BAND_DEPTH, BAND_WIDTH = 192, 16  # Its levels, and the rows in each.
LEVEL_BLOCKS = 16
AMPLE = 4  # The parallelism at which the search ends.
BETTER = 1.5  # A tiling that scatters its rows more must shorten the critical path so many times.
_NO_GAPS = np.empty(0, bool)


class Cells(NamedTuple):
    """Groups of rows, from which tiles are cut; see ``cut_tiles``."""

    order: HostArray
    ends: HostArray
    gaps: HostArray
    least: int

    def reversed(self) -> "Cells":
        """The same groups from last to first, which is an order for the transpose."""
        ends = len(self.order) - np.append(self.ends[-2::-1], 0)
        gaps = np.append(self.gaps[-2::-1], self.gaps[-1:])  # Each lies after its row.
        return Cells(self.order[::-1].copy(), ends, gaps, self.least)


def _grouped(sparsity: Sparsity, cell: HostArray, least: int = MAX_TILE) -> Cells:
    """The rows grouped by ``cell``, a number that never falls along a dependency."""
    order, ends = grouped_by(dependency_order(sparsity.n, sparsity.lower), cell)
    return Cells(order, ends[np.diff(ends, prepend=0) > 0], _NO_GAPS, least)


def runs(sparsity: Sparsity, at_gaps: bool) -> Cells:
    """Consecutive rows, which stream b and x best."""
    n, gaps = sparsity.n, _NO_GAPS
    if at_gaps:
        find_gaps(*sparsity.csr, gaps := np.empty(n, bool))
    return Cells(dependency_order(n, sparsity.lower), np.full(1, n), gaps, MIN_TILE)


def boxes(sparsity: Sparsity, level: HostArray, runs: HostArray) -> Cells | None:
    """The boxes of ``_backends/boxes.py``, for a grid in three dimensions."""
    if len(strides := find_strides(sparsity)) < 2:
        return None
    space = find_space(sparsity, strides, level)
    if space.extents[2] < FEWEST_PLANES:
        return None
    middle, points = cross_section(space)
    most_points, volume = (max(rows * points // len(middle), 1) for rows in (WIDE_LEVEL, BOX_ROWS))
    sides = best_sides(space, most_points, volume)
    if (size := math.prod(counts := box_counts(space, sides))) > sparsity.n:
        return None
    box = boxes_of(space, sides)
    if np.count_nonzero(box[1:] != box[:-1]) > sparsity.n >> LINE_BITS:
        return None  # It is a mesh. Its boxes would share the cache lines of b and x.
    # A lone thread then goes along the lines of a grid, as the matrix does.
    turn = np.arange(size, dtype=np.int32).reshape(counts[::-1]).T.ravel()
    return _grouped(sparsity, turn[box])


def _bounds(keys: HostArray, firsts: HostArray) -> tuple[HostArray, HostArray]:
    return np.minimum.reduceat(keys, firsts), np.maximum.reduceat(keys, firsts) + 1


def _blocks(runs: HostArray, rows: int) -> tuple[HostArray, HostArray]:
    """Where blocks of so many rows begin, and which of them are whole runs instead.

    Those are the runs that do not stand in a line of three, each waiting for the one before.
    """
    waits = np.r_[False, runs[1:-1, START] == runs[:-2, FINISH], False]
    lined = np.convolve(waits[:-1] & waits[1:], np.ones(3))[1:-1] > 0
    ends = np.cumsum(runs[:-1, ROWS])
    firsts = np.arange(0, ends[-1], rows)
    firsts = firsts[lined[ends.searchsorted(firsts, "right")]]
    firsts = np.union1d(firsts, np.r_[0, ends[:-1][~(lined[:-1] & lined[1:])]])
    return firsts, ~lined[ends.searchsorted(firsts, "right")]


def bands(sparsity: Sparsity, level: HostArray, runs: HostArray) -> Cells:
    """Blocks of consecutive rows, each cut into bands of levels. On a plane grid they are boxes."""
    n, step, least = sparsity.n, 1 if sparsity.lower else -1, MAX_TILE // 4
    low, high = _bounds(level, np.arange(0, n, least))
    line = int(np.median(high - low))  # On a grid, the rows of one line.
    firsts, whole = _blocks(runs, max(BAND_WIDTH * line, least))
    cell, sizes = level[::step] // BAND_DEPTH, np.diff(firsts, append=n)
    low, high = _bounds(cell, firsts)
    whole |= sizes < (high - low) * MIN_TILE // 2  # Its tiles would be tiny.
    cell[np.repeat(whole, sizes)] = low[whole] = 0
    high[whole] = 1
    cell += np.repeat((np.cumsum(high - low) - high).astype(np.int32), sizes)
    return _grouped(sparsity, np.ascontiguousarray(cell[::step]))


def levels(sparsity: Sparsity, level: HostArray, runs: HostArray) -> Cells | None:
    """Runs of one level, within blocks of consecutive rows, so that a tile's rows stay close."""
    if sparsity.n < MIN_TILE // 2 * int(level.max()):
        return None
    level = levels_of(*sparsity.csr, max(sparsity.n // LEVEL_BLOCKS, 4 * MAX_TILE))
    narrow = np.bincount(level) < MIN_TILE // 4
    cell = np.cumsum(~(narrow & np.roll(narrow, 1)), dtype=np.int32)  # Narrow neighbours share one.
    return _grouped(sparsity, cell[level], MIN_TILE // 2)


# Those that are tried after ``runs``, in the order of how much they scatter a tile's rows.
# Each gets the rows' levels, and the table of the runs.
TILINGS: dict[str, Callable[[Sparsity, HostArray, HostArray], Cells | None]] = {
    "boxes": boxes,
    "bands": bands,
    "levels": levels,
}


class Tiling(NamedTuple):
    name: str
    lower: bool
    cells: Cells
    stage: HostArray  # This and the next are as ``cut_tiles`` leaves them.
    tiles: HostArray

    @classmethod
    def cut(cls, name: str, sparsity: Sparsity, cells: Cells) -> "Tiling":
        stop_if_abandoned()
        n = sparsity.n
        stage, finish = np.empty(n, np.int32), np.zeros(n, np.int64)
        most = most_tiles(n, sparsity.nnz, len(cells.ends), cells.least)
        tiles = np.zeros((most + 1, TILE_FIELDS), np.int64)
        count = cut_tiles(*sparsity.csr, *cells, stage, finish, tiles)
        stop_if_abandoned()
        return cls(name, sparsity.lower, cells, stage, tiles[: count + 1].copy())

    @property
    def span(self) -> int:
        """The work along the critical path."""
        return int(self.tiles[:, FINISH].max())

    @property
    def parallelism(self) -> float:
        if len(self.tiles) <= 2:
            return 1.0
        return int((self.tiles[:, FINISH] - self.tiles[:, START]).sum()) / self.span

    def tickets(self) -> HostArray:
        """Two rows: each ticket's tile, and how many tickets must be done before it is taken.

        Tickets go by the time of finishing, and a tile waits for all that finish before it could
        start. That includes each that it needs, and leaves the critical path as it is.
        """
        start, finish = self.tiles[:-1, START], self.tiles[:-1, FINISH]
        queue = finish.argsort(kind="stable")
        return np.array([queue, finish[queue].searchsorted(start[queue], "right")])


def choose(sparsity: Sparsity) -> Tiling:
    """Choose a tiling. Only a triangle with work for several threads is searched for the best."""
    large = threads_that_pay(sparsity.nnz) > 1
    best = plain = Tiling.cut("runs", sparsity, runs(sparsity, large))
    if not large or best.parallelism >= AMPLE:
        return best
    level = levels_of(*sparsity.csr, sparsity.n)
    if sparsity.n < WIDE_LEVEL * int(level.max()):  # Its levels have no rows to spare.
        return best
    for name, tiling in TILINGS.items():
        if best.parallelism < AMPLE and (cells := tiling(sparsity, level, plain.tiles)) is not None:
            found = Tiling.cut(name, sparsity, cells)
            best = found if BETTER * found.span < best.span else best
    return best
