"""What ``refine`` returns."""

import math
from dataclasses import dataclass
from functools import cached_property

from .._types import Array

# From the best to the worst. A block of columns has the worst of theirs.
REASONS = "converged", "maxiter", "stagnation", "divergence", "not finite"


@dataclass(frozen=True, init=False)
class Refinement:
    """The result of `refine`.

    Attributes
    ----------
    x : ndarray
        The best solution found, in float64 or complex128 and of b's kind and shape.
    converged : bool
        Whether every column met the test that `residual` selects.
    history : list of float
        The normwise `backward_error` after each solve with M, of the worst column. It can lie below
        `rtol` before x has converged.
    reason : str
        Why the iteration ended: "converged", "maxiter", "stagnation", "divergence" or
        "not finite". If columns differ, it is the one that comes last in this list. It is no field
        of the dataclass, so it takes no part in comparing, printing or ``astuple``.

    Examples
    --------
    >>> result = trisolve.refine([[2.0]], [4.0], trisolve.TriangularSolver([[2.0]]))
    >>> result
    Refinement(x=array([2.]), converged=True, history=[0.0])
    >>> result.reason
    'converged'
    """

    __module__ = "trisolve._refine"  # The name that pickles hold.

    x: Array
    converged: bool
    history: list[float]

    def __init__(
        self, x: Array, converged: bool, history: list[float], reason: str | None = None
    ) -> None:
        vars(self).update(x=x, converged=converged, history=history)
        if reason is not None:
            vars(self).update(reason=reason)

    @cached_property
    def reason(self) -> str:
        """Why the iteration ended.

        A result that was stored or built without a reason has the one that its fields prove, or
        else "unknown".
        """
        if self.converged:
            return "converged"
        return "unknown" if self.history and math.isfinite(self.history[-1]) else "not finite"
