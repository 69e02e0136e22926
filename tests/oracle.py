"""What is right, worked out without trisolve: residuals in long double, and exact rounding."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import scipy.sparse as sp

FORMATS = "float64", "float32", "float16", "bfloat16"
HALVES = FORMATS[2:]


def roundoff(dtype):
    return float(ml_dtypes.finfo(np.dtype(dtype)).eps) / 2


def bits(array):
    return np.ascontiguousarray(array).view(f"u{min(array.itemsize, 8)}")


def all_ones(dtype, shape=()):
    count = math.prod(shape) * np.dtype(dtype).itemsize
    return np.full(count, 0xFF, np.uint8).view(dtype).reshape(shape)


def widened(array):
    with np.errstate(invalid="ignore"):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def round_exactly(number, dtype):
    """The number of a format that is nearest to a float or a Fraction, ties to even, as a float."""
    if number == 0 or (isinstance(number, float) and not math.isfinite(number)):
        return float(number)
    info, size = ml_dtypes.finfo(np.dtype(dtype)), abs(Fraction(number))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    nearest = round(size / step) * step
    return math.copysign(math.inf if nearest > float(info.max) else nearest, number)


def representable(array, *formats):
    """The array in double precision, moved to nearby numbers that all the formats hold."""
    if array.dtype.kind == "c":
        return representable(array.real, *formats) + 1j * representable(array.imag, *formats)
    for name in sorted(formats, key=roundoff):
        array = array.astype(name).astype(np.float64)
    return array


def assert_stable(A, x, b, precision="float64", storage=None):
    """The componentwise bound, for A and b that the formats hold.

    A subnormal x[i] is off by up to half the smallest number. A complex product is within sqrt(5)
    roundoffs and a quotient within about 6, so complex data gets three times the bound.
    """
    A = sp.csr_array(A)
    is_complex = "c" in (A.dtype.kind, b.dtype.kind)
    wide = np.clongdouble if is_complex else np.longdouble
    A, x, b = A.astype(wide), *(widened(v).reshape(len(v), -1).astype(wide) for v in (x, b))
    assert np.isfinite(x).all()
    arithmetic = "float64" if "float64" in (precision, storage) else "float32"
    error = (np.diff(A.indptr) + 4) * roundoff(arithmetic) + 2 * roundoff(precision)
    tiny = float(ml_dtypes.finfo(np.dtype(precision)).smallest_subnormal)
    bound = error[:, None] * (abs(A) @ abs(x) + abs(b)) + tiny * abs(A.diagonal())[:, None]
    excess = abs(b - A @ x) - (3 if is_complex else 1) * bound
    assert (excess <= 0).all(), f"row {excess.max(axis=1).argmax()} is outside the bound"


def normwise_error(A, x, b):
    A = sp.csr_array(A).astype(np.clongdouble)
    x, b = (widened(v).astype(np.clongdouble) for v in (x, b))
    scale = abs(A).sum(axis=1).max() * abs(x).max(axis=0) + abs(b).max(axis=0)
    return float((abs(b - A @ x).max(axis=0) / scale).max())


def row_errors(A, x, b):
    """What ``refine`` converges by: the worst row's error, and the share of b that x leaves."""
    A = sp.csr_array(A).astype(np.clongdouble)
    residual, sums = abs(b - A @ x.astype(np.clongdouble)), abs(A).sum(axis=1)
    rows = (residual / (sums * abs(x).max() + abs(b))).max()
    return float(rows), float((residual / sums).max() / (abs(b) / sums).max())


def read_triangle(A, lower, unit_diagonal, check_triangular):
    """The dense triangle that CSR or CSC arrays stand for; None if they must be refused."""
    n, starts = A.shape[0], A.indptr.tolist()
    if starts[0] != 0 or starts != sorted(starts) or starts[-1] > len(A.indices):
        return None
    dense = np.zeros((n, n))
    for major in range(n):
        for at in range(starts[major], starts[major + 1]):
            if not 0 <= A.indices[at] < n:
                return None
            dense[major, A.indices[at]] += A.data[at]
    dense = dense if A.format == "csr" else dense.T
    triangle = np.tril(dense) if lower else np.triu(dense)
    if check_triangular and (triangle != dense).any():
        return None
    if unit_diagonal:
        np.fill_diagonal(triangle, 1)
    return triangle if triangle.diagonal().all() else None


def dependants(A, sources, lower):
    """Which rows depend on the marked ones, through stored entries."""
    reached = sources.copy()
    for row in range(len(reached)) if lower else reversed(range(len(reached))):
        reached[row] |= reached[A.indices[A.indptr[row] : A.indptr[row + 1]]].any()
    return reached


def flipped(A, trans):
    return {"N": A, "T": A.T, "H": A.conj().T}[trans]


def assert_factors_match(M, A):
    """L U equals A on A's pattern, within the rounding of the longest inner product."""
    L, U, A = M.L, M.U, sp.csr_array(A)
    on_pattern = A.copy().astype(bool)
    terms = np.diff(L.indptr).max() + 4
    bound = 4 * terms * roundoff(M.dtype) * (abs(L) @ abs(U))
    assert (abs(L @ U - A).multiply(on_pattern) > bound).nnz == 0
