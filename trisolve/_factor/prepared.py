"""What is done once for a pattern: the matching, the scaling, the order and the factors' positions.

With ``drop`` those positions follow from the values, so the first factors come with them.
"""

from typing import NamedTuple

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
from .factorise import Factors, finished, refuse_empty
from .frame import Sides
from .matching import match
from .methods import METHODS, check_finite, hermitian_from, refuse_incurable
from .orderings import order_of, pattern_of
from .recipe import Recipe
from .symbolic import Structure, fill_limit, structure_of, too_much_fill


class First(NamedTuple):
    structure: Structure
    factors: Factors | None = None  # None if the numeric step is still to come.


def _source_of(matrix: sp.csr_array, like: Source) -> Source:
    return Source(matrix.data, matrix.indices, matrix.indptr, like.dtype)


class Prepared:
    """A matrix on the host, checked, matched and scaled as a recipe says, for any ``drop``."""

    @np.errstate(all="ignore")  # What overflows is noticed in the factors.
    def __init__(
        self, source: Source, recipe: Recipe, budget: Budget, rows: HostArray | None = None
    ) -> None:
        """``rows`` is a matching that was found before; a new one is at the budget's expense."""
        self._source, self._is_hermitian = source, METHODS[recipe.method].hermitian
        self.matrix = source._replace(data=source.in_double()).to_scipy()
        self.scales: Sides | None = None
        self._transposed: sp.csr_array | None = None
        self._rows, self._orders = rows, dict[str, HostArray | None]()
        if self._is_hermitian:
            self.diagonal = refuse_incurable(source, recipe)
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

    def has_symmetric_pattern(self) -> bool:
        return self._is_hermitian or np.array_equal(self.matrix.indices, self._transpose.indices)

    def order(
        self, ordering: str | HostArray | None, budget: Budget | None = None
    ) -> HostArray | None:
        if not isinstance(ordering, str):
            return ordering
        if ordering not in self._orders:
            pattern = pattern_of(self.matrix)
            if not self.has_symmetric_pattern():
                pattern = pattern + pattern_of(self._transpose)
            self._orders[ordering] = order_of(ordering, pattern, symmetric=True, budget=budget)
        return self._orders[ordering]

    def _framed(self, structure: Structure) -> Structure:
        rows, order = self._rows, structure.order
        rows = rows if rows is None or order is None else rows[order]
        return structure._replace(matched=rows, scales=self.scales)

    def by_level(self, recipe: Recipe, ordering: str | HostArray | None) -> First:
        matched = _source_of(self.matrix, self._source)
        return First(self._framed(structure_of(matched, recipe, ordering, hermitian=False)))

    def by_size(self, recipe: Recipe, ordering: str | HostArray | None, budget: Budget) -> First:
        """Raises ``OverBudgetError`` past the budget."""
        source, given = self._source, self.order(ordering, budget)
        announce(len(source.indices), "computing %s", recipe.title)
        order = np.arange(self.matrix.shape[0], dtype=np.int32) if given is None else given
        rows = order if self._rows is None else self._rows[order]
        if self.scales is None:
            found, read = (
                dropping.cholesky(self.matrix, self.diagonal, order, recipe, budget),
                self.matrix,
            )
        else:
            matrices, ones = (self.matrix, self._transpose), 1 / self.scales[1][order]
            found, read = dropping.lu(matrices, order, rows, ones, recipe, budget), source
        pattern = read.indptr.copy(), read.indices.copy()
        structure = self._framed(Structure(found.lower, found.upper, given, pattern=pattern))
        if recipe.precision is not None:
            return First(structure)
        return First(structure, finished(structure.triangles, found.result, source.dtype, rows))


def scaled_anew(source: Source, recipe: Recipe, structure: Structure) -> Structure:
    """The structure with the scales of this matrix on the host, and the matching that it has."""
    rows, order = structure.matched, structure.order
    rows = rows if rows is None or order is None else rows[inverted(order)]
    return structure._replace(scales=Prepared(source, recipe, Budget(), rows).scales)


def first_step(source: Source, recipe: Recipe, ordering: str | HostArray | None) -> First:
    """For a source on the host, if the recipe ``reads_values``."""
    if not recipe.reads_values or len(source.indptr) == 1:
        return First(structure_of(source, recipe, ordering, METHODS[recipe.method].hermitian))
    budget = Budget(fill_limit(len(source.indices), len(source.indptr) - 1))
    try:
        prepared = Prepared(source, recipe, budget)
        if recipe.drop is None:
            return prepared.by_level(recipe, ordering)
        first = prepared.by_size(recipe, ordering, budget)
        is_replaced = first.factors and first.factors.report.replaced
        if is_replaced and not recipe.matching and not prepared.diagonal.all():
            match(source, budget)  # It raises if the cause is that A is structurally singular.
    except OverBudgetError:
        raise too_much_fill(recipe, budget.entries) from None
    return first
