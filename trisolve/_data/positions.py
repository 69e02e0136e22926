"""A matrix's positions on a GPU: sorting and cutting them with CuPy's array operations.

On the host, SciPy's conversions and ``kernels/cpu/triangles.py`` do that in a pass each.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._types import Array, DeviceArray
from ..kernels.cpu.gather import ZERO
from .arrays import array_module
from .indexing import index_dtype, starts_among, starts_of, taken
from .maps import EntryMap, map_to_positions
from .sparsity import Sparsity, rows_of


def sorted_positions(rows: Array, columns: Array, n: int) -> tuple[dict[str, Any], EntryMap | None]:
    """The distinct positions of some entries, and the map from those entries to them.

    The positions are CSR's int64 ``indptr`` and int32 ``indices``, and the entries' ``rows``.
    """
    same_row, entries = rows[1:] == rows[:-1], None
    if not ((rows[1:] > rows[:-1]) | (same_row & (columns[1:] > columns[:-1]))).all():
        entries, (rows, columns) = map_to_positions(None, rows, columns)
    return {"indptr": starts_among(rows, n), "indices": columns, "rows": rows}, entries


def cut_positions(matrix: Any, lower: bool) -> tuple[Sparsity, Callable[[], DeviceArray]]:
    """A triangle of sorted CSR; and what gives each of its entries' offset there, or ``ZERO``."""
    indptr, columns, xp = matrix.indptr, matrix.indices, array_module(rows := rows_of(matrix))
    n, index = len(indptr) - 1, index_dtype(len(indptr) + len(columns))
    strict = columns < rows if lower else columns > rows
    before = starts_of(strict, index)
    starts = taken(before, indptr) + xp.arange(n + 1, dtype=np.int64)
    size, targets = int(starts[-1]), before[:-1] + rows
    if not lower:
        targets += strict
    indices = xp.empty(size + 1, np.int32)
    indices[xp.where(strict, targets, size)] = columns  # The rest land past the end.
    sparsity = Sparsity(starts, indices[:-1], lower)
    sparsity.indices[sparsity.diagonal_offsets] = xp.arange(n, dtype=np.int32)

    def sources() -> DeviceArray:
        found, own = xp.full(size + 1, ZERO, index), strict | (columns == rows)
        found[xp.where(own, targets, size)] = xp.arange(len(columns), dtype=index)
        return found[:-1]

    return sparsity, sources
