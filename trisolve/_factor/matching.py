"""The order of A's rows that gives its diagonal the largest product, and a scaling to match."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError

from .._data.indexing import largest_of, taken
from .._data.progress import announce
from .._data.triangle import arrays_of
from .._solve.reading import Source
from .._types import HostArray
from ..kernels.cpu.matching import FREE, NO_SEARCH, augment, augment_freely, match_greedily
from ..kernels.cpu.pauses import BREAKDOWN
from .budget import Budget
from .duals import estimates, symmetrising
from .recipe import REGULARISE

# Costs are multiples of this, so their sums are exact, and equal paths are seen to be equal.
_QUANTUM = 2.0**-32
_LARGEST_DUAL = 2.0**18  # Of an estimate. Sums of a few such are still exact.
_NEAR = 500  # The columns that a row's first search may touch.
_PASSES = 6  # The last so many passes over A give the pace of the searches.
_FAIR = 0.05  # Of the free rows.
# In products for each entry: the greedy start; and about that of an estimate with its searches.
_GREEDY_COST, _START_COST = 10, 700


class Matching(NamedTuple):
    """In 2^row_exponents A 2^column_exponents, no entry is above 1, and a[rows[j], j] is 1."""

    rows: HostArray
    row_exponents: HostArray
    column_exponents: HostArray


def _quantised(values: HostArray) -> HostArray:
    """It overwrites them."""
    values /= _QUANTUM
    return np.multiply(np.rint(values, out=values), _QUANTUM, out=values)


def _tamed(duals: HostArray) -> HostArray:
    """Duals that were found elsewhere, as halves of costs, in a range where sums are exact."""
    return _quantised(2 * np.nan_to_num(duals).clip(-_LARGEST_DUAL, _LARGEST_DUAL)) / 2


class _Assignment:
    """Some of the rows, matched to columns at the least cost, and the duals that prove it."""

    def __init__(self, costs: sp.csr_array, budget: Budget) -> None:
        n, self._costs, self._budget = costs.shape[0], costs, budget
        self.pairs, self.duals = np.empty((2, n), np.int32), np.empty((2, n))
        lists, heap = np.empty((5, n + 1), np.int32), np.empty(costs.nnz + n + 1, np.int64)
        self._work = np.full(n, np.inf), *lists, heap, np.empty(costs.nnz + n)
        self._transpose: sp.csr_array | None = None
        self._may_be_wide = False  # The duals, after an estimate or a search from columns.

    def _free(self, side: int) -> HostArray:
        return np.flatnonzero(self.pairs[side] == FREE)

    def _seen_from(self, side: int) -> tuple[tuple[HostArray, ...], ...]:
        """The costs, pairs and duals: as they are if ``side`` is 0, and transposed if it is 1."""
        if side and self._transpose is None:
            self._transpose = self._costs.T.tocsr()
        matrix = arrays_of(self._transpose if side else self._costs)
        return matrix, *((both[side], both[1 - side]) for both in (self.pairs, self.duals))

    def _search(self, side: int, roots: HostArray, together: int, most: int) -> None:
        arguments = roots, together, most, *self._seen_from(side), self._work
        self._may_be_wide |= side == 1
        (place, _), why = self._budget.run(augment, (0, NO_SEARCH), *arguments)
        if why == BREAKDOWN:
            row = self._free(0)[0] if side else roots[place]
            raise LinAlgError(
                f"A is structurally singular: row {row} is one of some rows whose nonzeros lie in "
                "too few columns, so no order of the rows fills the diagonal; "
                f"if that is intended, {REGULARISE}"
            )

    def _follow_ties(self, side: int) -> None:
        """Take paths that cost nothing, for as long as a pass over A finds a fair share."""
        is_seen, *_ = work = self._work[1:4]
        before, backwards = np.inf, False
        while 0 < len(roots := self._free(side)) < (1 - _FAIR) * before:
            is_seen[:], before, backwards = 0, len(roots), not backwards
            self._budget.run(augment_freely, 0, roots, *self._seen_from(side), work, backwards)

    def start_from(self, column_duals: HostArray | float) -> None:
        """Start anew, and match the rows that find a column nearby, as most do."""
        self.pairs[:], self.duals[1] = FREE, column_duals
        self._may_be_wide = bool(np.any(column_duals))
        self._budget.spend(_GREEDY_COST * self._costs.nnz)
        match_greedily(*self._seen_from(0))
        self._search(0, self._free(0), 1, _NEAR)

    def complete(self, is_patient: bool) -> bool:
        """Match the rest, unless a new start would cost less. Returns whether all are matched.

        Each of them would search much of A, so they search together, and one pass serves many.
        One row's tree may hide many free columns from the others, so rows and columns take turns.
        """
        history = list[tuple[int, int]]()
        while (roots := self._free(side := len(history) % 2)).size:
            history.append((len(roots), self._budget.spent))
            if len(history) > _PASSES and not is_patient:
                free, spent = history[-1 - _PASSES]
                pace = (self._budget.spent - spent) / (free - len(roots))
                if pace * len(roots) > _START_COST * self._costs.nnz:
                    return False
            self._search(side, roots, len(roots), self._costs.shape[0])
            self._follow_ties(side)
        return True

    def narrowest_duals(self) -> tuple[HostArray, HostArray]:
        """The duals of a full matching whose columns' are the largest that stay at or below zero.

        Searches from rows alone give those. Others may leave them far apart, and so the scales. A
        column's is then its distance from one more row, which reaches every column at no cost.
        Nothing else can follow.
        """
        (across, down), n = self.duals, self._costs.shape[0]
        if not self._may_be_wide:
            return across, down
        indptr, indices, costs = arrays_of(self._costs)
        ends = np.append(indptr, len(costs) + n).astype(
            sp.get_index_dtype((indptr,), len(costs) + n)
        )
        columns = np.append(indices, np.arange(n, dtype=indices.dtype))
        matrix, top = (ends, columns, np.append(costs, np.zeros(n))), down.max()
        arguments = matrix, tuple(self.pairs), (np.append(across, -top), down), self._work
        self._budget.run(augment, (0, NO_SEARCH), np.full(1, n), 1, n, *arguments)
        change = self._work[0] - top
        return across - change[self.pairs[0]], down + change


def _assigned(costs: sp.csr_array, budget: Budget) -> _Assignment:
    """The assignment of least cost. Searches that go slowly start again from better duals."""
    found = _Assignment(costs, budget)
    found.start_from(0.0)
    if FREE in found.pairs and (duals := symmetrising(costs, budget)) is not None:
        found.start_from(_tamed(duals))
    if found.complete(is_patient=False):
        return found
    for duals in estimates(costs, budget):
        found.start_from(_tamed(duals))
        if found.complete(is_patient=False):
            return found
    found.complete(is_patient=True)
    return found


def _with_tied_diagonal(rows: HostArray, is_tight: HostArray) -> HostArray:
    """The order of the rows, without those of its cycles whose diagonal has no reduced cost."""
    is_tied, ahead = is_tight, rows
    while (is_tied != (further := is_tied & is_tied[ahead])).any():
        is_tied, ahead = further, ahead[ahead]
    return np.where(is_tied, np.arange(len(rows), dtype=rows.dtype), rows)


@np.errstate(all="ignore")  # A zero costs Inf, and an estimate may overflow.
def match(source: Source, budget: Budget) -> Matching:
    """For a finite A on the host with no empty row or column. A stored zero is no entry."""
    announce(len(source.indices), "matching rows to columns")
    n, sizes = len(source.indptr) - 1, np.abs(source.in_double())
    largest = np.log2(largest_of(sizes, source.indices, n))
    costs = _quantised(taken(largest, source.indices) - np.log2(sizes))
    found = _assigned(sp.csr_array((costs, source.indices, source.indptr), (n, n)), budget)
    rows, (across, down) = found.pairs[1], found.narrowest_duals()
    if (rows != np.arange(n)).any():
        diagonal = source._replace(data=sizes).to_scipy().diagonal()
        rows = _with_tied_diagonal(rows, _quantised(largest - np.log2(diagonal)) <= across + down)
    return Matching(rows, across, down - largest)
