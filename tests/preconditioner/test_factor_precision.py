"""``factor_precision`` gives what a plain loop gives in that format."""

import cases
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
import textbook
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from oracle import FORMATS, HALVES, representable, roundoff

import trisolve

NAMES = ["ic", "ilu"]
N = 60


def system(name, is_complex=False):
    """Its diagonal is in [1, 2) and dominates, so it needs no scaling."""
    A = patterns.system(N, name == "ic", is_complex)
    units = sp.diags_array(np.sqrt((1.5 + patterns.numbers(N) / 3) / A.diagonal().real))
    return sp.csr_array(units @ A @ units)


def by_the_loop(name, A, fill, dtype):
    narrow = representable(A.toarray(), dtype).astype(dtype)
    kept = textbook.levels(A.toarray() != 0) <= fill
    found = (
        [textbook.dense_cholesky(narrow, kept)] if name == "ic" else textbook.dense_lu(narrow, kept)
    )
    return [factor.astype(float) for factor in found]


def factors(name, M):
    return [M.L.toarray()] if name == "ic" else [M.L.toarray(), M.U.toarray()]


@pytest.mark.parametrize("fill", [0, 2, N])
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("name", NAMES)
def test_the_factors_have_the_bits_of_a_loop_in_that_format(name, dtype, fill):
    A = system(name)
    M = getattr(trisolve, name)(A, fill, factor_precision=dtype)
    assert M.dtype == M.L.dtype == np.float64
    assert_array_equal(factors(name, M), by_the_loop(name, A, fill, dtype))


@pytest.mark.parametrize("size", [1e-5, 1e4])
@pytest.mark.parametrize("name", NAMES)
def test_without_scaling_subnormals_and_large_numbers_round_as_the_format_does(name, size):
    A = system(name) * size
    M = getattr(trisolve, name)(A, 2, factor_precision="float16", scale=False)
    assert_array_equal(factors(name, M), by_the_loop(name, A, 2, "float16"))


@pytest.mark.parametrize("dtype", FORMATS[1:])
@pytest.mark.parametrize(
    ("name", "sides"), [("ic", (1, 1)), ("ilu", (1, 1)), ("ilu", (1, 0)), ("ilu", (0, 1))]
)
def test_units_do_not_matter(name, sides, dtype):
    """Up to underflow, which an equilibrated matrix keeps far below the format's roundoff."""
    A, powers = system(name), np.random.default_rng(0).integers(-200, 200, N)
    left, right = (sp.diags_array(2.0 ** (side * powers)) for side in sides)
    M, expected = (
        getattr(trisolve, name)(matrix, 1, factor_precision=dtype, ordering="rcm")
        for matrix in (left @ A @ right, A)
    )
    inverse = right @ (M @ left.toarray())
    assert abs(inverse - expected @ np.eye(N)).max() <= roundoff(dtype) * abs(inverse).max()


@pytest.mark.parametrize("dtype", FORMATS[1:])
@pytest.mark.parametrize("name", NAMES)
def test_complex_factors_are_rounded_part_by_part(name, dtype):
    A = system(name, is_complex=True)
    M = getattr(trisolve, name)(A, N, factor_precision=dtype)
    L, U = M.L.toarray(), M.U.toarray()
    assert_array_equal([L, U], [representable(L, dtype), representable(U, dtype)])
    terms = np.diff(M.L.indptr).max() + 4
    assert abs(L @ U - A).max() <= 2 * terms * roundoff(dtype) * (abs(L) @ abs(U)).max()


@pytest.mark.parametrize("dtype", FORMATS[1:])
@pytest.mark.parametrize("name", NAMES)
def test_modification_keeps_the_row_sums_of_a_and_not_of_the_scaled_matrix(name, dtype):
    units = sp.diags_array(1e9 * 2.0 ** (np.indices((12, 12)).sum(axis=0).ravel() / 2))
    A = units @ (cases.poisson(12, 2) + sp.eye_array(144) / 2) @ units
    errors = []
    for modified in 1, 0:
        M = getattr(trisolve, name)(A, modified=modified, factor_precision=dtype)
        L, U, ones = M.L, M.U, np.ones(144)
        errors.append((abs(L @ (U @ ones) - A @ ones) / (abs(L) @ (abs(U) @ ones))).max())
    # A row's three sums have ten terms in all, and most of their roundings meet small numbers.
    assert errors[0] <= 4 * roundoff(dtype) < errors[1]


@pytest.mark.parametrize("dtype", HALVES)
def test_a_breakdown_that_rounding_causes_is_cured_by_a_shift(dtype):
    A = np.array([[1, 1 - 2.0**-13], [1 - 2.0**-13, 1]])
    M = trisolve.ic(A, factor_precision=dtype)
    assert trisolve.ic(A, storage=dtype).shift == 0 < M.shift <= 4 * roundoff(dtype)
    shifted = sp.csr_array(A + M.shift * np.eye(2))
    assert_array_equal([M.L.toarray()], by_the_loop("ic", shifted, 0, dtype))
    with pytest.raises(LinAlgError, match="Leave out factor_precision"):
        trisolve.ic(A, shift=0, factor_precision=dtype)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("name", NAMES)
def test_modification_changes_nothing_where_nothing_is_dropped(name, dtype):
    units = sp.diags_array(1e9 ** (np.arange(N) % 2))
    A = units @ system(name) @ units
    M, plain = (getattr(trisolve, name)(A, N, modified=m, factor_precision=dtype) for m in (1, 0))
    assert_array_equal(factors(name, M), factors(name, plain))


@pytest.mark.parametrize("size", [1e9, 1e-9])
def test_a_diagonal_that_the_format_cannot_hold_is_not_blamed_on_the_shift(size):
    with pytest.raises(LinAlgError, match=r"range of float16\..* Pass scale=True"):
        trisolve.ic(size * system("ic"), shift=0, factor_precision="float16", scale=False)


def test_growth_past_the_formats_range_is_reported():
    A = np.eye(20) - np.tri(20, k=-1)
    A[:, -1] = 1  # Each step of the elimination doubles this column.
    assert trisolve.ilu(A, factor_precision="bfloat16").U.max() == 2**19
    with pytest.raises(LinAlgError, match="row 16 of a factor leaves the range of float16"):
        trisolve.ilu(A, factor_precision="float16")


def test_a_bad_format_is_named():
    with pytest.raises(ValueError, match=r"^factor_precision='int8' is not a format"):
        trisolve.ic(np.eye(2), factor_precision="int8")


@pytest.mark.parametrize(("build", "lost"), [(trisolve.ic, 1), (trisolve.ilu, 2)])
def test_entries_that_the_factorisation_loses_count_as_underflows(build, lost):
    """The fill at (2, 1) is 2^-28, below float16's range. The stored zero was never more."""
    A = sp.csr_array(np.array([[1, 2.0**-14, 2.0**-14], [2.0**-14, 1, 0], [2.0**-14, 0, 1]]))
    A = sp.block_diag([A, sp.csr_array(([1.0, 0, 0, 1], [0, 1, 0, 1], [0, 2, 4]))])
    M = build(A, 1, factor_precision="float16")
    assert M.info["underflows"] == M.with_values(A).info["underflows"] == lost
    assert build(A, 1, factor_precision="float32").info["underflows"] == 0
