"""How ``preconditioner`` climbs the ladder: with a test vector, for only as long as it must."""

import math

import numpy as np

from .._data.arrays import array_module
from .._data.formats import FLOAT64, promote
from .._data.noise import with_random_signs
from .._data.options import Options
from .._factor.faults import Cause, FactorError
from .._preconditioner import Preconditioner
from .._refine.judge import largest
from .._refine.pursuit import Pace, Pursuit
from .._refine.tolerance import Equations, Judged, Tolerance
from .account import Account, Held
from .choice import Chooser, Outlook, Record
from .climb import Climb
from .direct import factorisation, planned
from .incomplete import built
from .rungs import LEAST_SQUARES, NEARLY_EXACT, NO_FILL, RUNGS, SPLU
from .subject import Bounds, Subject

BOUNDS = Bounds(40, 10**7, 2 * 10**4, 10**10)
_SOLVES = 3  # Those that M is built for.
_TEST_SHARE, _SHORTEST_TEST = 0.25, 6  # A test takes this share of its set-up's price, or so many.
_CYCLE = 20  # SciPy's gmres starts afresh after so many steps, and may then stall.
_STABLE = 0.5  # Factors with a higher instability are in doubt.
_MOST_STEPS = 300  # With one M.


class _Norms(Tolerance):
    """Nobody reads x, so its norms are all that it must pass."""

    def doubt(self, at: Judged) -> float:
        return 0.0


def _test(A: Equations) -> Pursuit | None:
    """A system that has a solution; None if A's range leaves no room for one."""
    wide, xp = promote(A.source.data.dtype, FLOAT64), array_module(A.sizes)
    z = with_random_signs(1 / xp.sqrt(A.sizes)).astype(wide)
    b = A.negated_product(z, wide)
    if A.is_finite and 0 < (peak := largest(b)) < math.inf:
        return Pursuit(_Norms(A, b, peak, 1e-8, wide), None, None, None)
    return None


class Trial(Climb):
    """Its M has ``with_values`` and a recipe, unless only ``splu`` serves."""

    def __init__(self, subject: Subject) -> None:
        chooser = Chooser(subject, Account(), Record([], []), range(NO_FILL, SPLU))
        super().__init__(chooser, None, _SOLVES - 1)
        self._is_content = False

    def open(self) -> Held | None:
        """The CPU skips rungs by A's dominance, or else by the diameter of its graph."""
        chooser, account, subject = self._chooser, self._account, self._chooser.subject
        chooser.learn_traits()
        if subject.A.is_hermitian and not (subject.traits.sign or subject.traits.has_zero):
            self._skip_for_indefinite()
        elif subject.on_gpu:
            account.need = 2 * math.sqrt(subject.n)
            if held := chooser.made(self._forecasts.of_rung(NO_FILL), None):
                return held
        elif subject.traits.most_steps < 2 * _CYCLE:
            account.need = subject.traits.most_steps
        else:
            chooser.learn_diameter()
            account.need = account.guess
        return self._replacement()

    def _skip_for_indefinite(self) -> None:
        """Such an A has no other factors that are stable, unless it is a saddle point."""
        self._chooser.rungs = range(NEARLY_EXACT, SPLU)

    def _replacement(self) -> Held | None:
        if not (found := super()._replacement()) and SPLU not in self._chooser.rungs:
            self._chooser.rungs = range(SPLU, LEAST_SQUARES)
            return self._replacement()
        return found

    def _method(self, held: Held) -> str:
        return "gmres"

    def _gone_back(self) -> None:
        return None

    def _moves_on(self, held: Held) -> bool:
        """cg converges with Cholesky's factors in the end, unless A has proved indefinite."""
        if held.given.M._is_hermitian and self._pursuit.is_indefinite:
            self._chooser.note(f"A proved indefinite with {held.name}")
            self._account.is_indefinite = self._account.is_in_doubt = True
            self._skip_for_indefinite()
            self._chooser.tried.clear()
            self.held = None
            self._next = self._replacement()
            return self._next is not None
        self._is_content |= not self._next and held.given.M._is_hermitian
        return not self._is_content and super()._moves_on(held)

    def _review(self, pace: Pace) -> int:
        held, chooser = self.held, self._chooser
        assert held
        is_cholesky = held.given.M._is_hermitian
        if pace.taken >= _MOST_STEPS or (is_cholesky and self._pursuit.is_indefinite):
            return 0
        if not (gap := super()._review(pace)):
            return 0
        is_unstable = (held.given.M._factors.report.instability or 0) > _STABLE
        if not is_cholesky and (is_unstable or self._account.is_in_doubt):  # It must finish.
            is_slow = pace.taken > _CYCLE and pace.taken + pace.left > 4 * _CYCLE
            if is_slow and (offer := chooser.best(held, lambda: Outlook(solves=_SOLVES))):
                self._next = chooser.made(offer, held)
                chooser.note(f"{held.name} was left at step {pace.taken}, as gmres may stall")
            return 0 if self._next else gap
        is_last = is_cholesky and not chooser.offers(held, 1)
        self._is_content = pace.taken > 0 and (pace.has_end_in_sight or is_last)
        return 0 if self._is_content else gap

    def _gap(self, held: Held, pace: Pace, step: float, price: float) -> int:
        least = _TEST_SHARE * self._forecasts.of_rung(held.rung or 0).price / step
        least = min(max(least, _SHORTEST_TEST), _CYCLE / 2)
        return int(max(least - pace.taken, pace.taken / 3, 2))

    @np.errstate(all="ignore")
    def choose(self, options: Options) -> Preconditioner:
        """Raises ``FactorError`` if nothing serves.

        A strongly dominant A needs no test, and nor does diffusion. Formats sway no choice.
        """
        subject = self._chooser.subject
        self.held, traits = self.open(), subject.traits
        is_sure = traits.most_steps < 2 * _CYCLE or (traits.is_diffusion and traits.sign > 0)
        if self.held and not is_sure and (pursuit := _test(subject.A)):
            self.pursue(pursuit, 2 * len(RUNGS) * _MOST_STEPS)
            self._is_content |= pursuit.is_over
        else:
            self._is_content = True
        if not (self.held and self._is_content):
            fault = "no useful factors of A were found within the bounds on fill and work"
            raise FactorError(f"{fault}: {'; '.join(self._chooser.record.notes)}", Cause.NO_CHOICE)
        M, rung = self.held.given.M, self.held.rung or 0
        if options == subject.options:
            return M
        subject.options, subject.work_left = options, math.inf
        if rung < SPLU:
            return built(subject, M._recipe, rung)
        return planned(subject, factorisation(subject, rung, self._account.order).M).M
