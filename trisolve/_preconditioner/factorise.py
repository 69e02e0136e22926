"""From a matrix to the triangles of IC(0), ILU(0) and SSOR, on the host and in double precision."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.formats import FLOAT64, limits, numeric, own_format, promote
from .._data.triangle import Triangle, arrays_of, entry_at, half_of, on_pattern_of, rows_of
from .._data.validation import canonical, few_entries, working_dtype
from ..kernels.cpu import halves, incomplete
from ..kernels.cpu.jit import Array
from .breakdown import BreakdownError, explained, refuse_empty

# shift="auto" tries these in turn. Past the last, the factor would be little more than a diagonal.
AUTO_SHIFTS = (0.0, *(0.001 * 2**doublings for doublings in range(21)))


class Recipe(NamedTuple):
    """Where the factors came from."""

    method: str
    parameter: Any = None  # The shift or omega that was asked for.
    permutations: tuple[Array, Array] | None = None  # perm_r and perm_c, as SuperLU means them.
    reads_lower: bool | None = None  # Which triangle stands for a Hermitian A; None for both.


class Factors(NamedTuple):
    lower: Triangle
    upper: Triangle | None  # None stands for the adjoint of the lower one.
    shift: float | None = None


Half = Callable[[bool], Triangle]  # Cuts the lower or the upper triangle out of A.


def _widened(triangle: Triangle, copy: bool = False) -> Triangle:
    return triangle.with_data(
        triangle.data.astype(promote(triangle.data.dtype, FLOAT64), copy=copy)
    )


def _finished(factor: Triangle) -> Triangle:
    """The factor in A's own dtype, or in float32 if that is narrower."""
    dtype = working_dtype(factor.dtype)
    data = factor.data.astype(dtype, copy=False)
    broken = ~np.isfinite(data)
    places = factor.diagonal_places
    broken[places[data[places] == 0]] = True
    if broken.any():
        row = entry_at(factor, int(broken.argmax()))[0]
        raise BreakdownError(
            f"row {row} of a factor leaves the range of {dtype}",
            "If A's entries lie near the ends of that range, scale them toward 1",
        )
    return replace(factor, data=data, dtype=dtype)


def _asymmetry(matrix: Any, allowance: Array) -> tuple[int, int]:
    return halves.find_asymmetry(arrays_of(matrix), allowance, matrix.indptr.copy())


def _check_hermitian(matrix: Any, lower: Triangle) -> None:
    """Assembly leaves rounding errors, so the triangles need only share most of their digits."""
    tolerance = float(limits(own_format(lower.dtype)).eps) ** (2 / 3)
    allowance = np.sqrt(tolerance * np.abs(lower.data[lower.diagonal_places]), dtype=float)
    i, j = _asymmetry(matrix, allowance)
    if i < 0:
        return
    fault = (
        f"A is not Hermitian in row {i}: entry {i, j} is {matrix[i, j]} and the conjugate of "
        f"entry {j, i} is {np.conj(matrix[j, i])}"
    )
    one_triangle = i != j and half_of(matrix, i > j, lower.dtype)[1] < 0
    hint = f"If the triangle that is stored stands for a Hermitian matrix, pass lower={i > j}"
    raise BreakdownError(fault, hint if one_triangle else None)


def _ic0(matrix: Any, half: Half, recipe: Recipe) -> Factors:
    lower, shift = half(True), recipe.parameter
    diagonal = lower.data[lower.diagonal_places]
    both = recipe.reads_lower is None
    _check_hermitian(matrix if both else sp.diags_array(diagonal, format="csr"), lower)
    if (wrong := diagonal.real <= 0).any():
        raise BreakdownError(
            f"A is not positive definite: the diagonal of row {wrong.argmax()} is "
            f"{diagonal.real[wrong.argmax()]}, and no shift cures that",
            "If it is negative definite, pass -A" if (diagonal.real < 0).all() else None,
        )
    for alpha in AUTO_SHIFTS if isinstance(shift, str) else (shift,):
        factor = _widened(lower, copy=True)
        row = incomplete.cholesky(*factor.arrays, alpha)
        if row < 0:
            return Factors(_finished(factor), None, alpha)
    hint = "If A is positive definite, pass a larger shift or shift='auto'"
    raise BreakdownError(
        f"IC(0) breaks down in row {row} with shift {alpha:g}: the pivot is not positive",
        None if isinstance(shift, str) else hint,
    )


def _ilu0(matrix: Any, half: Half, recipe: Recipe) -> Factors:
    lower, upper = _widened(half(True)), _widened(half(False))
    if (row := incomplete.lu(lower.arrays, upper.arrays)) >= 0:
        raise BreakdownError(f"ILU(0) meets a zero pivot in row {row}")
    return Factors(_finished(lower), _finished(upper))


def _ssor(matrix: Any, half: Half, recipe: Recipe) -> Factors:
    """(D + omega L) D^-1 (D + omega U) / (omega (2 - omega)), with |D|^-1/2 given to each side.

    For a positive definite A the factors are then each other's adjoint. Only one is kept, so that
    rounding to ``storage`` cannot part them.
    """
    lower, upper, omega = _widened(half(True)), half(False), recipe.parameter
    diagonal = lower.data[lower.diagonal_places]
    if (zeros := diagonal == 0).any():
        raise BreakdownError(
            f"SSOR divides by the diagonal, and that of row {zeros.argmax()} is zero or missing"
        )

    def scaled(factor: Triangle, scales: Array) -> Triangle:
        factor.data[:] *= scales
        factor.data[factor.diagonal_places] /= omega
        return _finished(factor)

    left = np.sqrt(omega / (2 - omega)) / np.sqrt(np.abs(diagonal))
    lower = scaled(lower, left[lower.indices])
    if (diagonal.real > 0).all() and _asymmetry(matrix, np.zeros(lower.n))[0] < 0:
        return Factors(lower, None)
    right = left * np.sign(diagonal).conj()
    return Factors(lower, scaled(_widened(upper), right[rows_of(upper)]))


METHODS = {"ic0": _ic0, "ilu0": _ilu0, "ssor": _ssor}


def _ilu0_works(matrix: Any) -> bool:
    try:
        _ilu0(matrix, lambda lower: half_of(matrix, lower, matrix.dtype)[0], Recipe("ilu0"))
    except BreakdownError:
        return False
    return True


def factorise(A: Any, recipe: Recipe, model: Factors | None = None) -> Factors:
    """Factorise a matrix from ``as_matrix``, on the pattern of a model if one is given."""
    side = recipe.reads_lower
    if (few := few_entries(A)) is not None:
        refuse_empty(few, side)
    matrix, dtype = canonical(A), numeric(A.dtype, "A")
    if side is not None:
        matrix = half_of(matrix, side, dtype)[0].to_scipy(copy=False)
    if (wrong := ~np.isfinite(matrix.data)).any():
        place = int(wrong.argmax())
        raise ValueError(
            f"entry {entry_at(matrix, place)} of A is {matrix.data[place]}; "
            "replace it, since a factorisation needs finite entries"
        )
    if side is False:
        matrix = matrix.T.conj().tocsr()

    def half(lower: bool) -> Triangle:
        triangle = half_of(matrix, lower, dtype)[0]
        pattern = model and (model.lower if lower else model.upper)
        return on_pattern_of(pattern, triangle) if pattern else triangle

    with np.errstate(all="ignore"):  # _finished reports what left the range.
        try:
            return METHODS[recipe.method](matrix, half, recipe)
        except BreakdownError as error:
            breakdown = error
        whole = matrix if side is None else (matrix + sp.tril(matrix, -1).T.conj()).tocsr()
        refuse_empty(whole.tocoo())
        raise explained(breakdown, recipe.method != "ilu0" and _ilu0_works(whole), side is not None)
