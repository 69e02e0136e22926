"""Iterating on one right-hand side until its x passes the test of ``tolerance``, or cannot.

A loop runs until its own residual is small enough, and then the true one is taken. If that is only
a little too large, the loop goes on. If rounding has parted the two, a new loop starts from the
true one. A loop that gains too little is replaced by a more robust one: in double precision, then
gmres, then gmres that orthogonalises twice. A residual that is all rounding goes to ``settle``.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from .._data.formats import FLOAT64, component
from .._krylov.loop import Loop, Operands
from .._krylov.methods import Form
from .._krylov.operands import Given
from .._krylov.search import CYCLE, End, first_form, longest_cycle, search
from .._types import Array
from .doubt import settle
from .iterations import Aim
from .judge import largest
from .runs import ROUNDING, Settings
from .system import Column, Iterate, System
from .tolerance import MOST_ROUNDING, Judged, Tolerance

_GAIN, _CYCLE_GAIN = 0.5, 0.95  # The most of the residual that a loop may leave; and gmres's cycle.
_USELESS = 1e8  # A first guess with a residual of so many times b is dropped.
_NEARLY_ROUNDING = 100  # So many times what rounding may leave can still be its work.
_SPILL = 10  # How many times more one norm must grow than another, to count as misleading.
_WIDEST_IN_SINGLE = 1e15  # The spread of the rows' sizes.
_ROUGHLY, _MOST_ROUGH_LOOPS = 1e-3, 200  # The goal of each loop inside ``settle``, and how many.
HORIZON = 8  # No forecast is for more than so many times the steps that it rests on.


class Pace(NamedTuple):
    """How a pursuit fares with its present M."""

    taken: int
    left: float  # The forecast, by the rate of the later half of those steps.
    basis: int  # The vectors that a step of gmres works on; 0 for the other methods.

    @property
    def has_end_in_sight(self) -> bool:
        return self.left < HORIZON * self.taken

    @property
    def outlook(self) -> str:
        return f"about {self.left:.0f} steps to go" if self.has_end_in_sight else "no end in sight"


# It is asked before the first step, and returns the steps until it is asked again; 0 ends the run.
Review = Callable[[Pace], int]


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
        self.is_transposed = tolerance.A.mode[0]
        self.is_indefinite = False  # Whether cg has broken down.
        if x0 is not None and (at := tolerance.judged(x0)).scaled < _USELESS:
            self.best = at
            self._shortfall(at)
        self._first = self.best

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

    @property
    def is_hopeless(self) -> bool:
        """Whether the system is seen to have no solution, and so ends here."""
        if found := self._tolerance.is_unbalanced:
            self.reason = "singular"
        return found

    @property
    def applications(self) -> int:
        """Of M, in a step of the present method."""
        return 2 if self.methods[-1:] == ["bicgstab"] else 1

    @property
    def share_left(self) -> float:
        """That of the digits which were to be gained, but no less than a third."""
        goal = max(self._tolerance.rtol, ROUNDING)
        whole, left = (math.log(max(at.norm / goal, 2)) for at in (self._first, self.best))
        return min(max(left / whole, 1 / 3), 1)

    def run(self, M: Given, allowed: int, review: Review, usual: str = "gmres") -> None:
        """Go on from the best x with this M, until there have been so many steps in all.

        ``usual`` is the method, unless one is wanted or cg suits.
        """
        self._M, self._allowed, self._ask = M, allowed, review
        self._begun, self._loop, self.reason = len(self.history), None, ""
        try:
            if gap := review(Pace(0, 0, 0 if self._A.is_hermitian else CYCLE // 4)):
                self._due = self._begun + gap
                self._iterate(usual)
        finally:
            del self._ask  # It refers to this pursuit, and a cycle would keep all the arrays.

    def start_over(self) -> None:
        """From zero. No step can take a huge null vector out of an x."""
        self.best = self._tolerance.zero

    def _iterate(self, usual: str) -> None:
        A, M = self._A, self._M
        dtype = self._tolerance.b.dtype if A.spread > _WIDEST_IN_SINGLE else self._tolerance.dtype
        self._dtype = M.vector_dtype(dtype)
        self._prefers_gmres = False
        self._turn_to(self._wanted or ("cg" if self._suits_cg() else usual))
        while not self.reason:
            base = self.best
            end, at = self._run_loop(base)
            if not self.is_over:
                self._review(base, end, at)

    def _turn_to(self, method: str) -> None:
        self._form = self._form_of(method)
        self._weigh(
            self._first_weights() if self._form.method == "gmres" else self._tolerance.weights
        )

    def _weigh(self, weights: Array | None) -> None:
        self._weights, self._level, self._loop = weights, self._tolerance.rtol, None

    def _first_weights(self) -> Array | None:
        """gmres never lets its norm grow, so it stalls in one that hides its headway."""
        tolerance, base = self._tolerance, self.best
        # If the rows span more than M's format, it sees the small ones only after the large ones.
        if tolerance.weights is None or self._A.spread > self._M.span:
            return None
        # A small row's correction may leave far more than itself in the large rows.
        size = largest(base.residual) or 1.0
        at = tolerance.judged(base.x + size * self._operands().applied(base.residual / size))
        spills = at.norm * base.scaled > _SPILL * base.norm * max(at.scaled, base.scaled)
        return tolerance.by_rows if spills else tolerance.weights

    def _norm(self, at: Judged) -> float:
        """The one that the loops work in."""
        if self._weights is None:
            return at.plain
        return at.scaled if self._weights is self._tolerance.by_rows else at.norm

    def _operands(self) -> Operands:
        return self._M.operands(self._A.matrix(self._dtype), self._A.mode)

    def _form_of(self, method: str) -> Form:
        M, n = self._M, len(self._A.sizes)
        return first_form(method, M.is_noisy, n, self._dtype.itemsize, M.is_exact)

    def _suits_cg(self) -> bool:
        return self._A.is_hermitian and self._M.is_hermitian(
            self._A.matrix(self._dtype), self._A.sizes
        )

    def _started(self, r: Array, size: float, weights: Array | None, anew: bool = False) -> Loop:
        if anew or not self._loop:
            self._loop = None  # Its vectors go first.
            self._loop = Loop(self._operands(), self._form, weights)
        if self.methods[-1:] != [self._form.method]:
            self.methods.append(self._form.method)
        self._loop.start(r, size if size > 1e-100 * self._tolerance.peak else largest(r))
        return self._loop

    def _search(
        self,
        loop: Loop,
        goal: float,
        sizes: list[float],
        first: float | None,
        shown: Callable[[], Array],
        can_go_on: Callable[[], bool],
    ) -> End:
        """cg is sure to converge where it suits, however long it rests, if it ``can_go_on``.

        ``first`` is the norm that the sizes are shares of. None stands for an x that rests.
        """
        watch = self._watch
        while True:
            taken = len(sizes)
            end = search(
                loop,
                max(goal, self._eps),
                min(self._allowed, self._due) - len(self.history),
                sizes,
                longest_cycle(loop, len(self._A.sizes), self._dtype.itemsize),
                lambda: loop.form.method == "cg" and self._suits_cg() and can_go_on(),
                None if watch is None else lambda: watch(shown()),
            )
            self._form = loop.form
            self.history += [first * size if first else self.best.norm for size in sizes[taken:]]
            if end is not End.MAXITER or len(self.history) >= self._allowed:
                return end
            gap = self._ask(self._pace(is_resting=first is None))
            self._due = len(self.history) + gap
            self._allowed = self._allowed if gap else self._due

    def _pace(self, is_resting: bool) -> Pace:
        """While x rests, its residual shows no rate, and as many steps again are expected."""
        own, form = self.history[self._begun :], self._form
        half, quarter = len(own) // 2, len(own) // 4
        before, now = min(own[quarter : len(own) - half]), min(own[-quarter - 1 :])
        goal, left = max(self._level, self._eps), float(HORIZON * len(own))
        if is_resting or now <= goal:
            left = len(own) * is_resting
        elif now < before < math.inf:
            left = min(left, half * math.log(goal / now) / math.log(now / before))
        return Pace(len(own), left, form.length // 2 if form.method == "gmres" else 0)

    @property
    def _eps(self) -> float:
        return float(np.finfo(self._dtype).eps)

    def _gmres_gains(self, at: Judged) -> bool:
        """Whether one cycle, tried aside, would finish or is still gaining at its end.

        cg minimises an energy, in which small rows count for little.
        """
        loop = Loop(self._operands(), self._form_of("gmres"), self._weights)
        loop.start(at.residual, largest(at.residual))
        search(loop, 0.0, loop.form.length, sizes := list[float](), 0, bool, None)
        return bool(sizes) and sizes[-1] < max(_GAIN * sizes[len(sizes) // 2], 1 / at.shortfall)

    def _run_loop(self, base: Judged) -> tuple[End, Judged]:
        """Run one loop from the base, for as long as its residual is true and it has room."""
        tolerance, sizes, first = self._tolerance, list[float](), self._norm(base)
        loop = self._started(base.residual, base.plain * tolerance.peak, self._weights)
        goal = min(self._level / first, _GAIN / 2) if first else 0.0

        def found() -> Array:
            return base.x + loop.solution()

        def can_go_on() -> bool:
            """Until the rounding of A x comes near the residual, or gmres proves faster."""
            at = tolerance.judged(found())
            if not _NEARLY_ROUNDING * self._eps * at.growth < min(sizes) * base.norm:
                return False
            self._prefers_gmres = at.plain <= tolerance.rtol and self._gmres_gains(at)
            return not self._prefers_gmres

        while True:
            end = self._search(loop, goal, sizes, first, found, can_go_on)
            at = tolerance.judged(found()) if loop.steps else base
            shortfall = self._shortfall(at)
            if self.is_over or end is not End.GOAL:
                return end, at
            if not self._norm(at) < 2 * first * loop.size:
                return End.DRIFT, at
            # In coarse steps, so that a library's last bits in the judge cannot change a decision.
            goal = loop.size * 2.0 ** -(math.ceil(4 * math.log2(min(1.05 * shortfall, 1e8))) / 4)
            self._level = min(self._level, goal * first)
            is_spent = goal < self._eps or at.roundings <= 1 < at.shortfall
            if loop.is_full or loop.is_broken or is_spent:
                return end, at

    def _review(self, base: Judged, end: End, at: Judged) -> None:
        """Keep the better x, and decide how to go on."""
        form, is_double = self._form, component(self._dtype) == FLOAT64
        has_gained = self._norm(at) < (_CYCLE_GAIN if end is End.FULL else _GAIN) * self._norm(base)
        is_under_way = has_gained and end is End.FULL
        is_huge = is_double and at.roundings <= 1 and at.scaled > max(base.scaled, MOST_ROUNDING)
        if self._norm(at) < self._norm(base):
            self.best = at
        if len(self.history) >= self._allowed:
            self.reason = "maxiter"
        elif is_huge or (not is_under_way and self._tolerance.is_unbalanced):
            self.reason = "singular"
        elif at.roundings <= 1 < at.shortfall and at.scaled < 1:
            self._settle(at)
        elif self._weights is not self._tolerance.weights and not is_under_way:
            self._weigh(self._tolerance.weights)
        elif form.method == "cg" and (
            (end is End.BREAKDOWN and self._loop and self._loop.is_unsuited)
            or (end is End.STAGNATION and (self._prefers_gmres or not self._suits_cg()))
        ):
            self.is_indefinite |= end is End.BREAKDOWN and is_double
            self._turn_to("gmres")
        elif has_gained and (is_double or end is not End.STAGNATION):
            pass
        elif not is_double:
            self._dtype, self._loop = self._tolerance.b.dtype, None
        elif at.roundings <= _NEARLY_ROUNDING:
            self._settle(at)
        elif form.method != "gmres":
            self._turn_to("gmres")
        elif not form.is_careful:
            self._form, self._loop = form._replace(is_careful=True), None
        else:
            self.reason = "stagnation" if at.norm < math.inf else "not finite"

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

            def can_go_on() -> bool:
                """Until the rounding of A x comes near r, as it does if there is no solution."""
                return self._eps * largest(loop.solution()) < largest(r / self._A.sizes)

            end = self._search(loop, _ROUGHLY, sizes, None, lambda: resting.x, can_go_on)
            if loop.is_unsuited or end is End.STAGNATION:
                self._form = self._form_of("gmres")._replace(is_careful=True)
            return loop.solution() if loop.steps else 0 * r

        while len(self.history) < self._allowed and 0 < largest(at.residual) < math.inf:
            yield (at := system.corrected(b, at, system.solved(solve, at.residual)))
