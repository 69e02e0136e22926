"""From a matrix to the triangles of IC(0), ILU(0) and SSOR, on the host and in double precision."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from .._data.formats import FLOAT64, limits, numeric, own_format, promote
from .._data.triangle import Triangle, arrays_of, entry_at, half_of, on_pattern_of, rows_of
from .._data.validation import canonical, working_dtype
from ..kernels.cpu import halves, incomplete
from ..kernels.cpu.jit import Array

# shift="auto" tries these in turn. Past the last, the factor would be little more than a diagonal.
AUTO_SHIFTS = (0.0, *(0.001 * 2**doublings for doublings in range(21)))


class Factors(NamedTuple):
    lower: Triangle
    upper: Triangle | None  # None stands for the adjoint of the lower one.
    shift: float | None = None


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
        raise LinAlgError(
            f"row {entry_at(factor, int(broken.argmax()))[0]} of a factor leaves the range of "
            f"{dtype}; equilibrate A, or use from_superlu(spilu(A)), which pivots"
        )
    return replace(factor, data=data, dtype=dtype)


def _asymmetry(matrix: Any, allowance: Array) -> tuple[int, int]:
    return halves.find_asymmetry(arrays_of(matrix), allowance, matrix.indptr.copy())


def _check_hermitian(matrix: Any, lower: Triangle) -> None:
    """Assembly leaves rounding errors, so the triangles need only share most of their digits."""
    tolerance = float(limits(own_format(lower.dtype)).eps) ** (2 / 3)
    allowance = np.sqrt(tolerance * np.abs(lower.data[lower.diagonal_places]), dtype=float)
    i, j = _asymmetry(matrix, allowance)
    if i >= 0:
        raise LinAlgError(
            f"A is not Hermitian in row {i}: entry {i, j} is {matrix[i, j]} and the conjugate of "
            f"entry {j, i} is {np.conj(matrix[j, i])}. Pass both triangles of a Hermitian matrix, "
            "or use ilu0"
        )


def _ic0(lower: Triangle, shift: float | str) -> Factors:
    diagonal = lower.data[lower.diagonal_places].real
    if (wrong := diagonal <= 0).any():
        raise LinAlgError(
            f"A is not positive definite: the diagonal of row {wrong.argmax()} is "
            f"{diagonal[wrong.argmax()]}, and no shift cures that. Use ilu0, or pass -A if it is "
            "negative definite"
        )
    for alpha in AUTO_SHIFTS if isinstance(shift, str) else (shift,):
        factor = _widened(lower, copy=True)
        row = incomplete.cholesky(*factor.arrays, alpha)
        if row < 0:
            return Factors(_finished(factor), None, alpha)
    remedy = "use ilu0" if isinstance(shift, str) else "pass a larger shift or shift='auto'"
    raise LinAlgError(
        f"IC(0) breaks down in row {row} with shift {alpha:g}: the pivot is not positive; {remedy}"
    )


def _ilu0(lower: Triangle, upper: Triangle) -> Factors:
    lower, upper = _widened(lower), _widened(upper)
    if (row := incomplete.lu(lower.arrays, upper.arrays)) >= 0:
        raise LinAlgError(
            f"ILU(0) meets a zero pivot in row {row}; permute large entries onto the diagonal, or "
            "use from_superlu(spilu(A)), which pivots"
        )
    return Factors(_finished(lower), _finished(upper))


def _ssor(matrix: Any, lower: Triangle, upper: Triangle, omega: float) -> Factors:
    """(D + omega L) D^-1 (D + omega U) / (omega (2 - omega)), with |D|^-1/2 given to each side.

    For a positive definite A the factors are then each other's adjoint. Only one is kept, so that
    rounding to ``storage`` cannot part them.
    """
    lower = _widened(lower)
    diagonal = lower.data[lower.diagonal_places]
    if (zeros := diagonal == 0).any():
        raise LinAlgError(
            f"SSOR divides by the diagonal, and that of row {zeros.argmax()} is zero or missing; "
            "permute nonzeros onto it, or use from_superlu(spilu(A))"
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


def factorise(A: Any, method: str, parameter: Any, model: Factors | None = None) -> Factors:
    """Factorise a matrix from ``as_matrix``, on the pattern of a model if one is given."""
    matrix, dtype = canonical(A), numeric(A.dtype, "A")
    if (wrong := ~np.isfinite(matrix.data)).any():
        place = int(wrong.argmax())
        raise ValueError(
            f"entry {entry_at(matrix, place)} of A is {matrix.data[place]}; "
            "a factorisation needs finite entries"
        )

    def half(lower: bool) -> Triangle:
        triangle = half_of(matrix, lower, dtype)[0]
        pattern = model and (model.lower if lower else model.upper)
        return on_pattern_of(pattern, triangle) if pattern else triangle

    with np.errstate(all="ignore"):  # _finished reports what left the range.
        if method == "ic0":
            _check_hermitian(matrix, lower := half(True))
            return _ic0(lower, parameter)
        if method == "ilu0":
            return _ilu0(half(True), half(False))
        return _ssor(matrix, half(True), half(False), parameter)
