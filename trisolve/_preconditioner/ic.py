"""Incomplete Cholesky: L L^H = A + shift diag(A), on the pattern."""

from functools import cache
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._backends.cpu.convert import convert
from .._backends.cpu.values import sizes_of
from .._data.formats import limits, own_format
from .._data.triangle import cut_triangle
from .._types import DType
from ..kernels.cpu import incomplete
from .breakdown import BreakdownError
from .numeric import Result, Task, asymmetry, check_finite, kernel_arguments, out_of_range

# shift="auto" tries these in turn. Past the last, the factor would be little more than a diagonal.
AUTO_SHIFTS = (0.0, *(0.001 * 2**doublings for doublings in range(21)))


@cache
def _tolerance(dtype: DType) -> float:
    """Assembly leaves rounding errors, so the triangles need only share most of their digits."""
    return float(limits(own_format(dtype)).eps) ** (2 / 3)


def _check_hermitian(matrix: Any, tolerance: float) -> None:
    i, j = asymmetry(matrix, np.sqrt(tolerance * np.abs(matrix.diagonal()), dtype=float))
    if i < 0:
        return
    fault = (
        f"A is not Hermitian in row {i}: entry {i, j} is {matrix[i, j]} and the conjugate of "
        f"entry {j, i} is {np.conj(matrix[j, i])}"
    )
    one_triangle = i != j and cut_triangle(matrix, i > j, matrix.dtype)[1] < 0
    hint = f"If the triangle that is stored stands for a Hermitian matrix, pass lower={i > j}"
    raise BreakdownError(fault, hint if one_triangle else None)


def _check(task: Task) -> None:
    """Raise for the faults of A that no shift cures."""
    matrix, side = task.source.to_scipy(), task.recipe.reads_lower
    check_finite(matrix, side)
    diagonal = matrix.diagonal()
    compared = matrix if side is None else sp.diags_array(diagonal, format="csr")
    _check_hermitian(compared, _tolerance(task.source.dtype))
    if (wrong := diagonal.real <= 0).any():
        raise BreakdownError(
            f"A is not positive definite: the diagonal of row {wrong.argmax()} is "
            f"{diagonal.real[wrong.argmax()]}, and no shift cures that",
            "If it is negative definite, pass -A" if (diagonal.real < 0).all() else None,
        )
    if (precision := task.recipe.precision) is not None:
        scaled = task.source._replace(data=task.values).to_scipy().diagonal().real
        if (wrong := sizes_of(convert(scaled, precision)) == 0).any():
            raise out_of_range(int(wrong.argmax()), precision)


def ic(task: Task) -> Result:
    """The second array of the result is L's transpose."""
    recipe, listing, shift = task.recipe, task.listing, task.recipe.parameter
    # The kernel only raises a doubt, and early enough that its own rounding does not matter.
    reading = recipe.reads_lower is None, _tolerance(task.source.dtype) / 2
    cursors = np.empty(listing.lower.n, np.int32)
    for attempt, alpha in enumerate(AUTO_SHIFTS if isinstance(shift, str) else (shift,)):
        first, last = kernel_arguments(task)
        row, doubt = incomplete.cholesky(*first, cursors, alpha, reading, *last)
        if attempt == 0 and (row >= 0 or doubt or listing.unmatched):
            _check(task)
        if row < 0:
            return Result(first[3][0], first[3][1], alpha)
    hint = "If A is positive definite, pass a larger shift or shift='auto'"
    raise BreakdownError(
        f"IC({recipe.fill}) breaks down in row {listing.row(row)} with shift {alpha:g}: "
        "the pivot is not positive",
        None if isinstance(shift, str) else hint,
    )
