"""ILU(0): L U = A on A's pattern, with a unit L."""

from typing import Any

from ..kernels.cpu import incomplete
from .breakdown import BreakdownError
from .factors import Cut, Factors, Recipe, finished, widened


def ilu0(matrix: Any, cut: Cut, recipe: Recipe) -> Factors:
    lower, upper = widened(cut(True)), widened(cut(False))
    if (row := incomplete.lu(lower.arrays, upper.arrays)) >= 0:
        raise BreakdownError(f"ILU(0) meets a zero pivot in row {row}")
    return Factors(finished(lower), finished(upper))
