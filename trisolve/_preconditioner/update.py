"""New values for a preconditioner: the numeric step alone, through maps that are built once."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backends.base import Plan
from .._data.formats import FLOAT64, component
from .._data.options import Options
from .._data.triangle import Triangle, check_size
from .._data.validation import is_sparse
from .._solve.gatherer import Gatherer
from .._solve.prepared import PreparedTriangle
from .._types import DType, HostArray
from ..kernels.cpu.gather import differ
from .breakdown import BreakdownError
from .factorise import METHODS, explain, factorise, source_of
from .listing import Listing, listing_of
from .numeric import Layout, Source, Task
from .recipe import Recipe
from .structure import Structure, structure_of

Prepared = tuple[PreparedTriangle, PreparedTriangle | None, float | None]  # L, U and the shift.


class _Known(NamedTuple):
    """The index arrays of the last matrix, in canonical form, and their maps."""

    indptr: HostArray
    indices: HostArray
    listing: Listing

    def has(self, indptr: Any, indices: Any) -> bool:
        return all(
            type(given) is np.ndarray
            and (given.dtype, given.shape) == (own.dtype, own.shape)
            and not differ(given, own)
            for given, own in ((indptr, self.indptr), (indices, self.indices))
        )


def _layout(places: HostArray, size: int) -> Layout:
    is_padding = np.ones(size, bool)
    is_padding[places] = False
    return Layout(places, np.flatnonzero(is_padding))


class Refactoriser:
    """What a preconditioner shares with those that ``with_values`` makes from it.

    Call everything inside ``backend.active()``. Threads may race here as in ``Analysis``.
    """

    def __init__(self, structure: Structure, recipe: Recipe, first: list[PreparedTriangle]) -> None:
        self.structure, self._recipe = structure, recipe
        self._own = [factor.gatherer for factor in first]
        self._planned = [Gatherer(factor.analysis, origin=factor.plan) for factor in first]
        self._last: _Known | None = None
        self._targets: tuple[list[Plan], tuple[Layout, Layout]] | None = None

    def _read(self, A: Any) -> tuple[Source, Listing]:
        last, structure = self._last, self.structure
        check_size(structure.lower, A.shape[0])
        if last and is_sparse(A) and A.format == "csr" and type(data := A.data) is np.ndarray:
            ready = data.dtype in (np.float64, np.complex128) and data.flags.carray
            if ready and data.shape == last.indices.shape and last.has(A.indptr, A.indices):
                return Source(data, last.indices, last.indptr, data.dtype), last.listing
        source = source_of(A, self._recipe)
        if not (last and last.has(source.indptr, source.indices)):
            matrix = source.to_scipy()
            if structure.upper is None and not METHODS[self._recipe.method].hermitian:
                structure = _with_upper_of(matrix, structure, self._recipe)
            listing = listing_of(matrix, structure, self._recipe)
            self._last = last = _Known(source.indptr.copy(), source.indices.copy(), listing)
        return source, last.listing

    def _plans(self, listing: Listing) -> tuple[list[Plan], tuple[Layout, Layout]]:
        """The plans of the two solves with one vector, and where each keeps a factor's values."""
        if self._targets is None:
            analyses = [gatherer.analysis for gatherer in self._own]
            plans = [analyses[0].plan(False, 1), analyses[-1].plan(listing.flip is not None, 1)]
            lower, (upper, size) = analyses[0].places(plans[0]), analyses[-1].places(plans[1])
            upper = upper if listing.flip is None else upper[listing.flip]
            self._targets = plans, (_layout(*lower), _layout(upper, size))
        return self._targets

    def _into_plans(self, source: Source, listing: Listing, options: Options) -> Prepared:
        """The kernel writes the plans' own arrays, which are then all that holds the values."""
        (plans, layouts), recipe = self._plans(listing), self._recipe
        try:
            found = METHODS[recipe.method].run(Task(source, source.data, listing, layouts, recipe))
        except BreakdownError as error:
            explain(error, source, listing, recipe, options.scale)
        dtype, upload = source.data.dtype, self._own[0].analysis.backend.persistent
        assert found.upper is not None
        values = upload(found.lower), upload(found.upper)
        first, second = ({plan: data} for plan, data in zip(plans, values, strict=True))
        lower = partial(PreparedTriangle, self._planned[0], values[0], dtype, options)
        if listing.flip is not None:  # Both plans are L's.
            return lower(first | second), None, found.shift
        upper = PreparedTriangle(self._planned[1], values[1], dtype, options, second)
        return lower(first), upper, found.shift

    def _prepared(self, side: int, factor: Triangle, options: Options) -> PreparedTriangle:
        if side < len(self._own):
            self._own[side].keeps_maps = True
            return PreparedTriangle(self._own[side], factor.data, factor.dtype, options)
        lower = self._own[0].analysis
        return PreparedTriangle.of(factor.in_order(lower.sparsity.order), options, lower.backend)

    def prepared(self, A: Any, options: Options) -> Prepared:
        """For a matrix from ``as_matrix``."""
        (source, listing), recipe = self._read(A), self._recipe
        listing.refuse_strays(source)
        direct = METHODS[recipe.method].fills_layouts and recipe.precision is None
        if direct and _stays_double(source.data.dtype, options):
            return self._into_plans(source, listing, options)
        lower, upper, shift = factorise(source, listing, recipe, options.scale)
        second = self._prepared(1, upper, options) if upper else None
        return self._prepared(0, lower, options), second, shift

    def shared_with(
        self, lower: PreparedTriangle, upper: PreparedTriangle | None
    ) -> "Refactoriser":
        """This one, unless SSOR gained or lost its U."""
        factors = [lower, upper] if upper else [lower]
        if len(factors) == len(self._own):
            return self
        structure = self.structure._replace(upper=upper.sparsity if upper else None)
        return Refactoriser(structure, self._recipe, factors)

    @property
    def arrays(self) -> list[Any]:
        arrays = [self.structure.order, *self.structure.is_fill]
        arrays += [array for gatherer in self._own + self._planned for array in gatherer.arrays]
        if last := self._last:
            listing = last.listing
            arrays += *last[:2], *listing.upper.arrays, *listing.sources, listing.strays
            arrays += [listing.flip]
        if self._targets:
            arrays += [array for layout in self._targets[1] for array in layout]
        return arrays


def _stays_double(dtype: DType, options: Options) -> bool:
    storage = options.storage_for(dtype)
    return component(dtype) == storage == FLOAT64 and not options.may_normalise


def _with_upper_of(matrix: Any, structure: Structure, recipe: Recipe) -> Structure:
    """SSOR of a Hermitian matrix kept no U, so that of a new matrix can have any pattern."""
    return structure._replace(upper=structure_of(matrix, recipe, structure.order, False).upper)
