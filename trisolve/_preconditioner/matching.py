"""The order of A's rows that gives its diagonal the largest product, and a scaling to match."""

from typing import NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from .._data.indexing import largest_of, taken
from .._data.progress import announce
from .._solve.reading import Source
from .._types import HostArray
from ..kernels.cpu.matching import FREE, Costs, Duals, Pairs, augment, match_greedily
from .recipe import REGULARISE

# Costs are multiples of this, so their sums are exact, and equal paths are seen to be equal.
_QUANTUM = 2.0**-32
_NEAR = 500  # The columns that a row's first search may touch.
_FEW = 8  # A search from all free rows that matches fewer was not worth its pass over A.


class Matching(NamedTuple):
    """In 2^row_exponents A 2^column_exponents, no entry is above 1, and a[rows[j], j] is 1."""

    rows: HostArray
    row_exponents: HostArray
    column_exponents: HostArray


def _augment(matrix: Costs, pairs: Pairs, duals: Duals) -> int:
    """Match the rows that are free. Returns one that cannot be, or -1.

    Most find a column nearby. Where many entries are equal, each of the rest would then search much
    of A, so they search together, and one pass serves many. Where it does not, they take turns.
    """
    n, nnz = len(pairs[0]), len(matrix[1])
    lists, heap = np.empty((5, n + 1), np.int32), np.empty(nnz + 1, np.int64)
    arguments = matrix, pairs, duals, (np.full(n, np.inf), *lists, heap, np.empty(nnz))
    row, before = augment(np.flatnonzero(pairs[0] == FREE), 1, _NEAR, *arguments), np.inf
    while row < 0 and (free := np.flatnonzero(pairs[0] == FREE)).size:
        if before - len(free) >= _FEW:
            row, before = augment(free, len(free), n, *arguments), len(free)
        else:
            row, before = augment(free[: _FEW + len(free) // 4], 1, n, *arguments), np.inf
    return row


def match(source: Source) -> Matching:
    """For a finite A on the host with no empty row or column. A stored zero is no entry."""
    announce(len(source.indices), "matching rows to columns")
    n, sizes = len(source.indptr) - 1, np.abs(source.in_double())
    largest = np.log2(largest_of(sizes, source.indices, n))
    with np.errstate(divide="ignore"):
        costs = taken(largest, source.indices) - np.log2(sizes, out=sizes)
    costs = np.rint(costs / _QUANTUM, out=costs) * _QUANTUM
    matrix = source.indptr, source.indices, costs
    (columns, rows), (across, down) = np.full((2, n), FREE, np.int32), np.zeros((2, n))
    match_greedily(matrix, (columns, rows), across)
    if (row := _augment(matrix, (columns, rows), (across, down))) >= 0:
        raise LinAlgError(
            f"A is structurally singular: row {row} is one of some rows whose nonzeros lie in too "
            "few columns, so no order of the rows fills the diagonal; "
            f"if that is intended, {REGULARISE}"
        )
    return Matching(rows, across, down - largest)
