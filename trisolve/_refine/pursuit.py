"""Iterating on one right-hand side until its x passes the test of ``tolerance``, or cannot.

A loop runs until its own residual is small enough, and then the true one is taken. If that is only
a little too large, the loop goes on. If rounding has parted the two, a new loop starts from the
true one. A loop that gains too little is replaced by a more robust one: in double precision, then
gmres, then gmres that orthogonalises twice. A residual that is all rounding goes to ``settle``.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from .._data.formats import FLOAT64, component
from .._krylov.loop import Loop
from .._krylov.methods import Form
from .._krylov.operands import Given
from .._krylov.search import CYCLE, End, longest_cycle, search
from .._types import Array
from .doubt import settle
from .iterations import Aim
from .judge import largest
from .runs import ROUNDING, Settings
from .system import Column, Iterate, System
from .tolerance import Judged, Tolerance

_GAIN, _CYCLE_GAIN = 0.5, 0.95  # The most of the residual that a loop may leave; and gmres's cycle.
_USELESS = 1e8  # A first guess with a residual of so many times b is dropped.
_NEARLY_ROUNDING = 100  # So many times what rounding may leave can still be its work.
_WIDEST_IN_SINGLE = 1e15  # The spread of the rows' sizes.
_ROUGHLY, _MOST_ROUGH_LOOPS = 1e-3, 200  # The goal of each loop inside ``settle``, and how many.


class Pursuit:
    """Use it inside ``active()``. ``best`` is the answer once ``reason`` is "converged".

    ``method`` is None for a choice, and ``watch`` is called with x after each step.
    """

    def __init__(
        self,
        tolerance: Tolerance,
        x0: Array | None,
        method: str | None,
        watch: Callable[[Array], object] | None,
    ) -> None:
        self._tolerance, self._A, self._wanted, self._watch = tolerance, tolerance.A, method, watch
        self.history, self.methods, self.reason = list[float](), list[str](), ""
        self.best = tolerance.zero
        self._loop: Loop | None = None
        if x0 is not None and (at := tolerance.judged(x0)).norm < _USELESS:
            self.best = at
            self._shortfall(at)

    def _shortfall(self, at: Judged) -> float:
        """How many times too large the residual is. If it is not, this is the end."""
        if at.shortfall > 1:
            return at.shortfall
        if (doubt := self._tolerance.doubt(at)) > 1:
            return doubt
        rounded = self._tolerance.rounded(at)
        if 1 < rounded.shortfall < 2 and at.shortfall > 0.1:  # Its format may yet allow more.
            return 10 * at.shortfall
        self._accept(at, rounded)
        return 0.0

    def _accept(self, at: Judged, rounded: Judged) -> None:
        is_lost = rounded is not at and self._tolerance.is_lost_in_rounding(at, rounded)
        self.best, self.reason = rounded, "single precision" if is_lost else "converged"

    @property
    def is_over(self) -> bool:
        """Whether no other M could change the outcome."""
        return self.reason in ("converged", "single precision")

    def run(self, M: Given, allowed: int) -> None:
        """Go on from the best x with this M, until there have been so many steps in all."""
        A, self._M, self._allowed = self._A, M, allowed
        dtype = self._tolerance.b.dtype if A.spread > _WIDEST_IN_SINGLE else self._tolerance.dtype
        self._dtype = M.vector_dtype(dtype)
        method = self._wanted or ("cg" if self._suits_cg() else "gmres")
        self._form, self._loop = Form(method, length=min(CYCLE, len(A.sizes))), None
        self._level, self.reason = self._tolerance.rtol, ""
        while not self.reason:
            base = self.best
            end, at = self._run_loop(base)
            if not self.is_over:
                self._review(base, end, at)

    def _suits_cg(self) -> bool:
        return self._A.is_hermitian and self._M.is_hermitian(
            self._A.matrix(self._dtype), self._A.sizes
        )

    def _started(self, r: Array, size: float, weights: Array | None, anew: bool = False) -> Loop:
        if anew or not self._loop:
            self._loop = None  # Its vectors go first.
            operands = self._M.operands(self._A.matrix(self._dtype), self._A.mode)
            self._loop = Loop(operands, self._form, weights)
        if self.methods[-1:] != [self._form.method]:
            self.methods.append(self._form.method)
        self._loop.start(r, size if size > 1e-100 * self._tolerance.peak else largest(r))
        return self._loop

    def _search(
        self, loop: Loop, goal: float, sizes: list[float], shown: Callable[[], Array]
    ) -> End:
        watch, longest = self._watch, longest_cycle(loop, len(self._A.sizes), self._dtype.itemsize)
        end = search(
            loop,
            max(goal, float(np.finfo(self._dtype).eps)),
            self._allowed - len(self.history),
            sizes,
            longest,
            lambda: loop.form.method == "cg" and self._suits_cg(),
            None if watch is None else lambda: watch(shown()),
        )
        self._form = self._form._replace(length=loop.form.length)
        return end

    def _run_loop(self, base: Judged) -> tuple[End, Judged]:
        """Run one loop from the base, for as long as its residual is true and it has room."""
        tolerance, sizes = self._tolerance, list[float]()
        loop = self._started(base.residual, base.plain * tolerance.peak, tolerance.weights)
        goal = min(self._level / base.norm, _GAIN / 2)
        while True:
            taken = loop.steps
            end = self._search(loop, goal, sizes, lambda: base.x + loop.solution())
            self.history += [base.norm * size for size in sizes[taken:]]
            at = tolerance.judged(base.x + loop.solution()) if loop.steps else base
            shortfall = self._shortfall(at)
            if self.is_over or end is not End.GOAL or not at.norm < 2 * base.norm * loop.size:
                return end, at
            # A power of two, so that a library's last bits in the judge cannot change a step.
            goal = loop.size * 2.0 ** -math.ceil(math.log2(min(1.2 * shortfall, 1e8)))
            self._level = min(self._level, goal * base.norm)
            if loop.is_full or loop.is_broken or (at.roundings <= 1 < at.shortfall):
                return end, at
            if goal < np.finfo(self._dtype).eps:
                return end, at

    def _review(self, base: Judged, end: End, at: Judged) -> None:
        """Keep the better x, and decide how to go on."""
        form, is_finite = self._form, at.norm < math.inf
        is_gmres = form.method == "gmres"
        has_gained = at.norm < (_CYCLE_GAIN if end is End.FULL else _GAIN) * base.norm
        if at.norm < base.norm:
            self.best = at
        if len(self.history) >= self._allowed:
            self.reason = "maxiter"
        elif at.roundings <= 1 < at.shortfall and at.norm < 1:
            self._settle(at)
        elif end is End.STAGNATION or (end is End.BREAKDOWN and form.method == "cg"):
            self._form, self._loop = form._replace(method="gmres"), None
        elif has_gained:
            pass
        elif at.roundings <= _NEARLY_ROUNDING and component(self._dtype) == FLOAT64:
            self._settle(at)
        elif component(self._dtype) != FLOAT64:
            self._dtype, self._loop = self._tolerance.b.dtype, None
        elif not (is_gmres and form.is_careful):
            self._form, self._loop = form._replace(method="gmres", is_careful=is_gmres), None
        else:
            self.reason = "stagnation" if is_finite else "not finite"

    def _settle(self, at: Judged) -> None:
        """Go on with exact residuals, as ``refine`` does for an x that is in doubt."""
        tolerance, self._dtype = self._tolerance, self._tolerance.b.dtype
        system = self._A.system(self._dtype)
        b, rtol = system.column(tolerance.b), max(tolerance.rtol, 10 * ROUNDING)
        steps = partial(self._rough_solves, at)
        settings = Settings(steps, rtol, _MOST_ROUGH_LOOPS, _MOST_ROUGH_LOOPS, patience=2)
        run = settle(system, settings, b, system.start(b, at.x).x)
        try:
            while True:
                next(run)
        except StopIteration as end:
            x, reason = end.value
        if (
            reason == "converged"
            and (at := tolerance.judged(system.solution(b.peak, x))).roundings <= 1
        ):
            self._accept(at, tolerance.rounded(at))
        else:
            self.reason = "maxiter" if len(self.history) >= self._allowed else "singular"

    def _rough_solves(
        self, resting: Judged, system: System, b: Column, at: Iterate, aim: Aim
    ) -> Iterator[Iterate]:
        """Iterative refinement, with a loop in the place of M. The caller's x rests meanwhile."""
        weights = aim.weights / system.weights
        weights = system.xp.maximum(weights / largest(weights), 1e-140)

        def solve(r: Array) -> Array:
            loop, sizes = self._started(r, 0.0, weights, anew=True), list[float]()
            end = self._search(loop, _ROUGHLY, sizes, lambda: resting.x)
            self.history += [resting.norm] * len(sizes)
            if end in (End.BREAKDOWN, End.STAGNATION):
                self._form = self._form._replace(method="gmres", is_careful=True)
            return loop.solution() if loop.steps else 0 * r

        while len(self.history) < self._allowed and 0 < largest(at.residual) < math.inf:
            yield (at := system.corrected(b, at, system.solved(solve, at.residual)))
