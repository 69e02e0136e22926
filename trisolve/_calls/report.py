"""What a solve of a general system says of itself: its record, and the wording of its failure."""

from dataclasses import dataclass
from typing import Any

from numpy.linalg import LinAlgError

from .._types import Array

_MOST_NOTES = 10
_OTHER_M = "pass a stronger M, such as trisolve.from_superlu(splu(A))"
_SINGULAR = (
    "If A is singular, b must lie in its range: for a Laplacian with free ends, take off its mean"
)
_REMEDIES = {
    "maxiter": f"The steps ran out; pass a larger maxiter, or {_OTHER_M}. {_SINGULAR}",
    "stagnation": f"The residual ceased to fall; {_OTHER_M}. {_SINGULAR}",
    "singular": "A is singular or nearly so, and the system seems to have no solution. "
    + _SINGULAR,
    "not finite": "Inf or NaN came from M, or x overflowed; use a wider precision in M, or scale A "
    "and b toward 1",
    "no preconditioner": "No M could be built within the bounds on fill and work; pass one, such "
    "as trisolve.from_superlu(splu(A))",
    "single precision": "x is out of the range of single precision, or A is singular there; pass A "
    f"or b in double precision. {_SINGULAR}",
}


@dataclass(frozen=True)
class Report:
    """The record of one call of `LinearSolver.solve`.

    Attributes
    ----------
    method : str
        The last that was used: "cg", "gmres" or "bicgstab"; or "none", if no step was needed.
    steps : int
        Those of all the columns. A step applies M once, or in "bicgstab" twice.
    residual : float
        ``|b - A x| / |b|`` in the 2-norm, computed afresh, for the worst column.
    history : list of float
        The same after each step, as the method itself has it, column after column. Where rows
        differ widely in size, the small ones count for more.
    recipes : list of str
        The call for each M that was built or refactorised during the solve.
    reason : str
        "converged"; or after an error, "maxiter", "stagnation", "singular", "not finite",
        "single precision" or "no preconditioner".
    notes : tuple of str
        In words, why each M was left or could not be built, and which one finished.
    """

    __module__ = "trisolve._calls"  # The name that pickles hold.
    method: str
    steps: int
    residual: float
    history: list[float]
    recipes: list[str]
    reason: str
    notes: tuple[str, ...] = ()


class ConvergenceError(LinAlgError):
    """`linsolve` or a `LinearSolver` has found no x that it can vouch for.

    Attributes
    ----------
    x : ndarray
        The best that it found, which is finite. In a block, later columns have their first guess.
    report : Report
        As `LinearSolver.report`.

    Examples
    --------
    >>> try:
    ...     trisolve.linsolve([[1, -1], [-1, 1]], [1, 3])
    ... except trisolve.ConvergenceError as error:
    ...     print(error.report.reason)
    singular
    """

    __module__ = "trisolve"

    def __init__(self, message: str, x: Array, report: Report) -> None:
        super().__init__(message)
        self.x, self.report = x, report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.x, self.report)


def not_finite(name: str) -> str:
    overflow = ", or scale A toward 1 if the sum of a row's sizes overflows" * (name == "A")
    return f"{name} has a NaN or an Inf; replace it with a finite number{overflow}"


def failure(report: Report, methods: list[str], rtol: float, column: int | None) -> str:
    """What was tried, how far it got, and what to do."""
    where = "" if column is None else f" in column {column}"
    tried = " and then ".join(methods) or report.method
    notes = f" On the way, {'; '.join(report.notes[-_MOST_NOTES:])}." if report.notes else ""
    return (
        f"no solution was found{where}: {tried} took {report.steps} steps, and left "
        f"{report.residual:.1e} of b for rtol={rtol:g}.{notes} {_REMEDIES[report.reason]}"
    )
