"""The analysis of a preconditioner: the plans of its two solves, and how factors get into them."""

from functools import partial
from typing import Any

from .._backends.base import Answer, Backend
from .._backends.cpu.threads import together
from .._data.options import Options
from .._data.progress import announce
from .._data.sparsity import Sparsity
from .._data.triangle import Triangle
from .._factor.factor_map import Solves
from .._factor.factors import Factors
from .._factor.symbolic import Structure
from .._solve.analysis import Analysis, Maps
from .._solve.values import Values
from .._types import Array


class Plans:
    """An analysis for each triangle of a structure, which all its sets of factors share."""

    def __init__(self, structure: Structure, options: Options, backend: Backend) -> None:
        """Plan both solves. L's tiling, in reverse, serves a U that mirrors it."""
        orders, self.backend = structure.frame.orders, backend
        # Whether the plans follow the frame's order themselves, so that it needs no stages.
        self.is_folded = bool(orders and orders[0] is orders[1] and backend.folds_order)
        order = orders[0] if orders and self.is_folded else None
        self._analyses = [Analysis(part.in_order(order), backend) for part in structure.triangles]
        (lower, *upper), threads = self._analyses, backend.setup_threads(structure.lower.nnz)
        # ``load`` makes these after the first factors, since most preconditioners get no second.
        self._maps: list[Maps | None] = [None, None]
        announce(lower.sparsity.nnz, "planning the factors for %s", backend.name)

        def tile_upper() -> tuple[Sparsity, Answer, Any]:
            """U; whether it mirrors L; and its own tiling, if that is known to be needed."""
            own = upper[0].sparsity if upper else lower.transposed(hold=True)[0]
            is_mirror = not upper or upper[0].is_transpose_of(lower.sparsity)
            return own, is_mirror, backend.tile(own, 1) if is_mirror is False else None

        # A GPU's answer comes along with one that L's tiling waits for.
        steps: list[Any] = [tile_upper, partial(backend.tile, lower.sparsity, 1)]
        (triangle, is_mirror, own), tiling = together(steps, threads)
        if own is None and not is_mirror:
            own = backend.tile(triangle, 1)
        tiled = (lower.sparsity, tiling), (triangle, tiling if is_mirror else own)
        first, second = together([partial(backend.plan, *each) for each in tiled], threads)
        lower.adopt(first, second if is_mirror else None)
        if upper:
            upper[0].adopt(second, first if is_mirror else None)
        known = lower.sparsity if upper and is_mirror else None
        transposed = partial(self._analyses[-1].transposed, known=known)
        self.solves = Solves((first, second), transposed, options, threads)

    def load(self, factors: Factors[Array], is_packed: bool = False) -> Factors[Values]:
        """The factors in their plans, L^H's included, so that no application waits for anything.

        Unless a kernel has packed them, they are in their sparsities' order, and are rounded here.
        The first call ends the set-up, and lets go of the transpose that its steps have shared.
        """
        (plans, _, options, threads), analyses = self.solves, self._analyses
        each, dtype = zip(analyses, self._maps, factors.parts, strict=False), factors.lower.dtype
        if is_packed:
            first, second = map(analyses[0].for_solves, factors.parts)
            arrays = [{plans[0]: first}, {plans[1]: second}]
            arrays = arrays if analyses[1:] else [arrays[0] | arrays[1]]  # Both are then L's.
            lower, *upper = (
                Values(own, maps, dtype, options, arrays.pop(0)) for own, maps, _ in each
            )
        else:
            load = partial(
                Values.from_triangle, options=options, with_transpose=not factors.parts[1:]
            )
            steps = [partial(load, own, m, Triangle(own.sparsity, a, dtype)) for own, m, a in each]
            lower, *upper = together(steps, threads)
        if not self._maps[0]:
            self._maps, analyses[-1].held = [*map(Maps, analyses)], None
        return Factors(lower, upper[0] if upper else None, factors.report)
