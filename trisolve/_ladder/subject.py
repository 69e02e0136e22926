"""The matrix that the ladder works on: the copies of it that rungs share, and their bounds."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.arrays import array_module, to_host
from .._data.options import Options
from .._factor.budget import Budget
from .._factor.faults import Cause, FactorError
from .._factor.prepared import Prepared
from .._factor.recipe import Recipe
from .._krylov.operands import Given
from .._refine.tolerance import Equations
from .._solve.reading import Source
from .._types import Array
from .traits import Traits, band_of, diagonal_of, is_local

IC, ILU, MATCHED = Recipe("ic", "auto"), Recipe("ilu"), Recipe("ilu", matching=True)
_WEAK = 1e-3  # A diagonal entry below this share of its row, once A is equilibrated.
_SWAMPED = 1e10  # A row over its diagonal, from which equilibration may mistake that for a unit.
_LOPSIDED = 1.25  # The entries of A + A^T over A's, in a pattern that is far from symmetric.


class Bounds(NamedTuple):
    """Each is so much for each of A's entries, or the floor if that is more."""

    fill: int  # Of one set of factors.
    fill_floor: int
    work: int  # Of all set-ups together, in products of an incomplete factorisation.
    work_floor: int


class Subject:
    """Use it inside ``active()``. Each copy and each fact is made when it is first needed.

    An M that ``is_private`` stays inside a solver, and so need not be a ``Preconditioner`` of A.
    """

    def __init__(self, A: Equations, options: Options, bounds: Bounds, is_private: bool) -> None:
        self.A, self.options, self.is_private = A, options, is_private
        self.n, self.nnz = len(A.sizes), len(A.source.indices)
        self.on_gpu = A.backend.name != "cpu"
        self.most_entries = min(max(bounds.fill * self.nnz, bounds.fill_floor), 2**30)
        self.work_left: float = max(bounds.work * self.nnz, bounds.work_floor)
        self.is_indefinite = False  # Whether Cholesky has proved not to suit a Hermitian A.
        self._diagonal: Array | None = None
        self._traits: Traits | None = None
        self._on_host: Source | None = None
        self._prepared = dict[tuple[str, bool], Prepared]()
        self._has_tried_matching = False

    def given(self, M: Any, **facts: Any) -> Given:
        return Given(M, (self.n, self.n), self.A.backend, **facts)

    @property
    def diagonal(self) -> Array:
        if self._diagonal is None:
            self._diagonal = diagonal_of(self.A)
        return self._diagonal

    @property
    def traits(self) -> Traits:
        if self._traits is None:
            self._traits = Traits.of(self.A, self.diagonal)
        return self._traits

    @property
    def is_small(self) -> bool:
        """Whether no order could make exact factors dear, so that they need no forecast."""
        return self.n <= 400 or self.nnz <= 12_000

    @property
    def takes_any(self) -> bool:
        """Whether any M will do: no format is asked for, which only trisolve's factors have."""
        return self.is_private and self.options.precision is self.options.storage is None

    @property
    def suits_cholesky(self) -> bool:
        """A private M of a negative definite A has the factors of -A."""
        sign = 0 if self.is_indefinite else self.traits.sign
        return sign > 0 or (sign < 0 and self.is_private)

    def source(self, on_host: bool, is_negated: bool = False) -> Source:
        """A or -A, with a diagonal entry in each empty row."""
        source, backend = self.A.source, self.A.backend
        if on_host or self.A.is_empty is not None:
            if not self._on_host:
                self._on_host = source.moved(to_host)
                if self.A.is_empty is not None:
                    patch = to_host(self.diagonal * self.A.is_empty).astype(source.data.dtype)
                    own = source.to_scipy() + sp.diags_array(patch)
                    self._on_host = Source(own.data, own.indices, own.indptr, source.dtype)
            source = self._on_host if on_host else self._on_host.fetched_by(backend)
        if is_negated:
            return source.times(array_module(source.data).full(len(source.data), -1.0))
        return source

    @contextmanager
    def budget(self, entries: float = 0, products: float = np.inf) -> Iterator[Budget]:
        """For one step, which gets at most half of the work that is left."""
        budget = Budget(int(min(entries, self.most_entries)), min(products, self.work_left / 2))
        try:
            yield budget
        finally:
            self.work_left = max(self.work_left - budget.spent, 0)

    def prepared(self, recipe: Recipe) -> Prepared:
        if (key := (recipe.method, recipe.matching)) not in self._prepared:
            source = self.source(True, recipe.is_hermitian and self.traits.sign < 0)
            if recipe.matching and self._has_tried_matching:
                raise FactorError("no matching was found", Cause.PIVOT)
            self._has_tried_matching |= recipe.matching
            with self.budget() as budget:
                self._prepared[key] = Prepared(source, recipe, budget)
        return self._prepared[key]

    @property
    def is_matched(self) -> bool:
        return (MATCHED.method, True) in self._prepared

    @property
    def unmatched(self) -> Prepared:
        """The one that is at hand, for what depends on the pattern alone."""
        for recipe in IC, ILU:
            if found := self._prepared.get((recipe.method, False)):
                return found
        if self.suits_cholesky:
            with suppress(FactorError):
                return self.prepared(IC)
        return self.prepared(ILU)

    def diameter(self) -> float:
        """Roughly how many entries a path across A's graph takes."""
        source = self.source(True)
        return self.n / band_of(source, None if is_local(source) else self.unmatched.order("rcm"))

    @property
    def may_be_weak(self) -> bool:
        return self.traits.coupling > 1 / _WEAK

    def is_weak(self) -> bool:
        """Whether A's diagonal is, in any units."""
        if not self.may_be_weak:
            return False
        return self.traits.coupling > _SWAMPED or bool(self.prepared(ILU).diagonal.min() < _WEAK)

    def is_lopsided(self) -> bool:
        return self.unmatched.graph.nnz > _LOPSIDED * self.nnz
