"""Symmetric successive over-relaxation, as two triangles."""

from typing import Any

import numpy as np

from .._data.sparsity import rows_of
from .._data.triangle import Triangle
from ..kernels.cpu.jit import Array
from .breakdown import BreakdownError
from .factors import Cut, Factors, Recipe, asymmetry, finished, widened


def ssor(matrix: Any, cut: Cut, recipe: Recipe) -> Factors:
    """(D + omega L) D^-1 (D + omega U) / (omega (2 - omega)), with |D|^-1/2 given to each side.

    For a positive definite A the factors are then each other's adjoint. Only one is kept, so that
    rounding to ``storage`` cannot part them.
    """
    lower, upper, omega = widened(cut(True)), cut(False), recipe.parameter
    diagonal = lower.diagonal
    if (zeros := diagonal == 0).any():
        raise BreakdownError(
            f"SSOR divides by the diagonal, and that of row {zeros.argmax()} is zero or missing"
        )

    def scaled(factor: Triangle, scales: Array) -> Triangle:
        factor.data[:] *= scales
        factor.data[factor.sparsity.diagonal_offsets] /= omega
        return finished(factor)

    left = np.sqrt(omega / (2 - omega)) / np.sqrt(np.abs(diagonal))
    lower = scaled(lower, left[lower.sparsity.indices])
    if (diagonal.real > 0).all() and asymmetry(matrix, np.zeros(lower.n))[0] < 0:
        return Factors(lower, None)
    right = left * np.sign(diagonal).conj()
    return Factors(lower, scaled(widened(upper), right[rows_of(upper.sparsity)]))
