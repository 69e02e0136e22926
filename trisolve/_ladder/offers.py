"""What the ladder could build next, and the forecast of what each would cost."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .account import Account, Held
from .direct import Size
from .rungs import (
    ALL_BUT_EXACT,
    CPU,
    DIAGONAL,
    FINE,
    GPU,
    MODIFIED_GAIN,
    NEARLY_EXACT,
    NO_FILL,
    RUNGS,
    SOLID,
    SPLU,
    SWAPPING,
)
from .subject import Subject

REFACTORISE, PLAN = -1, -2  # In a rung's place: ``with_values``, and ``from_superlu``.
_ORDERING = 50  # The price of minimum degree, for each of A's entries.
_LEVELS_OF_BLOCKS, _LEVELS_OF_COLOURS = 64, 16
_COLOURED_GAIN = 2  # That of no fill, once single rows are coloured.
_MODIFYING = 1.7  # How many times as long ``modified`` makes a refactorisation.
_REBUILDING = 2  # The least that new factors cost, over a refactorisation.
_STALE_STEPS = 7  # What exact factors add, for a matrix whose entries are off by a few percent.
_RISK = 2  # How many times its price an incomplete rung counts, where it is likely to fail.


class Offer(NamedTuple):
    rung: int
    price: float  # Of the set-up.
    application: float
    steps: float  # Of a whole solve.


class Forecasts:
    """Those for one matrix, by what an account knows of it."""

    def __init__(self, subject: Subject, account: Account) -> None:
        self._subject, self._account, self._n, self._nnz = subject, account, subject.n, subject.nnz
        self.prices = GPU if subject.on_gpu else CPU

    def _gain(self, rung: int) -> float:
        """Until it is known, a Hermitian A is hoped to be one of diffusion."""
        if rung == NO_FILL and self._subject.on_gpu and self._account.dimensions == 0:
            return _COLOURED_GAIN
        known = self._account.is_diffusion
        is_diffusion = self._subject.A.is_hermitian if known is None else known
        return RUNGS[rung].gain * (MODIFIED_GAIN if is_diffusion and 0 < rung <= FINE else 1)

    def _floor(self, rung: int) -> float:
        return RUNGS[rung].floor * (SOLID if self._account.is_solid and rung < ALL_BUT_EXACT else 1)

    def steps(self, rung: int) -> float:
        need = max(self._account.need, 1)
        return min(self._floor(rung) + need / self._gain(rung), need)

    def learn(self, rung: int, steps: float) -> None:
        """That a whole solve takes so many on this rung. Exact factors show nothing."""
        if rung < ALL_BUT_EXACT:
            self._account.need = max((steps - self._floor(rung)) * self._gain(rung), steps)

    def count(self, held: Held, steps: float) -> None:
        """That a whole solve has taken so many. Other rungs are taken to have changed as much."""
        if held.rung is not None and held.rung < ALL_BUT_EXACT and steps:
            counted = self._account.counted
            change = steps / counted.get(held.rung, (steps,))[0]
            counted.update({rung: (change * own, size) for rung, (own, size) in counted.items()})
            counted[held.rung] = steps, held.entries

    def step(self, application: float, basis: float) -> float:
        return self.prices.of_step(self._n, self._nnz, basis) + application

    def total(self, offer: Offer, solves: float, basis: int) -> float:
        """The price of an offer and of so many solves with it."""
        step = self.step(offer.application, min(basis, offer.steps / 2))
        later = self.added_by_updates(offer.rung, step) * max(solves - 1, 0)
        return offer.price + (solves * offer.steps + later) * step

    def added_by_updates(self, rung: int | None, step: float) -> float:
        """The steps that each later solve takes besides, if the matrix goes on changing as it has.

        Exact factors, or nearly, are so for one matrix. The next needs new ones or more steps.
        """
        if rung is None or rung < NEARLY_EXACT or not self._account.span:
            return 0
        span = max(self._account.span, self._account.solves)
        return min(self.of_rung(rung).price / (span * step), _STALE_STEPS)

    def _planned(self, entries: float) -> float:
        """The application of factors with fill. A path through them crosses a plane mesh."""
        levels = min(2 * math.sqrt(self._n) * entries / max(self._nnz, 1), self._n)
        return self.prices.of_application(entries, levels)

    def _exact(self, rung: int) -> tuple[Size, float]:
        """The size of exact factors, and the price of the ordering that would show it."""
        if known := self._account.sizes.get(rung):
            return Size(*known), 0
        ordering = 0 if rung >= SPLU and self._subject.is_small else _ORDERING * self._nnz
        return Size.guessed(self._n, self._nnz), ordering

    def of_rung(self, rung: int, held: Held | None = None) -> Offer:
        """What was counted on this rung for an earlier matrix goes before any forecast."""
        prices, (steps, size_seen) = self.prices, self._account.counted.get(rung, (0, 0))
        steps = steps or self.steps(rung)
        if rung == DIAGONAL:
            return Offer(rung, 0, 0, steps)
        price, entries = RUNGS[rung].price * self._nnz, RUNGS[rung].fill * self._nnz
        price *= SOLID if self._account.is_solid and rung >= FINE else 1
        if rung >= NEARLY_EXACT:
            size, ordering = self._exact(rung)
            if rung >= SPLU:
                is_bound = rung >= SWAPPING and not ordering  # Half of it is typical.
                price = prices.build / 4 + ordering + size.by_superlu / (1 + is_bound)
                return Offer(rung, price, prices.of_superlu_solve(self._n, size.entries), steps)
            exact, entries = ordering + size.by_dropping, min(entries, size.entries)
            # Where factors are in doubt, little of their fill is small enough to drop.
            price = min(math.sqrt(price * exact) if self._account.is_in_doubt else price, exact)
        entries = size_seen or entries
        application = self._planned(entries)
        if rung == NO_FILL:
            price = prices.no_fill * self._nnz
            by_grid = {2: _LEVELS_OF_BLOCKS, 3: 3 * self._n ** (1 / 3)}
            levels = by_grid.get(self._account.dimensions or 0, _LEVELS_OF_COLOURS)
            application = prices.of_application(entries, levels)
        if held and held.rung == rung:
            price = max(price, _REBUILDING * self._refactorising(held))
        if rung > NO_FILL and self._account.is_transposed and not self._subject.A.is_hermitian:
            price += prices.of_planning(entries)
        risk = _RISK if self._account.is_in_doubt and rung < NEARLY_EXACT else 1
        return Offer(rung, risk * (prices.build + price), application, steps)

    def with_plan(self, offer: Offer) -> Offer:
        """An offer of ``splu``, together with the plan that speeds up its solves."""
        entries = self._exact(offer.rung)[0].entries
        price = offer.price + self.prices.of_planning(entries)
        return offer._replace(price=price, application=self._planned(entries))

    def _refactorising(self, held: Held) -> float:
        price = self.prices.of_refactorising(self._n, self._nnz, held.entries)
        return price * (_MODIFYING if held.given.M._recipe.modified else 1)

    def of_renewal(self, held: Held, steps: float) -> Iterator[Offer]:
        """The offers that start from an M, which takes so many steps while it is not stale."""

        def offer(how: int, price: float, application: float) -> Offer:
            added = self.added_by_updates(held.rung, self.step(application, 0))
            return Offer(how, price, application, steps + added)

        if held.is_stale and held.can_be_refactorised:
            yield offer(REFACTORISE, self._refactorising(held), held.application(self.prices))
        if held.can_be_planned and (held.was_kept or not held.is_stale):
            yield offer(PLAN, self.prices.of_planning(held.entries), self._planned(held.entries))
