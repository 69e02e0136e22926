"""New values for a preconditioner: the numeric step alone, through maps that are built once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._backends.base import Plan
from .._data.arrays import to_host
from .._data.formats import FLOAT64, component, numeric
from .._data.options import Options
from .._data.triangle import Triangle, check_size
from .._solve.analysis import PATTERN_ORDER, Analysis, Maps
from .._solve.input_map import InputMap, Listing
from .._solve.values import Values
from .._types import DType, Matrix
from .factorise import Factors, explained, factorise, source_of, warn_if_unread
from .methods import METHODS, BreakdownError, Packing, Source, Task
from .recipe import Recipe
from .structure import FactorMap, Structure, with_upper_of


class LoadedFactors(NamedTuple):
    """Factors as their plans hold them, where ``Factors`` has them on the host."""

    values: Sequence[Values]  # Those of L, and of U unless it is the adjoint of L.
    shift: float | None
    underflows: int = 0  # As in ``Factors``.


class _Known(NamedTuple):
    """The maps from the last matrix to its own sorted pattern, and from there to the factors."""

    input_map: InputMap
    pattern: sp.csr_array
    factor_map: FactorMap


class Refactoriser:
    """What a preconditioner shares with those that ``with_values`` makes from it.

    It has an analysis for each triangle of the structure. Call everything inside
    ``backend.active()``. Threads may race here as in ``Analysis``.
    """

    def __init__(self, recipe: Recipe, structure: Structure, analyses: list[Analysis]) -> None:
        self.recipe, self.structure, self._analyses = recipe, structure, analyses
        self._maps = [*map(Maps, analyses)]
        self._last: _Known | None = None
        self._planned: tuple[list[Plan], list[Packing]] | None = None

    def load(self, factors: Factors, options: Options, is_first: bool) -> LoadedFactors:
        """Round factors for their plans, that of L^H included, so that no application waits."""
        values, alone = [], factors.upper is None
        for analysis, maps, own in zip(self._analyses, self._maps, factors.triangles, strict=False):
            triangle = Triangle(analysis.sparsity, own.data, own.dtype)
            kept = None if is_first else maps
            values.append(Values.from_triangle(analysis, kept, triangle, options, alone))
        return LoadedFactors(values, factors.shift, factors.underflows)

    def with_known_upper(self, A: Matrix) -> "Refactoriser":
        """This one; or for SSOR from a pickle that lacks U's positions, one that takes A's."""
        if self.structure.upper or METHODS[self.recipe.method].hermitian:
            return self
        check_size(self.structure.lower, A.shape[0])
        structure = with_upper_of(source_of(A, self.recipe).to_scipy(), self.structure)
        (lower,), upper = self._analyses, structure.triangles[1]
        analysis = Analysis(upper.in_order(lower.sparsity.permutation), lower.backend)
        return Refactoriser(self.recipe, structure, [lower, analysis])

    def _read(self, A: Matrix) -> tuple[Source, FactorMap]:
        """A's values in sorted order on the host, and the map from there to the factors."""
        check_size(self.structure.lower, A.shape[0])
        listing, last = Listing.of(A, self._analyses[0].backend), self._last
        if not (last and last.input_map.recognises(listing)):
            pattern = source_of(listing.matrix, self.recipe).to_scipy().copy()
            pattern.data = np.broadcast_to(True, pattern.nnz)  # Its values take no memory.
            factor_map = FactorMap.of(pattern, self.structure, self.recipe)
            last = self._last = _Known(InputMap.of(listing, pattern), pattern, factor_map)
        data, (input_map, pattern, factor_map) = listing.values(), last
        data = to_host(input_map.gather(listing.ops, data, PATTERN_ORDER, data.dtype))
        return Source(data, pattern.indices, pattern.indptr, numeric(A.dtype, "A")), factor_map

    def _plans(self, factor_map: FactorMap) -> tuple[list[Plan], list[Packing]]:
        """The plans of the two solves with one vector, and where each keeps a factor's values."""
        if self._planned is None:
            flip, nnz = factor_map.flip, (factor_map.lower.nnz, factor_map.upper.nnz)
            first, lower = self._analyses[0].first
            second, upper = self._analyses[-1].plan(transpose=flip is not None)
            (lower_slots, lower_size), (slots, size) = lower.slots(nnz[0]), upper.slots(nnz[1])
            packings = [Packing.of(lower_slots, lower_size)]
            packings.append(Packing.of(slots if flip is None else slots[flip], size))
            self._planned = [first, second], packings
        return self._planned

    def _into_plans(self, source: Source, factor_map: FactorMap, options: Options) -> LoadedFactors:
        """Let the kernel write the plans' own arrays, which is all that exact values need."""
        (plans, packings), recipe = self._plans(factor_map), self.recipe
        task = Task(source, source.data, factor_map, packings, recipe)
        try:
            out = METHODS[recipe.method].run(task)
        except BreakdownError as error:
            raise explained(error, source, factor_map, recipe, options.scale) from None
        assert out.upper is not None
        upload, dtype = self._analyses[0].backend.persistent, source.data.dtype
        lower, upper = {plans[0]: upload(out.lower)}, {plans[1]: upload(out.upper)}
        arrays = [lower, upper] if factor_map.flip is None else [lower | upper]  # Both are L's.
        each = zip(self._analyses, self._maps, arrays, strict=True)
        return LoadedFactors(
            [Values(own, maps, dtype, options, a) for own, maps, a in each], out.shift
        )

    def factorise(self, A: Matrix, options: Options) -> LoadedFactors:
        """Return A's factors, or raise as the builder would."""
        (source, factor_map), recipe = self._read(A), self.recipe
        factor_map.refuse_outside(source)
        warn_if_unread(source, factor_map, recipe)
        packs = METHODS[recipe.method].takes_packings and recipe.precision is None
        if packs and _stays_double(source.data.dtype, options):
            return self._into_plans(source, factor_map, options)
        factors = factorise(source, factor_map, recipe, options.scale)
        return self.load(factors, options, is_first=False)


def _stays_double(dtype: DType, options: Options) -> bool:
    """Whether factors of this dtype are kept as the kernel writes them, and need no scaling."""
    storage = options.storage_for(dtype)
    return component(dtype) == storage == FLOAT64 and not options.may_normalise
