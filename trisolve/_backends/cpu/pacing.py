"""Noticing that helper threads do not help, as when BLAS or another process has their cores.

No result depends on the number of threads, so a clock may decide it. The rule is an account, in
units of one call without helpers. A shared call pays in what it saved, or takes out what it lost.
When the account is empty, calls work alone, and each pays in a little until it can afford another
try. So whatever the helpers do, in the long run they cost no more than ``ALLOWANCE``.
"""

import logging
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import TypeVar

from .cores import usable_cores

Result = TypeVar("Result")
log = logging.getLogger("trisolve.threads")

ALLOWANCE = 0.005
STAKE = 1.0  # What a try may lose. The first shared calls meet cold caches.
MOST_SAVED, MOST_OWED = 3.0, 8.0  # Past gains excuse a hiccup, and a long pause is forgotten.
MARGIN = 0.02  # Helpers must gain this much: they leave part of x in other cores' caches.
# Of each so many calls, two pairs work alone, to see how long that takes by now. The faster of a
# pair counts, since one may have to fetch the plan back from the helpers' caches. A new plan's
# first pair takes up to a third longer than later calls, which flatters the helpers.
ROUND, TIMED_ALONE = 256, (1, 2, 17, 18)
MOST_KINDS = 32


class Pacer:
    """Decides for one kind of call. Callers that race may blur its figures, and nothing else.

    The first call has helpers and is not booked, since it may also start them, or compile.
    """

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self._clock, self._calls, self._credit, self._shares = clock, 0, STAKE, True
        self._alone = 0.0, 0.0  # The seconds of the last two calls without helpers.

    def run(self, work: Callable[[int], Result], most: int) -> Result:
        """Return ``work(threads)``, for one thread or the usable cores up to the ``most``."""
        may_share = self._shares and self._calls % ROUND not in TIMED_ALONE
        threads, start = min(most, usable_cores()) if may_share else 1, self._clock()
        result = work(threads)
        self._book(self._clock() - start, threads > 1)
        return result

    def _book(self, seconds: float, was_shared: bool) -> None:
        self._calls += 1
        if not was_shared:
            self._alone = self._alone[1], seconds
            self._credit = min(self._credit + ALLOWANCE, MOST_SAVED)
            self._shares |= self._credit >= STAKE
        elif (alone := min(self._alone)) > 0:
            credit = self._credit + 1 - MARGIN - seconds / alone
            self._credit, self._shares = min(max(credit, -MOST_OWED), MOST_SAVED), credit > 0
            if not self._shares:
                log.debug("helpers took %.2f times as long; working alone for now", seconds / alone)


class Pacers:
    """A plan's pacers, which all its sets of values share."""

    def __init__(self) -> None:
        self._by_kind: dict[Hashable, Pacer] = {}

    def run(self, kind: Hashable, work: Callable[[int], Result], most: int) -> Result:
        """``Pacer.run``. Calls of one ``kind`` do the same work."""
        if most == 1:
            return work(1)
        if (pacer := self._by_kind.get(kind)) is None:
            if len(self._by_kind) >= MOST_KINDS:
                self._by_kind.clear()
            pacer = self._by_kind[kind] = Pacer()
        return pacer.run(work, most)
