"""Refining one column with exact residuals, until its forward error is shown to be small.

Small corrections show nothing: an M that is blind to the error gives them too. Nor does a small
residual r, since the error is A^-1 r. So the same iteration also solves A z = g for a random g,
until the residual s is at most ``_TOLERANCE`` long. For the longest row a of A^-1,

    |a| 2 _TOLERANCE <= |a . g| <= max|z| + |a| |s|,

where the first step fails for less than 4 _TOLERANCE of all g, by Ball's bound on the sections of a
cube. Hence no entry of the error exceeds max|z| |r| / _TOLERANCE. That assumes nothing about M,
and an M that cannot reach some direction does not solve for g.
"""

import math

from .extended import ExtendedSystem
from .iterations import Aim
from .runs import GAIN, ROUNDING, Outcome, Run, Settings, Step, diverges
from .system import Column, Iterate, largest

_ROUNDOFF = 2.0**-53
_TOLERANCE = 2.0**-22  # The bound then holds for all but one g in a million.


class _Descent:
    """An iteration that goes on for as long as the residual falls.

    As with float64 residuals, it turns to the scaled rows once the normwise error is down. If it
    stalls there, it goes back to the caller's rows for good: a noisy M may suit those better.
    """

    def __init__(self, system: ExtendedSystem, settings: Settings, b: Column, at: Iterate) -> None:
        self._system, self._settings, self._b = system, settings, b
        self.at, self.best, self.solves = at, at, 0
        self._least, self._since_gain = (True, math.inf), list[float]()
        self._begin(0)
        self._judge()

    def _begin(self, stage: int) -> None:
        system, settings = self._system, self._settings
        aim = Aim(1.0, ROUNDING) if stage == 1 else Aim(system.weights, 0)
        self._iterates = settings.steps(system, self._b, self.at, aim, settings.restart)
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
        lengths = system.length(at.residual), system.length(system.weights * at.residual)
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


def _inverse_bound(system: ExtendedSystem, settings: Settings) -> tuple[float, int, str | None]:
    """A bound on the length of each row of A^-1; the solves it took; and why there is none."""
    g = system.random_column()
    descent = _Descent(system, settings, g, system.start(g))
    tolerance = _TOLERANCE * largest(g.values) / largest(g.given)  # In the column's units.
    while not system.residual_bound(descent.at) <= tolerance:
        if reason := descent.advance(settings.maxiter):
            return math.inf, descent.solves, reason
    size = largest(descent.at.x) + system.rounding(descent.at)
    return size / tolerance, descent.solves, None


def to_forward_error(system: ExtendedSystem, settings: Settings, b: Column, start: Iterate) -> Run:
    """Iterate until x is within 3 roundoffs of the solution: 1 for the bound, 2 for rounding."""
    if system.normwise_error(b, start) == 0 and (not b.size or system.solves_exactly(b, start)):
        return Outcome(start.x, "converged")
    descent, before = _Descent(system, settings, b, start), start
    bound, allowed = math.inf, settings.maxiter
    while not (reason := descent.advance(allowed)):
        at = descent.at
        yield (step := Step(at.x, system.rounded_error(b, at)))
        if step.error == math.inf:
            return Outcome(descent.best.x, "not finite")
        if system.solves_exactly(b, at):
            return Outcome(at.x, "converged")
        goal, residual = _ROUNDOFF * largest(at.parts[0]), system.residual_bound(at)
        # A^-1 has a row of length 1 / |A| or more, so the bound cannot be of use before this.
        is_near = residual <= _TOLERANCE * goal and largest(at.x - before.x) <= 2 * goal
        if bound == math.inf and (is_near or largest(at.residual) == 0):
            left = settings._replace(maxiter=allowed - descent.solves)
            bound, solves, reason = _inverse_bound(system, left)
            allowed -= solves
            yield from [step] * solves
            if reason:
                break
        if bound * residual <= goal:
            # Where x is subnormal, float64 cannot hold those digits.
            return Outcome(at.x, "converged" if system.rounding(at) <= 2 * goal else "stagnation")
        before = at
    return Outcome(descent.best.x, reason)
