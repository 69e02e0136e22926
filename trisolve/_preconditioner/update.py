"""New values for a preconditioner: the numeric step alone, through maps that are built once."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._backends.base import Answer, ArrayOps, Backend, Plan
from .._backends.choose import backend_at
from .._backends.cpu.ops import HOST
from .._backends.cpu.threads import together
from .._backends.cuda.incomplete import Schedule
from .._backends.cuda.plan import CudaPlan
from .._data.arrays import like, on_device, to_host
from .._data.formats import FLOAT64, component, numeric
from .._data.options import Options
from .._data.sparsity import Permutation
from .._data.triangle import check_size, outside_pattern
from .._factor.equilibration import is_equilibrated
from .._factor.factor_map import FactorMap, nonzero_among
from .._factor.factorise import Factors, Report, factorise, refuse_unread, source_of
from .._factor.methods import METHODS
from .._factor.prepared import scaled_anew
from .._factor.recipe import Recipe
from .._factor.symbolic import Structure, with_upper_of
from .._factor.task import Checks, Packing, Task
from .._solve.analysis import PATTERN_ORDER, Analysis, Maps, Transposition
from .._solve.input_map import InputMap, Listing
from .._solve.reading import Source
from .._solve.values import Values
from .._types import Array, DType, Matrix
from .stability import Gauge, Probe, first_probe

Made = TypeVar("Made")


class LoadedFactors(NamedTuple):
    """Factors as their plans hold them, where ``Factors`` has them in their sparsities' order."""

    values: Sequence[Values]  # Those of L, and of U unless it is the adjoint of L.
    report: Report


class _Known(NamedTuple):
    """The maps from the last matrix to its own sorted pattern, and from there to the factors."""

    input_map: InputMap
    pattern: Source  # Without values.
    factor_map: FactorMap


class _OtherListingError(Exception):
    """A matrix lists its entries in another way than the last one did."""


class Refactoriser:
    """What a preconditioner shares with those that ``with_values`` makes from it.

    It has an analysis for each triangle of the structure. Call everything inside
    ``backend.active()``. Threads may race here as in ``Analysis``.
    """

    def __init__(
        self, recipe: Recipe, structure: Structure, analyses: list[Analysis], on_host: bool = False
    ) -> None:
        self.recipe, self.structure, self._analyses = recipe, structure, analyses
        self._maps = [*map(Maps, analyses)]
        self._last: _Known | None = None
        self._planned: tuple[list[Plan], list[Packing]] | None = None
        self.gauge = Gauge(structure, recipe)
        # Those of the numeric step.
        self._ops: ArrayOps = HOST if on_host or recipe.needs_host else analyses[0].ops

    @classmethod
    def of(
        cls, recipe: Recipe, structure: Structure, folded: Permutation | None, backend: Backend
    ) -> "Refactoriser":
        """With new analyses, whose plans follow the ``folded`` order."""
        on_gpu = backend.sets_up(structure.lower)
        structure = structure.moved(backend.persistent if on_gpu else to_host)
        parts = (part.in_order(folded) for part in structure.triangles)
        return cls(recipe, structure, [Analysis(part, backend) for part in parts])

    def structure_on_host(self) -> Structure:
        if not on_device(self.structure.lower.indices):
            return self.structure
        with (backend := self._analyses[0].backend).active(), backend.setup_stream():
            return self.structure.moved(to_host)

    @property
    def is_folded(self) -> bool:
        return self._analyses[0].sparsity.permutation is not None

    def transposition(self) -> Transposition | None:
        """That of L, for the factorisation and a plan to share. A GPU's memory is too scarce."""
        lower = self._analyses[0]
        return lower.transposition() if lower.backend.name == "cpu" else None

    def factor_map(self, source: Source) -> FactorMap:
        """The map for a matrix, in its memory."""
        structure = self.structure.moved(lambda array: like(source.indices, array))
        found = FactorMap.of(source, structure, self.recipe, self.transposition())
        if not (on_device(source.indices) and METHODS[self.recipe.method].takes_packings):
            return found
        plan = self._analyses[0].first[0]
        assert isinstance(plan, CudaPlan)
        return found._replace(
            schedule=Schedule.of(found.lower, found.upper, found.flip, plan.levels)
        )

    def load(
        self, factors: Factors, options: Options, is_first: bool, probed: Source | None = None
    ) -> tuple[LoadedFactors, Probe | None]:
        """Round factors for their plans, that of L^H included, so that no application waits.

        Meanwhile another thread can make the probe for the matrix that they are the factors of.
        """
        alone, steps = factors.upper is None, list[Callable[[], Any]]()
        if probed:
            steps.append(partial(first_probe, probed, self.structure, factors, self.recipe))
        for analysis, maps, own in zip(self._analyses, self._maps, factors.triangles, strict=False):
            kept = None if is_first else maps
            steps.append(partial(Values.from_triangle, analysis, kept, own, options, alone))
        values = together(steps, self._threads())
        probe = values.pop(0) if probed else None
        return LoadedFactors(values, factors.report), probe

    def _threads(self) -> int:
        return self._analyses[0].backend.setup_threads(self.structure.lower.nnz)

    def plan_beside(self, work: Callable[[], Made]) -> Made:
        """Return ``work()``. Meanwhile any spare threads make the plans, which need no values."""
        lower, *upper = self._analyses
        steps: list[Callable[[], Any]] = [work]
        if (threads := self._threads()) > 1:
            steps.append(partial(lower.plan, False))
            if self.recipe.method != "ssor":  # Its values decide whether it keeps a U.
                steps.append(partial(upper[0].plan, False) if upper else partial(lower.plan, True))
        return together(steps, threads)[0]

    def _with_known_upper(self, A: Matrix) -> "Refactoriser":
        """This one; or for SSOR from a pickle that lacks U's positions, one that takes A's."""
        if self.structure.upper or METHODS[self.recipe.method].hermitian:
            return self
        check_size(self.structure.lower, A.shape[0])
        source = source_of(A, self.recipe, backend_at(None))
        structure, (lower,) = with_upper_of(source, self.structure), self._analyses
        upper = structure.triangles[1].moved(lower.ops.persistent)
        analysis = Analysis(upper.in_order(lower.sparsity.permutation), lower.backend)
        return Refactoriser(self.recipe, structure._replace(upper=upper), [lower, analysis])

    def _learn(self, listing: Listing) -> _Known:
        """Validate a listing, and make its maps."""
        ops, backend = self._ops, self._analyses[0].backend
        source = source_of(
            listing.matrix, self.recipe, backend_at(None) if ops is HOST else backend
        )
        keep = np.array if ops is HOST else ops.persistent  # The index arrays may be the user's.
        pattern = Source(np.empty(0), keep(source.indices), keep(source.indptr), source.dtype)
        return _Known(
            InputMap.of(listing, pattern), pattern, self.factor_map(pattern).persistent(ops)
        )

    def _plans(self, factor_map: FactorMap) -> tuple[list[Plan], list[Packing]]:
        """The plans of the two solves with one vector, and where each keeps a factor's values."""
        if self._planned is None:
            flip, nnz = factor_map.flip, (factor_map.lower.nnz, factor_map.upper.nnz)
            first, lower = self._analyses[0].first
            second, upper = self._analyses[-1].plan(transpose=flip is not None, waits=True)
            (lower_slots, lower_size), (slots, size) = lower.slots(nnz[0]), upper.slots(nnz[1])
            slots, keep = slots if flip is None else slots[like(slots, flip)], self._ops.persistent
            packings = [Packing.of(keep(lower_slots), lower_size), Packing.of(keep(slots), size)]
            self._planned = [first, second], packings
        return self._planned

    def _into_plans(
        self, source: Source, factor_map: FactorMap, options: Options, checks: Checks
    ) -> LoadedFactors:
        """Let the kernel write the plans' own arrays, which is all that exact values need.

        The source has the map's scales in it already.
        """
        (plans, packings), recipe = self._plans(factor_map), self.recipe
        task = Task(source, source.data, factor_map, packings, recipe, checks)
        out = METHODS[recipe.method].run(task)
        assert out.upper is not None
        upload, dtype = self._analyses[0].for_solves, source.data.dtype
        lower, upper = {plans[0]: upload(out.lower)}, {plans[1]: upload(out.upper)}
        arrays = [lower, upper] if factor_map.flip is None else [lower | upper]  # Both are L's.
        each = zip(self._analyses, self._maps, arrays, strict=True)
        values = [Values(own, maps, dtype, options, a) for own, maps, a in each]
        return LoadedFactors(values, Report(out.shift, replaced=out.replaced))

    def _in_units_of(self, source: Source, known: _Known) -> tuple["Refactoriser", FactorMap]:
        """One that shares all with this but the scales, which the host finds; and its map."""
        new = copy(self)
        new.structure = scaled_anew(source.moved(to_host), self.recipe, self.structure)
        new.gauge, factor_map = Gauge(new.structure, self.recipe), new.factor_map(known.pattern)
        new._last = known._replace(factor_map=factor_map.persistent(self._ops))
        return new, factor_map

    def _factorise(
        self, listing: Listing, known: _Known, is_known: Answer, dtype: DType, options: Options
    ) -> "Update":
        """On a GPU, the work begins before it is certain that the listing is the known one."""
        (input_map, pattern, factor_map), recipe, data = known, self.recipe, listing.values()
        if entries := input_map.map_to(listing.ops, PATTERN_ORDER):
            data = listing.ops.gather(data, entries, data.dtype)
        data = self._ops.packed(self._ops.fetched(data), data.dtype)
        source = Source(data, pattern.indices, pattern.indptr, dtype)
        is_outside = nonzero_among(source, factor_map.outside)
        is_read = nonzero_among(source, factor_map.probe)

        def check() -> None:
            if not is_known:
                raise _OtherListingError
            if is_outside:
                raise outside_pattern(factor_map.first_outside(source))

        checks, shared = Checks((is_known, is_outside, is_read), check), self
        scaled = factor_map.scaled(source)
        if factor_map.scales is not None and not is_equilibrated(scaled):
            check()
            shared, factor_map = self._in_units_of(source, known)
            scaled = factor_map.scaled(source)
        packs = METHODS[recipe.method].takes_packings and recipe.precision is None
        if packs and _kept_as_written(source.data, options):
            loaded = self._into_plans(scaled, factor_map, options, checks)
        else:
            factors = factorise(source, factor_map, recipe, options.scale, checks)
            loaded, _ = self.load(factors, options, is_first=False)
        refuse_unread(source, recipe, is_read)
        return Update(loaded, shared, source)

    def factorise(self, A: Matrix, options: Options) -> "Update":
        """Return A's factors, or raise as the builder would.

        Where a GPU lacks the memory for the numeric step, the host takes that over.
        """
        shared = self._with_known_upper(A)
        try:
            return shared._for_matrix(A, options)
        except MemoryError:
            if shared._ops is HOST:
                raise
        shared = Refactoriser(self.recipe, shared.structure, shared._analyses, on_host=True)
        return shared._for_matrix(A, options)

    def _for_matrix(self, A: Matrix, options: Options) -> "Update":
        check_size(self.structure.lower, A.shape[0])
        listing, dtype = Listing.of(A, self._analyses[0].backend, self._ops), numeric(A.dtype, "A")
        if (last := self._last) and (is_known := last.input_map.recognises(listing)) is not False:
            with suppress(_OtherListingError):
                return self._factorise(listing, last, is_known, dtype, options)
        last = self._last = self._learn(listing)
        return self._factorise(listing, last, True, dtype, options)


class Update(NamedTuple):
    loaded: LoadedFactors
    shared: Refactoriser  # What their preconditioner shares.
    source: Source  # The matrix that they are the factors of.


def _kept_as_written(data: Array, options: Options) -> bool:
    """Whether the factors of these values are kept as the kernel writes them, with no scaling."""
    written = component(data.dtype) if on_device(data) else FLOAT64
    storage = options.storage_for(data.dtype)
    return component(data.dtype) == storage == written and not options.may_normalise
