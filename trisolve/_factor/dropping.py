"""The first factorisation that drops by size, which finds its pattern as it goes, on the host."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp

from .._backends.cpu.pauses import resumed
from .._data.arrays import grown
from .._data.formats import FLOAT64
from .._data.indexing import taken
from .._data.sparsity import Sparsity
from .._types import DType, HostArray
from ..kernels.cpu import dropping
from ..kernels.cpu.dropping import END
from ..kernels.cpu.pauses import BREAKDOWN, DONE, NEEDS_ROOM, TOO_FULL
from .budget import Budget, OverBudgetError
from .factors import Factors, Report
from .faults import Cause, FactorError, bad_pivot, out_of_range
from .frame import Frame
from .recipe import Recipe
from .symbolic import Structure

_COSTLY = 10**9  # Products: about a second's. After so many, the fill so far is a forecast.
# In the factors of an equilibrated A, the rounding error of such an entry is 1 / eps times A's own.
_RUNAWAY = 1e32

Found: TypeAlias = tuple[Structure, Factors[HostArray]]  # The values are in double precision.


class _Lines:
    """The rows of U or the columns of L, in arrays that grow."""

    def __init__(self, n: int, room: int, dtype: DType) -> None:
        self.starts, self._cursors = np.zeros(n + 1, np.int64), np.empty(n, np.int64)
        self._indices, self._values = np.empty(room, np.int32), np.empty(room, dtype)
        self._heads, self._links = np.empty((2, n), np.int32)
        self._dense, self._lists = np.empty((2, n), dtype), np.empty((4, n + 1), np.int32)

    def clear(self) -> None:
        self._heads[:], self._dense[0], self._lists[1] = END, 0, -1

    def largest(self, first: int, stop: int) -> float:
        """The largest size in these lines."""
        return float(abs(self._values[self.starts[first] : self.starts[stop]]).max(initial=0))

    def make_room(self, step: int) -> None:
        used, n = self.starts[step], len(self._heads)
        self._indices, self._values = (grown(a, used, n) for a in (self._indices, self._values))

    @property
    def arrays(self) -> dropping.Lines:
        return self.starts, self._indices, self._values, self._cursors, self._heads, self._links

    @property
    def work(self) -> dropping.Work:
        (dense, values), (found, marks, indices, heap) = self._dense, self._lists
        return dense, found, marks, indices, values, heap

    def as_rows(self) -> tuple[Sparsity, HostArray]:
        """An upper triangle and its values. Nothing else can follow."""
        for array in self._indices, self._values:
            array.resize(self.starts[-1], refcheck=False)
        return Sparsity(self.starts, self._indices, False), self._values

    def as_columns(self) -> tuple[Sparsity, HostArray]:
        """The same, as a lower triangle."""
        size = self.starts[-1]
        lower, offsets = Sparsity(self.starts, self._indices[:size], False).transposed()
        return lower, taken(self._values, offsets)


def _rule(recipe: Recipe, budget: Budget) -> dropping.Rule:
    assert recipe.drop is not None
    return recipe.drop, recipe.modified, budget.entries, int(min(budget.products / 4, _COSTLY))


def _run(
    kernel: Callable[..., Any],
    arguments: Callable[[], tuple[Any, ...]],
    sides: list[_Lines],
    nnz: int,
    budget: Budget,
    largest: float = np.inf,
) -> tuple[int, int]:
    """Resume a kernel until it ends. Returns its last step and why, or raises ``OverBudgetError``.

    Its ``arguments`` change as the lines grow. To reach the limit could take hours, so costly fill
    that runs well above its share of the limit is refused before. So is fill that comes with an
    entry of U above ``largest``.
    """
    n, step, before = len(sides[0].starts) - 1, 0, budget.spent
    for lines in sides:
        lines.clear()
    while True:
        first = step
        (step, products), why, _ = resumed(kernel, (first, 0), *arguments())
        budget.spent += products
        if why not in (DONE, NEEDS_ROOM, TOO_FULL):
            return step, why
        entries = int(sides[0].starts[step] + sides[-1].starts[step]) - step
        is_early = entries > max(2 * nnz, 1.5 * budget.entries * step / n)
        is_hopeless = is_early and budget.spent - before > _COSTLY
        is_over = entries > budget.entries or (why == NEEDS_ROOM and budget.spent > budget.products)
        if why == TOO_FULL or is_hopeless or is_over:
            raise OverBudgetError
        if why == DONE:
            return step, why
        if largest < np.inf and (size := sides[0].largest(first, step)) > largest:
            fault = f"the factors are unstable: their entries grow to {size:.0e} times A's"
            raise FactorError(fault, Cause.GROWTH)
        for lines in sides:
            lines.make_room(step)


def _lines_of(matrix: sp.csr_array, frame: Frame) -> dropping.Matrix:
    """For a matrix whose rows are matched already, so that both sides have the columns' order."""
    own = frame.orders[1] if frame.orders else (np.arange(matrix.shape[0], dtype=np.int32),) * 2
    return matrix.indptr, matrix.indices, matrix.data, own[0], own[1]


def _room(matrix: sp.csr_array, budget: Budget) -> int:
    """Memory that is never written costs nothing, and to grow costs a copy."""
    return min(3 * matrix.nnz, budget.entries // 2) + 2 * matrix.shape[0]


def cholesky(
    matrix: sp.csr_array, diagonal: HostArray, frame: Frame, recipe: Recipe, budget: Budget
) -> Found:
    """For a Hermitian A in double precision, with a positive diagonal."""
    upper = _Lines(len(diagonal), _room(matrix, budget), matrix.dtype)
    rule, lines = _rule(recipe, budget), _lines_of(matrix, frame)
    diagonal = taken(diagonal, frame.orders[0].order) if frame.orders else diagonal
    pivots, weights = np.empty_like(diagonal), 1 / np.sqrt(diagonal)

    def arguments() -> tuple[Any, ...]:
        return rule, lines, upper.arrays, upper.work, pivots, weights

    for shift in recipe.shifts:
        np.multiply(diagonal, 1 + shift, out=pivots)
        step, why = _run(dropping.cholesky, arguments, [upper], matrix.nnz, budget)
        if why == DONE:
            lower, values = upper.as_columns()
            return Structure(recipe, lower, None, frame), Factors(values, None, Report(shift))
    raise bad_pivot(recipe, frame.row_of_a(step), shift)


def lu(
    matrix: sp.csr_array, transpose: sp.csr_array, frame: Frame, recipe: Recipe, budget: Budget
) -> Found:
    """For an A that has the frame's matching and scaling in it."""
    n, ones = matrix.shape[0], 1 / frame.scales_in_order(1)
    upper, lower = sides = [_Lines(n, _room(matrix, budget), matrix.dtype) for _ in "UL"]
    rule, replaced = _rule(recipe, budget), np.zeros(1, np.int64)
    lines = _lines_of(matrix, frame), _lines_of(transpose, frame)
    last = (upper.work, lower.work), (ones, np.zeros(n, matrix.dtype)), (*recipe.floor, replaced)

    def arguments() -> tuple[Any, ...]:
        return rule, lines, (upper.arrays, lower.arrays), *last

    step, why = _run(
        dropping.lu, arguments, sides, matrix.nnz, budget, _RUNAWAY if recipe.drop else np.inf
    )
    if why != DONE:
        row = frame.row_of_a(step)
        raise bad_pivot(recipe, row, None) if why == BREAKDOWN else out_of_range(row, FLOAT64)
    (left, below), (right, above) = lower.as_columns(), upper.as_rows()
    report = Report(replaced=int(replaced[0]))
    return Structure(recipe, left, right, frame), Factors(below, above, report)
