"""Refining one column with residuals in float64, until each row's backward error is small."""

import math
from collections.abc import Generator
from typing import NamedTuple

from .doubt import doubt, settle
from .iterations import Aim
from .judge import ROUGHLY
from .runs import GAIN, ROUNDING, Outcome, Run, Settings, Step, diverges
from .system import Column, Iterate, System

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
    solved: Iterate | None  # The last iterate that solved every row, though it may be in doubt.
    solves: int


def _rank(system: System, b: Column, at: Iterate, error: float, rows: float, rtol: float) -> _Rank:
    """That of an iterate of the second stage, from its normwise error and its worst row's."""
    level, allowed = max(rtol, ROUNDING), max(rtol, ROUGHLY)
    explains = (left := system.unexplained(b, at.residual)) <= allowed
    return _Rank(False, not explains, explains and error > level, max(rows, left * level / allowed))


def _iterate(
    system: System, b: Column, at: Iterate, settings: Settings
) -> Generator[Step, None, _End]:
    """Bring the normwise error down, and then go on from that x until every row is solved.

    Only the second stage minimises the residual of the scaled rows. Doing so from the start can
    ruin x where M is inexact and the rows differ in size.
    """
    steps, rtol, maxiter, in_doubt, patience = settings
    error, size = system.errors(b, at)
    if error <= rtol and not b.size:
        return _End(at, "converged", None, 0)
    iterates, first_stage = steps(system, b, at, Aim(system.weights, 0)), True
    best, least, last_solved = at, _Rank(True, False, False, math.inf), None
    solves, mark, lowest, since_gain = 0, math.inf, size, list[float]()
    while error < math.inf:
        if first_stage and error <= max(rtol, ROUNDING):
            iterates = steps(system, b, at, Aim(1.0, min(rtol / 2, ROUNDING)))
            first_stage, mark = False, math.inf
        rank = _Rank(True, False, False, error)
        if not first_stage:
            rank = _rank(system, b, at, error, rows := system.row_error(b, at), rtol)
            if max(error, rows) <= rtol:
                if doubt(system, b, at, rtol) <= 1:
                    return _End(at, "converged", at, solves)
                last_solved, maxiter = at, in_doubt
        if rank < least:
            best, least = at, rank
        if last_solved is at and rows <= ROUNDING:  # Float64 can show no more.
            return _End(best, "stagnation", at, solves)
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


def to_backward_error(system: System, settings: Settings, b: Column, start: Iterate) -> Run:
    """Iterate until ``rtol`` holds in every row, and the judge accepts x."""
    best, reason, solved, solves = yield from _iterate(system, b, start, settings)
    if solved is None or reason == "converged":
        return Outcome(best.x, reason)
    left = settings._replace(maxiter=settings.in_doubt - solves)
    x, reason = yield from settle(system, left, b, solved.x)
    return Outcome(x if reason == "converged" else best.x, reason)
