"""The analysis for the GPU: which rows share a tile, and in what order. It runs on the host."""

from dataclasses import dataclass

import numpy as np

from ..._data.formats import carrier
from ..._data.triangle import Triangle
from ...kernels.cpu.jit import Array
from ...kernels.cpu.ordering import dependency_order, shortness, sorted_by
from . import layout

# Tiles are cut from bands of this many levels, taken in the matrix's own order. A band of one level
# spreads a wide level over the whole GPU. A deeper band keeps neighbours in one tile, and so most
# of the critical path in shared memory; with 16, each warp of a block can hold one level.
TILINGS = {"levels": 1, "bands": 16}
WIDE_LEVEL = layout.TILE_ENTRIES  # The average level fills a tile.
LOOKAHEAD = 3  # Blocks for each tile that can be at work: the others load their entries meanwhile.


@dataclass(frozen=True)
class Schedule:
    """See ``gpu_encode`` for the arrays."""

    tiling: str
    levels: int
    blocks: int  # More would only spin.
    rows: Array
    tiles: Array
    slices: Array

    @classmethod
    def of(cls, triangle: Triangle, tiling: str | None = None) -> "Schedule":
        n, indptr = triangle.n, triangle.indptr
        levels, tile_of = np.empty((2, n), np.int32)
        layout.find_levels(indptr, triangle.indices, triangle.lower, levels)
        depth = int(levels.max(initial=-1)) + 1
        tiling = tiling or ("levels" if len(triangle.indices) >= WIDE_LEVEL * depth else "bands")

        rows = dependency_order(n, triangle.lower)
        layout.assign_tiles(indptr, sorted_by(rows, levels // TILINGS[tiling]), tile_of)
        for key in (shortness(indptr), levels, tile_of):
            rows = sorted_by(rows, key)
        tiles = np.zeros((int(tile_of.max(initial=-1)) + 2, layout.TILE_FIELDS), np.int64)
        slices = np.empty((n, 2), np.uint32)
        layout.cut_slices(indptr, rows, levels, tile_of, tiles, slices)

        starts = tiles[:, layout.PLACE]
        opened = np.bincount(levels[rows[starts[:-1]]], minlength=depth + 1)
        closed = np.bincount(levels[rows[starts[1:] - 1]] + 1, minlength=depth + 1)
        blocks = LOOKAHEAD * int(np.cumsum(opened - closed).max())
        return cls(tiling, depth, blocks, rows, tiles, slices[: tiles[-1, layout.SLICE]].copy())

    def _laid_out(self, triangle: Triangle, source: Array, padding: int) -> Array:
        result = np.full(self.tiles[-1, layout.ENTRY], padding, source.dtype)
        plan = self.rows, self.tiles, self.slices
        layout.lay_out(triangle.indptr, carrier(source), triangle.lower, *plan, carrier(result))
        return result

    def places(self, triangle: Triangle) -> Array:
        """The place of the row that each entry waits for."""
        place_of = np.empty_like(self.rows)
        place_of[self.rows] = np.arange(len(self.rows), dtype=np.int32)
        return self._laid_out(triangle, place_of[triangle.indices], -1)

    def values(self, triangle: Triangle) -> tuple[Array, Array]:
        """The entries, and the diagonal."""
        diagonal = triangle.data[triangle.diagonal_places[self.rows]]
        return self._laid_out(triangle, triangle.data, 0), diagonal
