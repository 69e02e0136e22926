"""A matrix's positions on a GPU: sorting and cutting them with CuPy's array operations.

On the host, SciPy's conversions and ``kernels/cpu/triangles.py`` do that in a pass each.
"""

from typing import NamedTuple

import numpy as np

from .._types import Array, DeviceArray
from ..kernels.cpu.gather import ZERO
from .arrays import array_module
from .indexing import counts_of, index_dtype, starts_of, taken
from .maps import EntryMap, map_to_positions
from .sparsity import Sparsity


class Positions(NamedTuple):
    """Sorted CSR without duplicates or values."""

    indptr: Array  # int64
    indices: Array  # int32
    rows: Array  # int32, by entry.


def sorted_positions(
    rows: DeviceArray, columns: DeviceArray, n: int
) -> tuple[Positions, EntryMap | None]:
    """The distinct positions of some entries, and the map from those entries to them."""
    same_row, entries = rows[1:] == rows[:-1], None
    if not ((rows[1:] > rows[:-1]) | (same_row & (columns[1:] > columns[:-1]))).all():
        entries, (rows, columns) = map_to_positions(None, rows, columns)
    return Positions(starts_of(counts_of(rows, n)), columns, rows), entries


def cut_positions(matrix: Positions, lower: bool) -> tuple[Sparsity, DeviceArray]:
    """One triangle, and for each of its entries the offset in the matrix or ``ZERO``."""
    (indptr, columns, rows), xp = matrix, array_module(matrix.indices)
    n, index = len(indptr) - 1, index_dtype(len(indptr) + len(columns))
    strict = columns < rows if lower else columns > rows
    before = starts_of(strict, index)
    starts = taken(before, indptr) + xp.arange(n + 1, dtype=np.int64)
    size, targets = int(starts[-1]), before[:-1] + rows
    if not lower:
        targets += strict
    targets = xp.where(strict | (columns == rows), targets, size)  # The rest land past the end.
    indices, sources = xp.empty(size + 1, np.int32), xp.full(size + 1, ZERO, index)
    indices[targets], sources[targets] = columns, xp.arange(len(columns), dtype=index)
    sparsity = Sparsity(starts, indices[:-1], lower)
    sparsity.indices[sparsity.diagonal_offsets] = xp.arange(n, dtype=np.int32)
    return sparsity, sources[:-1]
