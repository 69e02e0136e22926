"""Choosing the ladder's next M by its forecast cost, and having it built."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numpy.linalg import LinAlgError

from .._factor.budget import OverBudgetError
from .._factor.faults import FactorError
from .account import Account, Held
from .direct import factorisation, planned, size_of
from .incomplete import factors, inverse_diagonal, refactorised
from .offers import PLAN, REFACTORISE, Forecasts, Offer
from .rungs import (
    ALL_BUT_EXACT,
    DIAGONAL,
    FINE,
    LEAST_SQUARES,
    NEARLY_EXACT,
    NO_FILL,
    RUNGS,
    SPLU,
    SWAPPING,
)
from .subject import Subject
from .traits import is_local

# The diagonal's steps for each entry on a path across A's graph: for diffusion, and for the rest.
_STEPS_A_HOP = {True: 2.5, False: 10}
_MOST_GUESSED = 1500  # So that only steps that were counted lead past the fine rung.
# Forecasts are rough, so another rung must gain this much; and a lower one that was never counted.
_MARGINS = 1.15, 2
_INEXACT = 12  # The steps from which exact factors have not served.
_LONG = 5e8  # The work from which the log's level is INFO: about half a second's.
_EXACT = {
    SPLU: "splu(A, diag_pivot_thresh=0)",
    SWAPPING: "splu(A)",
    LEAST_SQUARES: "splu([[s I, A], [A.H, -s I]])",
}
_RENEWALS = {REFACTORISE: "with_values", PLAN: "from_superlu"}
_log = logging.getLogger("trisolve.solve")


class Record(NamedTuple):
    """As in ``Report``."""

    recipes: list[str]
    notes: list[str]


class Outlook(NamedTuple):
    """What another M would have to do, and the cost that it must beat."""

    cost: float = math.inf
    solves: float = 1  # What is left of this one, and those to come.
    steps: float = 1  # Of a whole solve with the M in hand, while that is not stale.
    basis: int = 0


class Chooser:
    """For one matrix. It writes what it learns into the account. Use it inside ``active()``.

    An A that is structurally singular raises, unless M is private: a higher rung is then tried.
    """

    def __init__(
        self, subject: Subject, account: Account, record: Record, rungs: Sequence[int]
    ) -> None:
        self.subject, self.account, self.record, self.rungs = subject, account, record, rungs
        self.forecasts, self.work = Forecasts(subject, account), 0.0
        self.tried, self.knows_traits = set[int](), False
        self._failures: tuple[type[Exception], ...] = OverBudgetError, FactorError, OverflowError
        self._failures += (LinAlgError,) * subject.is_private

    def log(self, text: str, *arguments: object) -> None:
        _log.log(logging.INFO if self.work >= _LONG else logging.DEBUG, text, *arguments)

    def note(self, text: str) -> None:
        self.record.notes.append(text)
        self.log("%s", text)

    def offers(self, held: Held | None, steps: float) -> list[Offer]:
        """The higher rungs; or any, in the place of an M that is not wholly of this matrix."""
        barred, forecasts = self.tried.union(self.account.failed), self.forecasts
        futile = [*self.account.failed]
        if held and held.rung and held.is_fresh and steps > _INEXACT:
            futile.append(held.rung)
            barred |= {PLAN} if held.usual is None else set()
        barred.update(rung for rung in (SWAPPING, LEAST_SQUARES) if rung - 1 not in futile)
        if not self.account.is_local:  # Dropping then costs little more, as A must be reordered.
            barred.add(NO_FILL)
        found = [*forecasts.of_renewal(held, steps)] if held else []
        lowest = held.rung + 1 if held and held.rung is not None and held.is_fresh else 0
        found += [forecasts.of_rung(r, held) for r in self.rungs if r >= lowest and r not in barred]
        found += [forecasts.with_plan(own) for own in found if own.rung in (SPLU, SWAPPING)]
        return [offer for offer in found if offer.rung not in barred]

    def best(self, held: Held | None, outlook: Callable[[], Outlook]) -> Offer | None:
        """The cheapest offer, if that beats the outlook's cost.

        What a forecast rests on is found out only once a hopeful guess says that the rung pays.
        """

        def total(offer: Offer) -> float:
            rung = offer.rung if not held or held.rung is None or offer.rung < 0 else held.rung
            is_guess = offer.rung < rung and offer.rung not in self.account.counted
            margin = 1 if offer.rung == rung else _MARGINS[is_guess]
            return margin * self.forecasts.total(offer, now.solves, now.basis)

        while (now := outlook()).cost and (offers := self.offers(held, now.steps)):
            if not total(offer := min(offers, key=total)) < now.cost:
                break
            if not self._learns_about(offer, held):
                return offer
        return None

    def replacement(self, held: Held | None, outlook: Outlook) -> Held | None:
        """The cheapest M that can be built. Last come the rungs that failed earlier matrices."""
        while offer := self.best(held, lambda: outlook):
            if made := self.made(offer, held):
                return made
        if self.tried.issuperset(self.account.failed):
            return None
        self.account.failed = [rung for rung in self.account.failed if rung in self.tried]
        return self.replacement(held, outlook)

    def learn_traits(self) -> None:
        account, traits, self.knows_traits = self.account, self.subject.traits, True
        account.need = min(account.need, traits.most_steps)
        account.is_diffusion, account.dimensions = traits.is_diffusion, traits.dimensions
        account.is_in_doubt |= traits.has_zero or (self.subject.A.is_hermitian and not traits.sign)

    def learn_diameter(self) -> None:
        """A step with the diagonal reaches one entry further. Early forecasts miss that."""
        subject, account = self.subject, self.account
        if not subject.on_gpu and account.is_solid is None:
            diameter, traits = subject.diameter(), subject.traits
            account.is_solid = 16 * diameter**2 < subject.n
            account.is_local = is_local(subject.A.source)
            steps = _STEPS_A_HOP[traits.is_diffusion or traits.has_zero] * diameter
            account.guess = min(steps, traits.most_steps, _MOST_GUESSED)

    def _learns_about(self, offer: Offer, held: Held | None) -> bool:
        """Find out what this offer rests on, and say whether there was anything left to."""
        rung, subject = offer.rung, self.subject
        is_routine = rung == PLAN or (rung == REFACTORISE and held and (held.rung or 0) <= NO_FILL)
        if not (self.knows_traits or is_routine):
            self.learn_traits()
            if held and held.rung is not None and held.rung < FINE and not subject.is_small:
                self.learn_diameter()
            return True
        lowest = NEARLY_EXACT if self.account.is_in_doubt else ALL_BUT_EXACT
        if rung < lowest or rung in self.account.sizes or subject.is_small:
            return False
        try:
            size = size_of(subject, rung)
        except self._failures as error:
            self._refuse(rung, error)
            return True
        self.account.sizes[rung] = size.entries, size.products
        work = size.by_dropping if rung == ALL_BUT_EXACT else size.by_superlu
        if rung > NEARLY_EXACT and (
            size.entries > subject.most_entries or work > subject.work_left
        ):
            self.note(f"{RUNGS[rung].name} would pass the bounds, with {size.entries:.1e} entries")
            for dearer in range(rung, len(RUNGS) if rung >= SPLU else SPLU):
                self.fail(dearer)
        return True

    def fail(self, rung: int) -> None:
        self.tried.add(rung)
        self.account.failed = sorted({rung, *self.account.failed})

    def _refuse(self, rung: int, error: BaseException) -> None:
        reason = str(error).partition(". ")[0].partition("; ")[0] or "it took too much fill or work"
        self.note(f"{_RENEWALS.get(rung) or RUNGS[rung].name} failed: {reason}")
        self.account.is_in_doubt |= DIAGONAL <= rung < ALL_BUT_EXACT
        self.fail(rung)

    def made(self, offer: Offer, held: Held | None) -> Held | None:
        """None if it fails."""
        rung, subject, account = offer.rung, self.subject, self.account
        self.tried.add(rung)
        self.work += offer.price
        subject.is_indefinite |= account.is_indefinite
        subject.work_left -= offer.price * (rung >= SPLU)
        try:
            if held and rung < 0:
                return self._renewed(held, rung)
            made = self._built(rung)
            return made and made._replace(served=held.served if held and held.is_fresh else 0)
        except self._failures as error:
            self._refuse(rung, error)
            return None
        finally:
            account.is_indefinite = subject.is_indefinite

    def _built(self, rung: int) -> Held | None:
        subject, account = self.subject, self.account
        if rung == DIAGONAL:
            given, recipe = inverse_diagonal(subject), "scipy.sparse.diags_array(1 / A.diagonal())"
        elif rung < SPLU:
            recipe = (given := factors(subject, rung)).M._call
            recipe = f"-{recipe.replace('(A', '(-A')}" if given.is_negated else recipe
        else:
            given = factorisation(subject, rung, account.order)
            recipe = _EXACT[SWAPPING if rung == SPLU and given.M.swaps else rung]
            account.order = given.M.order if rung == SPLU else account.order
        self.record.recipes.append(recipe)
        usual, _ = account.counted.get(rung, (None, 0))
        held = Held(given, rung, subject.A.source if rung >= SPLU else None, usual=usual)
        return self._renewed(held, PLAN) if held.can_be_planned and not subject.takes_any else held

    def _renewed(self, held: Held, how: int) -> Held | None:
        if how == PLAN:
            given = planned(self.subject, held.given.M)
            self.record.recipes.append("trisolve.from_superlu(lu)")
            return held._replace(given=given, source=None)
        try:
            given = refactorised(self.subject, held.given, is_own=held.rung is not None)
        except LinAlgError:
            raise
        except ValueError as error:  # The next matrix may fit again, so this is not remembered.
            self.note(f"with_values failed: {str(error).partition('; ')[0]}")
            return None
        self.record.recipes.append("M.with_values(A)")
        return Held(given, held.rung, is_inherited=given.M._recipe.reads_values, usual=held.usual)
