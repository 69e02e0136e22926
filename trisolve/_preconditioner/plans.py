"""The analysis of a preconditioner: the plans of its two solves, and how factors get into them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._backends.base import Backend
from .._backends.cpu.threads import together
from .._data.options import Options
from .._data.progress import announce
from .._data.sparsity import Sparsity
from .._data.triangle import Triangle
from .._factor.factor_map import FactorMap, Packing
from .._factor.factors import Factors
from .._factor.symbolic import Structure
from .._solve.analysis import Analysis, Maps
from .._solve.reading import Source
from .._solve.values import Values
from .._types import Array


class Plans:
    """An analysis for each triangle of a structure, which all its sets of factors share.

    Call everything inside ``backend.active()``. Threads may race here as in ``Analysis``.
    """

    def __init__(self, structure: Structure, options: Options, backend: Backend) -> None:
        """It keeps the structure's arrays, and plans nothing yet."""
        orders, self.options, self.backend = structure.frame.orders, options, backend
        # Whether the plans follow the frame's order themselves, so that it needs no stages.
        self.is_folded = bool(orders and orders[0] is orders[1] and backend.folds_order)
        order = orders[0] if orders and self.is_folded else None
        self._analyses = [Analysis(part.in_order(order), backend) for part in structure.triangles]
        self._maps = [*map(Maps, self._analyses)]
        self._threads = backend.setup_threads(structure.lower.nnz)
        # All the steps up to the first factors share it. It is too large to keep any longer.
        self._first_transposition: object = self._analyses[-1].transposition()

    def _second_triangle(self) -> Sparsity:
        """U, which is the transpose of L if the structure has none."""
        lower, *upper = self._analyses
        return upper[0].sparsity if upper else lower.transposition()()[0]

    def _plan(self, *beside: Callable[[], Any]) -> list[Any]:
        """Plan both solves. Returns the results of some other steps, for any spare threads.

        L's tiling, in reverse, serves a U that mirrors it. Each then has its transpose's plan too.
        """
        backend, (lower, *upper) = self.backend, self._analyses
        announce(lower.sparsity.nnz, "planning the factors for %s", backend.name)

        def own_tiling() -> list[Any]:
            second = self._second_triangle()
            is_mirrored = not upper or upper[0].is_transpose_of(lower.sparsity)
            return [] if is_mirrored else [backend.tile(second, 1)]

        steps: list[Callable[[], Any]] = [partial(backend.tile, lower.sparsity, 1), own_tiling]
        tiling, own = together(steps, self._threads)
        steps = [
            partial(backend.plan, self._second_triangle(), own[0] if own else tiling),
            partial(backend.plan, lower.sparsity, tiling),
        ]
        second, first, *results = together([*steps, *beside], self._threads)
        lower.adopt(first, None if own else second)
        if upper:
            upper[0].adopt(second, None if own else first)
        return results

    def factor_map(self, structure: Structure, pattern: Source, backend: Backend) -> FactorMap:
        """The map from a matrix on this back end to the plans. The first call makes those too."""
        transposed = self._analyses[-1].transposition()
        make = partial(FactorMap.of, pattern, structure, backend, transposed)
        (found,) = self._plan(make) if self._first_transposition else (make(),)
        plans = self._analyses[0].first[0], self._analyses[-1].plan(not structure.upper)[0]
        positions = found.lower, found.upper, found.flip, transposed
        steps = [partial(backend.schedule, *positions, plans[0])]
        if structure.recipe.is_plain_elimination and self.options.keeps(pattern.data.dtype):
            triangles = self._analyses[0].sparsity, self._second_triangle()
            steps += [partial(plan.slots, own) for plan, own in zip(plans, triangles, strict=True)]
        schedule, *slots = together(steps, self._threads)
        packing = Packing([backend.fetched(own) for own, _ in slots], [size for _, size in slots])
        return found._replace(schedule=schedule, packing=packing if slots else None)

    def load(self, factors: Factors[Array], is_packed: bool = False) -> Factors[Values]:
        """The factors in their plans, L^H's included, so that no application waits for anything.

        Unless a kernel has packed them, they are in their sparsities' order, and are rounded here.
        """
        maps: list[Maps | None] = [*self._maps]
        if self._first_transposition:
            maps = [None, None]  # Most preconditioners get no other factors, which would use them.
            if not self._analyses[0].is_planned:
                self._plan()
        lower, *upper = (self._packed if is_packed else self._rounded)(factors, maps)
        self._first_transposition = None
        return Factors(lower, upper[0] if upper else None, factors.report)

    def _packed(self, factors: Factors[Array], maps: list[Maps | None]) -> list[Values]:
        lower, *upper = analyses = self._analyses
        plans = lower.first[0], analyses[-1].plan(transpose=not upper)[0]
        first, second = (
            {p: lower.for_solves(a)} for p, a in zip(plans, factors.parts, strict=True)
        )
        each = zip(analyses, maps, [first, second] if upper else [first | second], strict=False)
        return [
            Values(own, m, factors.lower.dtype, self.options, arrays) for own, m, arrays in each
        ]

    def _rounded(self, factors: Factors[Array], maps: list[Maps | None]) -> list[Values]:
        alone, steps = factors.upper is None, []
        for own, kept, data in zip(self._analyses, maps, factors.parts, strict=False):
            triangle = Triangle(own.sparsity, data, data.dtype)
            steps.append(partial(Values.from_triangle, own, kept, triangle, self.options, alone))
        return together(steps, self._threads)
