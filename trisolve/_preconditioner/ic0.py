"""IC(0): L L^H = A + shift diag(A), on A's pattern."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from .._data.formats import limits, own_format
from .._data.triangle import Triangle, cut_triangle
from ..kernels.cpu import incomplete
from .breakdown import BreakdownError
from .factors import Cut, Factors, Recipe, asymmetry, finished, widened

# shift="auto" tries these in turn. Past the last, the factor would be little more than a diagonal.
AUTO_SHIFTS = (0.0, *(0.001 * 2**doublings for doublings in range(21)))


def _check_hermitian(matrix: Any, lower: Triangle) -> None:
    """Assembly leaves rounding errors, so the triangles need only share most of their digits."""
    tolerance = float(limits(own_format(lower.dtype)).eps) ** (2 / 3)
    allowance = np.sqrt(tolerance * np.abs(lower.diagonal), dtype=float)
    i, j = asymmetry(matrix, allowance)
    if i < 0:
        return
    fault = (
        f"A is not Hermitian in row {i}: entry {i, j} is {matrix[i, j]} and the conjugate of "
        f"entry {j, i} is {np.conj(matrix[j, i])}"
    )
    one_triangle = i != j and cut_triangle(matrix, i > j, lower.dtype)[1] < 0
    hint = f"If the triangle that is stored stands for a Hermitian matrix, pass lower={i > j}"
    raise BreakdownError(fault, hint if one_triangle else None)


def ic0(matrix: Any, cut: Cut, recipe: Recipe) -> Factors:
    lower, shift = cut(True), recipe.parameter
    diagonal = lower.diagonal
    both = recipe.reads_lower is None
    _check_hermitian(matrix if both else sp.diags_array(diagonal, format="csr"), lower)
    if (wrong := diagonal.real <= 0).any():
        raise BreakdownError(
            f"A is not positive definite: the diagonal of row {wrong.argmax()} is "
            f"{diagonal.real[wrong.argmax()]}, and no shift cures that",
            "If it is negative definite, pass -A" if (diagonal.real < 0).all() else None,
        )
    for alpha in AUTO_SHIFTS if isinstance(shift, str) else (shift,):
        factor = widened(lower, copy=True)
        row = incomplete.cholesky(*factor.arrays, alpha)
        if row < 0:
            return Factors(finished(factor), None, alpha)
    hint = "If A is positive definite, pass a larger shift or shift='auto'"
    raise BreakdownError(
        f"IC(0) breaks down in row {row} with shift {alpha:g}: the pivot is not positive",
        None if isinstance(shift, str) else hint,
    )
