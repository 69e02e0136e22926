"""Which M a ``LinearSolver`` uses as its matrix changes. Every decision rests on counted steps.

An M of an earlier matrix is kept until the steps that it has cost, beyond those it took when it was
new, would have paid for a refactorisation. That costs at most twice the better of the two choices.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .._backends.base import Backend
from .._krylov.operands import Given
from .._preconditioner import Preconditioner
from .._refine.pursuit import Pursuit
from .._solve.reading import Source
from .builders import preconditioner

_PASSES = 4  # Steps for a refactorisation's passes over A. Each entry in a row of L adds one.


class Account(NamedTuple):
    is_stale: bool = False  # Whether M is of an earlier matrix.
    usual: int | None = None  # The steps of its last solve while it was not.
    excess: int = 0  # The steps beyond those since then.


class Upkeep:
    """M, which is built with ``options`` if none is given. Use it inside ``backend.active()``."""

    def __init__(
        self, M: Any, shape: tuple[int, ...], backend: Backend, options: dict[str, Any]
    ) -> None:
        self._shape, self._backend, self._options = shape, backend, options
        self.given = None if M is None else Given(M, shape, backend)
        self.is_own, self.account = M is None, Account()

    def resume(self, M: Preconditioner | None, account: Account) -> None:
        """Go on from a stored state, with the M that was built by then."""
        if self.is_own and M is not None:
            self.given = Given(M, self._shape, self._backend)
        self.account = account

    def note_change(self, old: Source, new: Source) -> None:
        if self.is_own and old.data.dtype != new.data.dtype:
            self.given, self.account = None, Account()
        elif self.given and isinstance(M := self.given.M, Preconditioner):
            self.account = self.account._replace(is_stale=not M._recipe.is_given)

    def current(self, A: Source, recipes: list[str]) -> Given:
        if not self.given:
            self.given = self._made(self._build, A, recipes)
        return self.given

    def _build(self, A: Any) -> Preconditioner:
        return preconditioner(A, **self._options)

    def _made(self, make: Callable[[Any], Any], A: Source, recipes: list[str]) -> Given:
        M = make(A.to_matrix())
        recipes.append(M._call if make == self._build else "M.with_values(A)")
        return Given(M, self._shape, self._backend)

    def _successors(self, old: Given, A: Source, recipes: list[str]) -> Iterator[Given]:
        """What may replace a stale M. A pattern that has grown, for one, refuses the first."""
        for make in [old.M.with_values, self._build][: 1 + self.is_own]:
            fresh = None
            with suppress(ValueError, OverflowError):
                fresh = self._made(make, A, recipes)
            if fresh:
                yield fresh
        yield old

    def pursue(self, pursuit: Pursuit, A: Source, maxiter: int, recipes: list[str]) -> None:
        """Run a pursuit with one M after another. One that ends it is kept."""
        old, account = self.current(A, recipes), self.account
        outcome = self._pursued(pursuit, old, A, maxiter, recipes)
        if outcome and self.account is account:  # A callback may have updated the solver.
            self.given, self.account = outcome

    def _pursued(
        self, pursuit: Pursuit, old: Given, A: Source, maxiter: int, recipes: list[str]
    ) -> tuple[Given, Account] | None:
        is_stale, usual, excess = self.account
        if is_stale and usual is not None:
            cost = _PASSES + old.M._values.analysis.sparsity.nnz // self._shape[0]
            if excess < cost:
                pursuit.run(old, min(usual + cost - excess, maxiter))
            if pursuit.is_over:
                return old, Account(True, usual, excess + max(len(pursuit.history) - usual, 0))
        for M in self._successors(old, A, recipes) if is_stale else [old]:
            spent = len(pursuit.history)
            pursuit.run(M, maxiter + spent * is_stale)
            if pursuit.is_over:
                # After a head start from another M, its steps show only part of a solve.
                return M, Account(
                    usual=max(len(pursuit.history) - spent, usual or 0 if spent else 0)
                )
        return None
