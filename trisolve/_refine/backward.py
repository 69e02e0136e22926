"""Refining one column with residuals in float64, until each row's backward error is small."""

import math
from collections.abc import Generator
from typing import NamedTuple

from .iterations import Aim
from .runs import GAIN, ROUNDING, Outcome, Run, Settings, Step, diverges, finished
from .system import Column, Iterate, System, largest

UNEXPLAINED = 0.01  # The share of b that a converged x may leave in the residual.
SLIGHT = 1e-4  # On a nearly singular system, a correction is a far larger share of x than this.
_NOISE = 100 * ROUNDING  # In rows this well solved, a residual that rises is no sign of divergence.


class _Rank(NamedTuple):
    """How good an iterate is. The smaller is the better, field by field."""

    first_stage: bool
    unexplained: bool  # Whether it leaves too much of b in the residual.
    normwise: bool  # Whether it explains b, but has lost the first stage's normwise error.
    score: float  # The error that its stage brings down.


class _End(NamedTuple):
    """The outcome of iterating on one column."""

    best: Iterate
    reason: str
    solved: Iterate | None  # The last iterate that solved every row, whether it explains b or not.
    solves: int


def _by_rows(
    system: System, b: Column, at: Iterate, error: float, rtol: float
) -> tuple[bool, _Rank]:
    """Whether an iterate of the second stage solves every row, and its rank."""
    level, allowed = max(rtol, ROUNDING), max(rtol, UNEXPLAINED)
    rows = system.row_error(b, at)
    solved = max(error, rows) <= rtol
    if (left := system.unexplained(b, at.residual)) <= allowed and solved:
        left = system.unexplained(b, system.certain_residual(b, at))
    explains = left <= allowed
    rank = _Rank(False, not explains, explains and error > level, max(rows, left * level / allowed))
    return solved, rank


def _iterate(
    system: System, b: Column, at: Iterate, settings: Settings
) -> Generator[Step, None, _End]:
    """Bring the normwise error down, and then go on from that x until every row is solved.

    Only the second stage minimises the residual of the scaled rows. Doing so from the start can
    ruin x where M is inexact and the rows differ in size.
    """
    steps, rtol, maxiter, restart, patience = settings
    error, size = system.errors(b, at)
    if error <= rtol and not b.size:
        return _End(at, "converged", None, 0)
    iterates, first_stage = steps(system, b, at, Aim(system.weights, 0), restart), True
    best, least, last_solved = at, _Rank(True, False, False, math.inf), None
    solves, mark, lowest, since_gain = 0, math.inf, size, list[float]()
    while error < math.inf:
        if first_stage and error <= max(rtol, ROUNDING):
            iterates = steps(system, b, at, Aim(1.0, min(rtol / 2, ROUNDING)), restart)
            first_stage, mark = False, math.inf
        rank = _Rank(True, False, False, error)
        if not first_stage:
            solved, rank = _by_rows(system, b, at, error, rtol)
            if solved and not rank.unexplained:
                return _End(at, "converged", at, solves)
            last_solved = at if solved else last_solved
        if rank < least:
            best, least = at, rank
        if solves and rank.score < GAIN * mark:
            mark, since_gain = rank.score, []
        # From an x0 that is far too large, x shrinks with the residual, so the error stays.
        if b.size < size < GAIN * lowest:
            lowest, mark, since_gain = size, math.inf, []
        since_gain.append(size)
        if len(since_gain) > patience:
            grows = system.row_error(b, at) > _NOISE and diverges(since_gain)
            return _End(best, "divergence" if grows else "stagnation", last_solved, solves)
        if solves == maxiter:
            return _End(best, "maxiter", last_solved, solves)
        if (following := next(iterates, None)) is None:
            return _End(best, "stagnation", last_solved, solves)
        at, solves = following, solves + 1
        error, size = system.errors(b, at)
        yield Step(at.x, error)
    return _End(best, "not finite", last_solved, solves)


def _rounded_solution(
    system: System, b: Column, at: Iterate, settings: Settings, failure: Outcome
) -> Run:
    """The true solution, rounded, if slight corrections lead there from x; else the failure.

    Where columns differ in size, even that can leave more than b in a row of small entries. So x
    and its corrections are summed exactly, and must explain all of b, which nothing does if the
    system has no solution. x rests until a correction is complete.
    """
    parts, found, left = [at.x], at, settings._replace(rtol=SLIGHT)
    while not system.unexplained(b, residual := system.exact_residual(b, parts)) <= ROUNDING:
        rest = system.column(residual, rows_scaled=True)
        solves, end = finished(_iterate(system, rest, system.start(rest), left))
        left = left._replace(maxiter=left.maxiter - solves)
        resting = [Step(found.x, system.normwise_error(b, found))] * solves
        parts.append(system.solution(rest.peak, end.best.x))
        is_slight = largest(parts[-1]) <= SLIGHT * largest(at.x)
        if not (end.reason == "converged" and solves and is_slight):
            yield from resting
            return failure._replace(reason="maxiter") if end.reason == "maxiter" else failure
        found = system.iterate(b, found.x + parts[-1])
        yield from (*resting[1:], Step(found.x, system.normwise_error(b, found)))
    # Rounding is no excuse in the rows that hold b's large entries.
    is_large = system.weights * abs(b.values) > UNEXPLAINED * b.size
    explains = system.unexplained(b, system.exact_residual(b, [found.x]) * is_large) <= UNEXPLAINED
    error = max(system.normwise_error(b, found), system.row_error(b, found))
    return Outcome(found.x, "converged") if explains and error <= settings.rtol else failure


def to_backward_error(system: System, settings: Settings, b: Column, start: Iterate) -> Run:
    """Iterate until ``rtol`` holds in every row, and x explains b."""
    best, reason, solved, solves = yield from _iterate(system, b, start, settings)
    if solved and reason != "converged":
        left = settings._replace(maxiter=settings.maxiter - solves)
        return (yield from _rounded_solution(system, b, solved, left, Outcome(best.x, reason)))
    return Outcome(best.x, reason)
