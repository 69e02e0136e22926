"""Settling whether an x that solves every row is right, by iterating with exact residuals.

x is then a sum of doubles, so its residual can fall far below what rounding leaves. That brings the
small unknowns to their own accuracy, and shows whether anything explains b.
"""

from .._types import Array
from .descent import Descent
from .extended import ExtendedSystem
from .judge import ROUGHLY, Verdict, share
from .runs import ROUNDING, Outcome, Run, Settings, Step
from .singular import Sensitivity, huge_terms, is_null_vector, sensitivity
from .system import Column, Iterate, System


def doubt(system: System, b: Column, at: Iterate, rtol: float) -> float:
    """How many times too large the judge finds the residual of an iterate in float64."""
    verdict = system.judge.verdict(at.x, b.values, rtol)
    found = max(verdict.in_rows(at.residual, strictly=True), verdict.beside_b(at.residual))
    if found <= 1 and verdict.needs_exact_residual:
        return verdict.beside_b(system.exact_residual(b, [at.x]))
    return found


def _solves_rows(system: System, b: Column, at: Iterate, verdict: Verdict) -> bool:
    """Whether x solves every row, and rounding has not lost b's large entries beside it."""
    is_large = system.weights * abs(b.values) > ROUGHLY * b.size
    return (
        verdict.solves_rows(at.residual)
        and max(system.normwise_error(b, at), system.row_error(b, at)) <= verdict.rtol
        and system.unexplained(b, at.residual * is_large) <= max(verdict.rtol, ROUGHLY)
    )


def settle(plain: System, settings: Settings, b: Column, first: Array) -> Run:
    """Go on from ``first`` until x passes the judge's strict test, or M makes no more headway."""
    system, allowed = ExtendedSystem(plain), settings.maxiter
    descent = Descent.in_own_units(system, settings, b, system.iterate(b, first))
    accepted: Array | None = None
    found: Sensitivity | None = None
    while True:
        x, residual, _ = rounded = system.rounded(descent.at)
        step = Step(x, system.normwise_error(b, rounded))
        if descent.solves:
            yield step
        verdict = system.judge.verdict(x, b.values, settings.rtol)
        explains_b = verdict.explains_b(descent.at.residual)
        leaves_only_rounding = share(residual, verdict.terms) <= 4 * ROUNDING
        if (explains_b or leaves_only_rounding) and _solves_rows(system, b, rounded, verdict):
            if not found and huge_terms(system, x, verdict).any():
                left = settings._replace(maxiter=allowed - descent.solves)
                found = yield from sensitivity(system, left, verdict, step)
                allowed -= found.solves
            if found and (
                found.failure == "maxiter" or is_null_vector(system, b, x, verdict, found)
            ):
                return Outcome(first, found.failure or "stagnation")
            if explains_b or (found and found.is_singular):
                accepted = x
                if verdict.solves_rows(residual, strictly=True):
                    return Outcome(x, "converged")
        if reason := descent.advance(allowed):
            return Outcome(first, reason) if accepted is None else Outcome(accepted, "converged")
