"""The climb from a cheap M to a dear one, for one right-hand side. It counts work, and never time.

Now and then the steps that are left are forecast. Where those cost more than another M would, with
its set-up, that M is built, and the iteration goes on from the same x.
"""

import math
from functools import partial

from .._refine.pursuit import HORIZON, Pace, Pursuit
from .account import Held
from .choice import Chooser, Outlook
from .offers import REFACTORISE
from .rungs import DIAGONAL, FINE, LEAST_SQUARES, NO_FILL, SPLU

_FIRST_REVIEW = 4  # The fewest steps that a forecast rests on.
_SLOWING = 1.3, 3  # The steps over their forecast: with factors, and with the diagonal.
_PLATEAU = 5  # Sound factors may rest at first, but seldom need over so many times those steps.
_PATIENCE = 256  # The steps after which a last M with no end in sight gives way to an earlier one.
_DRIFT = 0.05  # The share of its steps that a stale M is expected to add.
_WORN = 1.5  # The steps with a pattern that an earlier matrix gave, over those with a new one.
_LATE = 5  # How many times their price the steps count, if ``maxiter`` would cut them short.
_SILENCE = 2e9  # The most work between two lines of the log.


class Climb:
    """Use it inside ``active()``. It starts from ``held``, which ends as the M to keep.

    ``future`` is the number of right-hand sides that are known to follow with the same matrix.
    """

    _pursuit: Pursuit
    _allowed: int  # The steps in all.
    _share: float  # Of a whole solve, that was left when the present M began.
    _reviewed: int  # Its steps at the last review,
    _outlook_in_words: str  # and their forecast.

    def __init__(self, chooser: Chooser, held: Held | None, future: int = 0) -> None:
        self._chooser, self._forecasts, self._account = chooser, chooser.forecasts, chooser.account
        self.held, self._future = held, future
        self._next: Held | None = None  # What a review has built.
        self._fallback: Held | None = None  # The first M that was left for being slow.
        self._is_last = False  # Whether it has gone back to that one.
        self._is_handed_on = False  # Whether x has come from another M.
        self._least_price = 0.0  # Of the offers, as of the last look at them.

    def open(self) -> Held | None:
        """The first M: the lowest rung that can serve, unless splu costs less than its set-up."""
        chooser, offer = self._chooser, self._forecasts.of_rung
        self._account.need = 2 * math.sqrt(chooser.subject.n)  # As for a mesh in a plane.
        if DIAGONAL in chooser.rungs and (held := chooser.made(offer(DIAGONAL), None)):
            return held
        chooser.learn_traits()
        is_dear = DIAGONAL in chooser.rungs and offer(NO_FILL).price > offer(SPLU).price
        return (None if is_dear else chooser.made(offer(NO_FILL), None)) or self._replacement()

    def pursue(self, pursuit: Pursuit, maxiter: int) -> None:
        self._pursuit, self._allowed = pursuit, maxiter
        self.held = self.held or self.open()
        if not self.held:
            pursuit.reason = "no preconditioner"
        while held := self.held:
            before, self._share, self._reviewed = len(pursuit.history), pursuit.share_left, 0
            pursuit.run(held.given, self._allowed, self._consult, self._method(held))
            steps = len(pursuit.history) - before
            if pursuit.is_over:
                if self._chooser.tried:
                    self._chooser.note(f"{held.name} finished at step {len(pursuit.history)}")
                self.held = self._credited(held, steps * pursuit.applications / self._share)
                return
            self._allowed += steps * held.is_stale  # The caller did not choose to spend those.
            if len(pursuit.history) >= self._allowed or not self._moves_on(held):
                return
            self.held, self._next = self._next, None

    def _method(self, held: Held) -> str:
        """Where A is large and M weak but sound, bicgstab's cheap steps beat those of gmres."""
        subject = self._chooser.subject
        is_weak = held.rung is not None and held.rung <= FINE and not subject.is_small
        is_sound = not (self._account.is_in_doubt or subject.A.is_hermitian)
        return "bicgstab" if is_weak and is_sound else "gmres"

    def _moves_on(self, held: Held) -> bool:
        """After a run that has not finished. An M that was not left by choice has failed."""
        pursuit, chooser = self._pursuit, self._chooser
        if pursuit.reason == "singular" and self._is_handed_on and not pursuit.is_hopeless:
            pursuit.start_over()  # An earlier M may be to blame.
            self._next, self._is_handed_on = held, False
            return True
        self._is_handed_on = True
        if held.rung == LEAST_SQUARES and held.is_fresh and pursuit.reason == "stagnation":
            pursuit.reason = "singular"
        elif not (self._next or self._is_last or pursuit.is_hopeless):
            chooser.note(f"{held.name} ended in {pursuit.reason!r} at step {len(pursuit.history)}")
            self._account.is_indefinite |= pursuit.is_indefinite
            if held.rung is not None and held.is_fresh:
                self._account.is_in_doubt = True
                chooser.fail(held.rung)
            self._next = self._replacement() or self._gone_back()
        return self._next is not None

    def _replacement(self) -> Held | None:
        steps = (self.held and self.held.usual) or 1
        return self._chooser.replacement(self.held, Outlook(math.inf, 1 + self._to_come, steps))

    def _gone_back(self) -> Held | None:
        if self._fallback:
            self._chooser.note(f"nothing is left to build, so {self._fallback.name} goes on")
            self._chooser.fail(REFACTORISE)
            self._is_last = True
        return self._fallback

    @property
    def _to_come(self) -> int:
        """As many solves again as M has served, unless more are known of."""
        return max(self._future, self.held.served if self.held else 0)

    def _credited(self, held: Held, steps: float) -> Held:
        held = held._replace(served=held.served + 1)
        if held.is_stale and held.usual is not None and not self._is_last:
            self._account.misses = 0
            added, is_changing = steps - held.usual, self._account.solves < self._account.span
            if not held.was_kept:
                return held._replace(was_kept=True, jitter=max(added, 0), excess=max(added, 0))
            return held._replace(excess=max(held.excess + added - held.jitter * is_changing, 0))
        if held.rung is not None and held.is_fresh:
            self._forecasts.learn(held.rung, steps)
        elif held.rung is not None and steps > _WORN * self._forecasts.steps(held.rung):
            self._chooser.fail(REFACTORISE)
        if self._share > 0.5:  # The end of a solve says little of a whole one.
            self._forecasts.count(held, steps)
        return held._replace(usual=steps, excess=0)

    def _left(self, held: Held, pace: Pace) -> float:
        """The steps to expect, for the pursuit's own forecast.

        Before the first, a stale M is charged with all the steps that it has added. It is thus
        renewed once those would have paid for that, which costs at most twice the better choice.
        """
        taken, chooser = pace.taken, self._chooser
        if not taken:
            return (held.usual or 0) * (1 + _DRIFT * held.is_stale) + held.excess
        is_sound = held.rung != DIAGONAL and not self._account.is_in_doubt
        most = taken * (_PLATEAU if is_sound else HORIZON)
        left = min(max(_SLOWING[held.rung == DIAGONAL] * pace.left, taken / 4), most)
        if held.rung == DIAGONAL and held.usual is None and chooser.knows_traits:
            left = max(left, self._share * self._account.guess - taken)
            return min(left, max(chooser.subject.traits.most_steps - taken, taken / 4))
        return left

    def _outlook(self, held: Held, pace: Pace, step: float) -> Outlook:
        taken, left, usual = pace.taken, self._left(held, pace), held.usual
        steps = (taken + left) / self._share
        if taken and held.is_fresh and held.rung is not None:
            self._forecasts.learn(held.rung, steps)
        elif usual is not None:
            steps = usual
        later = steps + self._forecasts.added_by_updates(held.rung, step)
        cost, misses = step * (left + self._to_come * later), self._account.misses
        if taken and pace.left > self._allowed - len(self._pursuit.history):
            cost *= _LATE
        # Where keeping M has not paid of late, it is tried after 1, 3, 7, ... renewals.
        if held.is_stale and not taken and (usual is None or misses & (misses + 1)):
            cost = math.inf
        # A method that starts anew takes a while to regain its pace.
        share = self._share * (left + taken / 4) / (left + taken) if taken else 1
        return Outlook(cost, share + self._to_come, steps, pace.basis)

    def _consult(self, pace: Pace) -> int:
        """See ``Review``. From here on, each application of M counts as a step."""
        count, self._outlook_in_words = self._pursuit.applications, pace.outlook
        return -(-self._review(Pace(count * pace.taken, count * pace.left, pace.basis)) // count)

    def _review(self, pace: Pace) -> int:
        held, pursuit, chooser = self.held, self._pursuit, self._chooser
        assert held
        step = self._forecasts.step(held.application(self._forecasts.prices), pace.basis)
        chooser.work += step * (pace.taken - self._reviewed)
        self._reviewed = pace.taken
        if pace.taken:
            figures = len(pursuit.history), held.name, pursuit.history[-1], self._outlook_in_words
            chooser.log("step %d, with %s: the residual is %.1e, with %s", *figures)
        if self._is_last:
            return max(int(_SILENCE / step), 1)
        self._account.is_indefinite |= pursuit.is_indefinite
        self._account.is_in_doubt |= pursuit.is_indefinite
        outlook = partial(self._outlook, held, pace, step)
        if not pace.taken or (held.rung or 0) >= SPLU or outlook().cost > self._least_price:
            while not self._next and (offer := chooser.best(held, outlook)):
                is_floating = chooser.knows_traits and chooser.subject.traits.is_floating
                if is_floating and pursuit.is_hopeless:
                    return 0
                self._next = chooser.made(offer, held)
            prices = (
                () if self._next else (own.price for own in chooser.offers(held, outlook().steps))
            )
            self._least_price = min(prices, default=math.inf)
        is_stuck = pace.taken >= _PATIENCE and not (self._next or pace.has_end_in_sight)
        if is_stuck and self._least_price == math.inf and held.rung != LEAST_SQUARES:
            self._next = self._gone_back()
        if not self._next:
            return self._gap(held, pace, step, self._least_price)
        when = f"at step {len(pursuit.history)}, with {self._outlook_in_words}"
        when = when if pace.taken else f"after {held.served} right-hand sides"
        what = "was planned" if self._next.rung == held.rung and held.is_fresh else "was left"
        if not self._is_last:
            chooser.note(f"{held.name} {what} {when}")
        if pace.taken and held.is_fresh and held.rung and held.rung not in self._account.counted:
            self._forecasts.count(held, outlook().steps)
        self._account.misses += held.is_stale and not held.was_kept
        if held.is_inherited and not (held.served or held.is_stale):
            chooser.fail(REFACTORISE)  # The pattern that one matrix gives does not suit the next.
        if held.rung and held.is_fresh and SPLU <= held.rung < (self._next.rung or 0):
            chooser.fail(held.rung)
        self._fallback = self._fallback or held
        return 0

    def _gap(self, held: Held, pace: Pace, step: float, price: float) -> int:
        """The steps until the next review. None is held before the least price could pay."""
        soonest = price / ((HORIZON + 1) * step * (1 + self._future))
        if held.usual is not None:
            soonest = max(soonest, held.usual * (0.5 if held.is_stale else 1.5))
        gap = min(max(soonest - pace.taken, pace.taken / 3), _SILENCE / step)
        if (held.rung or 0) >= SPLU:  # A higher rung comes on offer if this one proves slow.
            gap = min(gap, pace.taken / 3)
        if price < math.inf:
            gap = min(gap, self._allowed / HORIZON)
        elif self._fallback:
            gap = min(gap, _PATIENCE)
        return int(max(gap, _FIRST_REVIEW - pace.taken, 2))
