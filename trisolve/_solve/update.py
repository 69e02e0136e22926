"""New values for a solver: read where they lie, checked, and gathered into its first plan."""

from functools import partial

from .._backends.base import UNSCALED, ArrayOps, Scaling
from .._backends.choose import where_room
from .._data.arrays import moved, to_host
from .._data.options import Options
from .._data.triangle import Triangle, check_size, outside_pattern, singular, triangle_of
from .._types import Array, DType, Matrix
from .analysis import PATTERN_ORDER, Analysis, Gatherer, Maps
from .input_map import InputMap, Listing
from .rounding import narrows, needs_shifts, stored_dtype
from .values import Values


class Updater:
    """What a solver shares with those that ``with_values`` makes from it."""

    def __init__(self, analysis: Analysis, unit: bool, check: bool) -> None:
        self._analysis, self.unit, self.check = analysis, unit, check
        self._maps = Maps(analysis)
        self._last: InputMap | None = None

    def values(self, A: Matrix, options: Options) -> Values:
        """Return A's values, or raise as a new solver would. Call it inside ``active()``."""
        sparsity = self._analysis.sparsity
        check_size(sparsity, A.shape[0])
        listing, input_map = Listing.of(A, self._analysis.backend, self._analysis.ops), self._last
        if not (input_map and input_map.recognises(listing)):
            mapped = partial(InputMap.of, listing, unit=self.unit, one_side=not self.check)
            input_map = self._last = where_room(mapped, sparsity)
        ops, data, dtype = listing.ops, listing.values(), listing.dtype
        if entry := input_map.outside_pattern(ops, data):
            if not sparsity.permutation:  # It has the advice for a matrix that is no such triangle.
                triangle_of(listing.matrix, sparsity.lower, self.unit, self.check)
            raise outside_pattern(entry)
        exact = self._exact(input_map, ops, data, dtype, options)
        return exact or self._rounded(input_map, data, dtype, options)

    def _exact(
        self, listed: InputMap, ops: ArrayOps, data: Array, dtype: DType, options: Options
    ) -> Values | None:
        """The values, unless they must be rounded or scaled."""
        analysis, stored = self._analysis, stored_dtype(dtype, options)
        if narrows(dtype, options) or (listed.has_sums and stored.itemsize < data.itemsize):
            return None
        gatherer: Gatherer = listed
        if listed.has_sums and stored != data.dtype:  # Duplicates add up before they widen.
            data = listed.gather(ops, data, PATTERN_ORDER, data.dtype)
            gatherer = self._maps.from_pattern
        plan, target = analysis.first
        array = gatherer.gather(ops, data, target, stored, persistent=True)
        if needs_shifts(ops, array, dtype, options):
            return None
        scaling = UNSCALED
        if options.may_normalise or not self.unit:  # In a plan, the diagonal lies close together.
            diagonal = self._maps.from_first.gather(ops, array, analysis.diagonal, stored)
            _refuse_zeros(ops, diagonal)
            scaling = Scaling(weights=ops.weights(diagonal)) if options.may_normalise else scaling
        array, scaling = analysis.for_solves(array), moved(scaling, analysis.backend.persistent)
        return Values(analysis, self._maps, dtype, options, {plan: array}, scaling)

    def _rounded(self, input_map: InputMap, data: Array, dtype: DType, options: Options) -> Values:
        """The values, rounded and scaled where the analysis lies."""
        analysis, ops = self._analysis, self._analysis.ops
        ordered = input_map.gather(ops, data := ops.fetched(data), PATTERN_ORDER, data.dtype)
        diagonal = self._maps.from_pattern.gather(ops, ordered, analysis.diagonal, data.dtype)
        _refuse_zeros(ops, diagonal)
        triangle = Triangle(analysis.sparsity, data.copy() if ordered is data else ordered, dtype)
        return Values.from_triangle(analysis, self._maps, triangle, options)


def _refuse_zeros(ops: ArrayOps, diagonal: Array) -> None:
    if ops.has_zero(diagonal):
        raise singular(int((to_host(diagonal) == 0).argmax()))
