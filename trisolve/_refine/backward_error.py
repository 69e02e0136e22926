"""The normwise backward error, by which every solve is judged."""

import math
from fractions import Fraction

import numpy as np

from .._data.arrays import array_module, packed, to_host
from .._data.formats import FLOAT64, promote
from .._data.triangle import arrays_of
from .._data.validation import as_matrix, canonical
from .._data.vectors import as_columns
from .._types import Array, ArrayLike, HostArray, Matrix, SparseMatrix
from ..kernels.cpu.norms import find_largest

_SAFE = 2.0**-200  # From this size of A x or b on, what underflows is far below any rounding.


def in_double(matrix: Matrix) -> SparseMatrix:
    return matrix.astype(promote(matrix.dtype, FLOAT64), copy=False)


def largest_parts(array: Array) -> Array:
    """The magnitude of each entry's larger part: unlike the modulus, it cannot overflow."""
    if array.dtype.kind != "c":
        return abs(array)
    return array_module(array).maximum(abs(array.real), abs(array.imag))


def check_same_shape(x: Array, b: Array, name: str) -> None:
    if x.shape != b.shape:
        raise ValueError(
            f"{name} has shape {x.shape} and b has {b.shape}; pass arrays of one shape"
        )


def normwise(residual: float, matrix: float, x: float, b: float) -> float:
    """The error from the four norms. In floats, an overflow of |A| |x| would make it zero."""
    if not all(map(math.isfinite, (residual, matrix, x, b))):
        return math.inf
    if residual == 0:
        return 0.0
    if _SAFE < (scale := matrix * x + b) < math.inf:
        return residual / scale
    return float(Fraction(residual) / (Fraction(matrix) * Fraction(x) + Fraction(b)))


def _exponent(array: HostArray) -> HostArray:
    """The exponent of each column's largest part; far below every other for zeros."""
    largest = largest_parts(array).max(axis=0, initial=0)
    return np.where(largest > 0, np.frexp(largest)[1], -4096)


def _shifted(array: HostArray, shift: HostArray) -> HostArray:
    if array.dtype.kind == "c":
        return np.ldexp(array.real, shift) + 1j * np.ldexp(array.imag, shift)
    return np.ldexp(array, shift)


def _norms(matrix: tuple[HostArray, ...], x: HostArray, b: HostArray) -> list[list[float]]:
    find_largest(matrix, x, b, norms := np.zeros((x.shape[1], 5)))
    return norms.tolist()


def backward_error(A: ArrayLike, x: ArrayLike, b: ArrayLike) -> float:
    """Return ``|b - A x| / (|A| |x| + |b|)`` in the infinity norm, computed in float64.

    It is the smallest relative change to A and b that makes x exact.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
        Taken as it is stored: it need not be triangular, and a unit diagonal must be present.
    x, b : array_like, shape (n,) or (n, k)
        CuPy data is copied to the host.

    Returns
    -------
    float
        The error of the worst column; Inf if anything is Inf or NaN.

    Examples
    --------
    >>> trisolve.backward_error([[2, 0], [1, 4]], [1, 1], [2, 3])
    0.25
    """
    matrix = in_double(canonical(as_matrix(A)))
    n = matrix.shape[0]
    x, b = (in_double(to_host(as_columns(v, n, name))) for v, name in ((x, "x"), (b, "b")))
    check_same_shape(x, b, "x")
    if not b.size:
        return 0.0 if np.isfinite(matrix.data).all() else math.inf
    dtype = promote(x.dtype, b.dtype)
    arrays, (x, b) = arrays_of(matrix), (packed(v, dtype).reshape(n, -1) for v in (x, b))
    norms = _norms(arrays, x, b)
    if not all(
        check == 0 and _SAFE < size * own + given < math.inf for _, size, own, given, check in norms
    ):
        if not all(np.isfinite(array).all() for array in (matrix.data, x, b)):
            return math.inf
        # Powers of two bring every term to 1 or less, so that A x can neither overflow nor vanish.
        own = _exponent(matrix.data)
        common = np.maximum(own + _exponent(x), _exponent(b))
        arrays = *arrays[:2], _shifted(matrix.data, -own)
        norms = _norms(arrays, _shifted(x, own - common), _shifted(b, -common))
    return max(normwise(*column[:4]) for column in norms)
