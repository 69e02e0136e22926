"""Iterating on one column with exact residuals."""

import math

from .._types import Array
from .extended import ExtendedSystem
from .iterations import Aim
from .runs import GAIN, ROUNDING, Settings, diverges
from .system import Column, Iterate


class Descent:
    """An iteration that goes on for as long as the residual falls.

    As with float64 residuals, it turns to the scaled rows once the normwise error is down. If it
    stalls there, it goes back to the caller's rows for good: a noisy M may suit those better.
    ``rows`` are weights for the scaled rows.
    """

    def __init__(
        self,
        system: ExtendedSystem,
        settings: Settings,
        b: Column,
        at: Iterate,
        rows: Array | float = 1.0,
    ) -> None:
        self._system, self._settings, self._b, self._rows = system, settings, b, rows
        self.at, self.best, self.solves = at, at, 0
        self._least, self._since_gain = (True, math.inf), list[float]()
        self._begin(0)
        self._judge()

    @classmethod
    def in_own_units(
        cls, system: ExtendedSystem, settings: Settings, b: Column, at: Iterate
    ) -> "Descent":
        """With each row weighted for the judge's best guess at the unknowns' units."""
        rows = system.judge.best.rows
        return cls(system, settings, b, at, system.xp.where(rows > 0, 1 / rows, 1.0))

    def _begin(self, stage: int) -> None:
        system, settings = self._system, self._settings
        aim = Aim(self._rows, ROUNDING) if stage == 1 else Aim(system.weights, 0)
        self._iterates = settings.steps(system, self._b, self.at, aim)
        self._stage, self._marks = stage, [math.inf] * 2

    def _judge(self) -> None:
        """Note whether the latest iterate is the best, and whether it is a gain."""
        system, at = self._system, self.at
        self._error, size = system.errors(self._b, at)
        if self._stage == 0 and self._error <= ROUNDING:
            self._begin(1)
        elif self._stage == 1 and len(self._since_gain) == self._settings.patience:
            self._begin(2)
        # Large rows can hide the others from M. Their own progress is a gain until they cease to.
        lengths = [system.length(rows * at.residual) for rows in (self._rows, system.weights)]
        rank = self._stage == 0, lengths[0] if self._stage else self._error
        if self._error < math.inf and rank < self._least:
            self.best, self._least = at, rank
        for which, length in enumerate(lengths):
            if self.solves and length < GAIN * self._marks[which]:
                self._marks[which], self._since_gain = length, []
        self._since_gain.append(size)

    def advance(self, allowed: int) -> str | None:
        """Take one solve with M, if so many in all are allowed; or say why the iteration ends."""
        if self._error == math.inf:
            return "not finite"
        if len(self._since_gain) > self._settings.patience:
            return "divergence" if diverges(self._since_gain) else "stagnation"
        if self.solves >= allowed:
            return "maxiter"
        while (at := next(self._iterates, None)) is None:
            if self._stage == 2:
                return "stagnation"
            self._begin(self._stage + 1)
        self.at, self.solves = at, self.solves + 1
        self._judge()
        return None
