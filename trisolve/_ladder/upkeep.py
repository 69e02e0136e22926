"""The M of a ``LinearSolver`` over time: across right-hand sides, matrices and its stored form."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from .._data.options import Options
from .._data.validation import as_permutation
from .._factor.faults import FactorError
from .._krylov.operands import Given
from .._refine.pursuit import Pursuit
from .._refine.tolerance import Equations
from .._solve import pickling
from .._solve.reading import Source
from .account import Account, Held
from .choice import Chooser, Record
from .climb import Climb
from .direct import factorisation, planned
from .incomplete import diagonal_operator, inverse_diagonal, refactorised
from .rungs import ALL_BUT_EXACT, DIAGONAL, FINE, NO_FILL, RUNGS
from .subject import Bounds, Subject

BOUNDS = Bounds(100, 10**8, 10**5, 10**11)


class Upkeep:
    """The given M, or the ladder's. Use it inside ``backend.active()``.

    ``options`` are those of the ladder's set-ups.
    """

    def __init__(self, given: Given | None, options: Options) -> None:
        self.held, self.is_own = None if given is None else Held(given), given is None
        self._account, self._options = Account(), options
        self._updates = 0

    @property
    def given(self) -> Given | None:
        """The user's M, or what has come of it."""
        return None if self.is_own or not self.held else self.held.given

    def _subject(self, A: Equations) -> Subject:
        return Subject(A, self._options, BOUNDS, is_private=True)

    def _chooser(self, A: Equations, record: Record) -> Chooser:
        """``splu`` does the work of the last drop in less time."""
        subject = self._subject(A)
        lowest = DIAGONAL if subject.takes_any else NO_FILL
        rungs = [r for r in range(lowest, len(RUNGS)) if r != ALL_BUT_EXACT and self.is_own]
        return Chooser(subject, self._account.copied(), record, rungs)

    def note_change(self, old: Source, A: Equations, is_on_pattern: bool) -> None:
        held, new, self._updates = self.held, A.source, self._updates + 1
        span = self._account.solves or self._account.span
        if not (self.is_own and is_on_pattern):
            self._account = Account(self._account.need)
        self._account.solves, self._account.span = 0, span
        if self.is_own and old.data.dtype != new.data.dtype:
            self.held, self._account = None, Account()
        elif held and held.rung == DIAGONAL:  # It costs so little that it is never stale.
            self.held = None
            with suppress(FactorError), np.errstate(all="ignore"):
                self.held = held._replace(given=inverse_diagonal(self._subject(A)))
        elif held and (self.is_own or held.can_be_refactorised):
            self.held = held._replace(is_stale=True)
            if old.data.dtype.kind == "c" != new.data.dtype.kind:  # A real b could not use that M.
                with suppress(ValueError, OverflowError):
                    self.held = Held(refactorised(self._subject(A), held.given, is_own=False))

    def pursue(
        self, pursuit: Pursuit, A: Equations, maxiter: int, record: Record, future: int
    ) -> None:
        """A pursuit that fails changes nothing, unless it has only run out of steps."""
        updates, chooser = self._updates, self._chooser(A, record)
        chooser.account.is_transposed |= pursuit.is_transposed
        climb = Climb(chooser, self.held, future)
        climb.pursue(pursuit, maxiter)
        is_kept = pursuit.is_over or (pursuit.reason == "maxiter" and self.is_own)
        if is_kept and self._updates == updates:  # A callback may have updated the solver.
            self.held, self._account = climb.held, chooser.account
            self._account.solves += 1

    @np.errstate(all="ignore")
    def operator(self, A: Equations) -> Any:
        """The M in use as an operator. To ask for it changes no later solve."""
        if not (self.held or A.is_finite):
            return None
        chooser = self._chooser(A, Record([], []))
        held, subject = self.held or Climb(chooser, None).open(), chooser.subject
        if not held:
            return None
        if held.rung == DIAGONAL:
            return diagonal_operator(subject, held.given.M)
        M = planned(subject, held.given.M).M if held.can_be_planned else held.given.M
        return -M if held.given.is_negated else M

    def dump(self) -> dict[str, Any]:
        """A diagonal is not stored. SuperLU's own factors cannot be, so their matrix is."""
        held, ladder = self.held, asdict(self._account)
        if not held:
            return {"M": None, "account": {}, "ladder": ladder}
        M = None if held.rung == DIAGONAL else held.given.M
        facts = {key: getattr(held, key) for key in Held._fields if key not in ("given", "source")}
        return {
            "M": pickling.dump_matrix(held.source) if held.source else M,
            "account": facts
            | {key: getattr(held.given, key) for key in ("is_negated", "known_hermitian")},
            "ladder": ladder,
        }

    @np.errstate(all="ignore")
    def load(self, state: dict[str, Any], A: Equations) -> None:
        """Go on from a stored state. A given M is in place already."""
        M, facts, account = state["M"], dict(state["account"]), Account(**state["ladder"])
        is_negated, self._account, source = facts.pop("is_negated", False), account, None
        known_hermitian = facts.pop("known_hermitian", None)
        if account.order is not None:
            account.order = as_permutation(account.order, len(A.sizes), "its order")
        if self.held:
            given = self.held.given
        elif isinstance(M, dict):
            source = pickling.load_matrix(M, len(A.sizes)).fetched_by(A.backend)
            subject = self._subject(Equations(A.backend, source))
            given = factorisation(subject, facts["rung"], account.order)
        elif M is not None:
            given = Given(M, M.shape, A.backend, is_negated=is_negated, is_exact=M._recipe.is_given)
            facts.setdefault("rung", NO_FILL if M._recipe.drop is None else FINE)  # In format 8.
        elif facts.get("rung") == DIAGONAL:
            given = inverse_diagonal(self._subject(A))
        else:
            return
        given.known_hermitian = known_hermitian
        self.held = Held(given, source=source, **facts)
