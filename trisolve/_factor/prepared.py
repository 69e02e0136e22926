"""The symbolic step of a recipe that reads A's values: ``matching``, the scaling, and ``drop``.

With ``drop`` the factors' positions follow from their values, so the first factors come with them.
"""

from typing import TypeAlias

import numpy as np
import scipy.sparse as sp

from .._data.indexing import inverted, taken
from .._data.progress import announce
from .._data.sparsity import rows_of
from .._solve.reading import Source
from .._types import HostArray
from . import dropping
from .budget import Budget, OverBudgetError
from .equilibration import equilibrate, norms
from .factors import Factors, for_dtype
from .frame import Frame, Sides
from .matching import match
from .orderings import Elimination, by_minimum_degree, order_of, pattern_of
from .recipe import Recipe
from .symbolic import Structure, fill_limit, symbolic, too_much_fill
from .validation import check_finite, hermitian_from, refuse_empty, refuse_incurable, refuse_unread

# A structure, and its factors unless the numeric step is still to come.
Outcome: TypeAlias = tuple[Structure, Factors[HostArray] | None]


def _source_of(matrix: sp.csr_array, like: Source) -> Source:
    return Source(matrix.data, matrix.indices, matrix.indptr, like.dtype)


class Prepared:
    """A matrix on the host, checked, matched and scaled as a recipe says, for any ``drop``."""

    @np.errstate(all="ignore")  # What overflows is noticed in the factors.
    def __init__(
        self, source: Source, recipe: Recipe, budget: Budget, rows: HostArray | None = None
    ) -> None:
        """``rows`` is a matching that was found before; a new one is at the budget's expense."""
        self.source, self._is_hermitian = source, recipe.is_hermitian
        self.matrix = source._replace(data=source.in_double()).to_scipy()
        self.scales: Sides | None = None
        self._transposed: sp.csr_array | None = None
        self._rows, self._orders = rows, dict[str, HostArray | None]()
        self._graph: sp.csr_array | None = None
        self._elimination: Elimination | None = None
        if self._is_hermitian:
            self.diagonal = refuse_incurable(source, recipe)
            if recipe.reads_lower is not None:
                refuse_unread(source, recipe.reads_lower)
            self.matrix = hermitian_from(self.matrix, recipe.reads_lower)
            return
        check_finite(self.matrix, None)
        diagonal, ones = abs(self.matrix.diagonal()), np.ones(self.matrix.shape[0])
        if not (diagonal.all() or norms(source, ones, ones).all()):
            refuse_empty(self.matrix.tocoo())
        if matching := match(source, budget) if recipe.matching and rows is None else None:
            self._rows = matching.rows
        if self._rows is not None:
            self.matrix = self.matrix[self._rows]
            diagonal = abs(self.matrix.diagonal())
        matrix = self.matrix
        r, c = equilibrate(_source_of(matrix, source), diagonal, matching)
        self.diagonal = diagonal * r * c
        self.scales = r if self._rows is None else r[inverted(self._rows)], c
        data = taken(c, matrix.indices) * taken(r, rows_of(matrix)) * matrix.data
        self.matrix = sp.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)

    @property
    def _transpose(self) -> sp.csr_array:
        """Python 3.11's ``cached_property`` has one lock a class, which a fork can leave held."""
        if self._transposed is None:
            self._transposed = self.matrix.T.tocsr()
        return self._transposed

    @property
    def graph(self) -> sp.csr_array:
        """The pattern of the matrix and its transpose."""
        if self._graph is None:
            self._graph, indices = pattern_of(self.matrix), self.matrix.indices
            if not (self._is_hermitian or np.array_equal(indices, self._transpose.indices)):
                self._graph = self._graph + pattern_of(self._transpose)
        return self._graph

    def elimination(self, budget: Budget | None = None) -> Elimination:
        if self._elimination is None:
            self._elimination = by_minimum_degree(self.graph, budget or Budget())
        return self._elimination

    def order(
        self, ordering: str | HostArray | None, budget: Budget | None = None
    ) -> HostArray | None:
        if not isinstance(ordering, str):
            return ordering
        if ordering == "amd":
            return self.elimination(budget).order
        if ordering not in self._orders:
            self._orders[ordering] = order_of(ordering, self.graph, symmetric=True)
        return self._orders[ordering]

    def _frame(self, order: HostArray | None) -> Frame:
        """That of A, for an order of the matched matrix."""
        if self._rows is None:
            return Frame.of(order, self.scales)
        order = np.arange(len(self._rows), dtype=np.int32) if order is None else order
        return Frame.of((self._rows[order], order), self.scales)

    def by_level(self, recipe: Recipe, ordering: str | HostArray | None) -> Structure:
        structure = symbolic(_source_of(self.matrix, self.source), recipe, ordering)
        orders = structure.frame.orders
        return structure._replace(frame=self._frame(orders[0].order if orders else None))

    def by_size(self, recipe: Recipe, ordering: str | HostArray | None, budget: Budget) -> Outcome:
        """Raises ``OverBudgetError`` past the budget."""
        source, frame = self.source, self._frame(self.order(ordering, budget))
        announce(len(source.indices), "computing %s", recipe.title)
        if self._is_hermitian:
            found = dropping.cholesky(read := self.matrix, self.diagonal, frame, recipe, budget)
        else:
            found, read = dropping.lu(self.matrix, self._transpose, frame, recipe, budget), source
            if found[1].report.replaced and not recipe.matching and not self.diagonal.all():
                match(source, budget)  # It raises if the cause is that A is structurally singular.
        structure = found[0]._replace(pattern=(read.indptr.copy(), read.indices.copy()))
        if not recipe.is_plain_elimination:
            return structure, None
        return structure, for_dtype(source.dtype, found[1], structure)


def scaled_anew(source: Source, structure: Structure) -> Frame:
    """The structure's frame with the scales of this matrix on the host, for the same matching."""
    recipe, orders = structure.recipe, structure.frame.orders
    rows = orders[0].order[orders[1].rank] if orders and recipe.matching else None
    return Frame.of(None, Prepared(source, recipe, Budget(), rows).scales)._replace(orders=orders)


def symbolic_by_values(source: Source, recipe: Recipe, ordering: str | HostArray | None) -> Outcome:
    """For a matrix on the host."""
    if len(source.indptr) == 1:
        return symbolic(source, recipe, ordering), None
    budget = Budget(fill_limit(len(source.indices), len(source.indptr) - 1))
    prepared = Prepared(source, recipe, budget)
    if recipe.drop is None:
        return prepared.by_level(recipe, ordering), None
    try:
        return prepared.by_size(recipe, ordering, budget)
    except OverBudgetError:
        raise too_much_fill(recipe, budget.entries) from None
