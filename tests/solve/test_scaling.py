"""``scale=True`` makes every format usable on data of any size, and changes no digit."""

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import FORMATS, HALVES, flipped, normwise_error, roundoff

import trisolve

NARROW = FORMATS[1:]
A = patterns.triangle("random", 300)
b = patterns.numbers(300)

pytestmark = pytest.mark.unpacked_too


def bound(dtype):
    """One roundoff for the matrix, two for x, and those of a row of five in float32."""
    return 3 * roundoff(dtype) + 9 * roundoff("float32")


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize(
    "sizes", [(1e20, 1), (1e-20, 1), (1, 1e-90), (1e250, 1e290), (1e-300,) * 2]
)
@pytest.mark.parametrize("precision", NARROW)
def test_data_of_any_size_solves(solve, precision, sizes, trans):
    matrix, rhs = A * sizes[0], b * sizes[1]
    x = solve(matrix, rhs, trans=trans, precision=precision)
    assert normwise_error(flipped(matrix, trans), x, rhs) <= bound(precision)


@pytest.mark.parametrize("option", ["precision", "storage"])
@pytest.mark.parametrize("dtype", NARROW)
def test_powers_of_two_change_no_digit(solve, dtype, option):
    rows = 2.0 ** np.random.default_rng(0).integers(-200, 200, 300)
    x = solve((sp.diags_array(rows) @ A).tocsr(), rows * b * 2.0**70, **{option: dtype})
    assert_array_equal(x, solve(A * 2.0**300, b * 2.0**300, **{option: dtype}) * 2.0**70)


@pytest.mark.parametrize("precision", NARROW)
def test_each_column_is_scaled_by_its_own_finite_entries(solve, precision):
    B = b[:, None] * [1, 2.0**-400, 2.0**400, 0, 2.0**100, 2.0**-100]
    B[-1, 4:] = np.inf, np.nan
    X = solve(A, B, precision=precision)
    assert normwise_error(A, X[:, 0], b) <= bound(precision)
    assert_array_equal(X[:-1], X[:-1, :1] * [1, 2.0**-400, 2.0**400, 0, 2.0**100, 2.0**-100])
    assert not np.isfinite(X[-1, 4:]).any()


@pytest.mark.parametrize("trans", "NTH")
def test_complex_data_beyond_float32_solves(solve, trans):
    matrix = patterns.triangle("random", 300, is_complex=True) * 1e100
    rhs = patterns.numbers(300, is_complex=True) * 1e-100
    x = solve(matrix, rhs, trans=trans, precision="float32")
    assert normwise_error(flipped(matrix, trans), x, rhs) <= 3 * bound("float32")


@pytest.mark.parametrize("precision", NARROW)
def test_a_real_matrix_scales_a_complex_b(solve, precision):
    rhs = patterns.numbers((300, 2), is_complex=True) * [1e60, 1e-60]
    assert normwise_error(A, solve(A, rhs, precision=precision), rhs) <= bound(precision)


def test_a_transpose_solves_where_only_the_matrix_itself_can_be_scaled_by_rows(device):
    matrix = sp.csr_array([[2.0**-60, 0], [1, 1]])
    x = device.planned(matrix, np.array([2.0, 1]), trans="T", storage="float16")
    assert_array_equal(x, [2.0**60, 1])


def test_an_x_that_outgrows_float16_is_inf(solve):
    doubling = (sp.eye_array(40) - 2 * sp.eye_array(40, k=-1)).tocsr()
    x = solve(doubling, np.eye(40)[0], precision="float16")
    assert_array_equal(x[:11], 2.0 ** np.arange(11))
    assert x[-1] == np.inf


@pytest.mark.parametrize(("scale", "underflows"), [(False, 2), (True, 1)])
def test_info_counts_the_entries_that_underflow(device, scale, underflows):
    matrix = sp.csr_array([[1, 0, 0], [1e-9, 1, 0], [1e-20, 0, 1]])
    info = device.solver(matrix, storage="float16", scale=scale).info
    assert (info["underflows"], info["subnormals"]) == (underflows, 2 - underflows)


@pytest.mark.parametrize("storage", HALVES)
def test_narrow_storage_holds_two_bytes_a_value(device, storage):
    wide, narrow = (device.solver(A, storage=name).info for name in ("float64", storage))
    assert narrow["value_bytes"] == 2 * narrow["padded_entries"] == wide["value_bytes"] / 4
    assert wide["bytes"] - narrow["bytes"] >= 6 * A.nnz - 2 * len(b)


@pytest.mark.parametrize("precision", [None, "float32"])
@pytest.mark.parametrize("dense", [[[1, 0], [2.0**-43, 2.0**-43]], [[1.25, 0], [2.0**38, 2.0**38]]])
def test_the_transposed_solve_uses_the_same_rounded_matrix(device, dense, precision):
    solver = device.solver(np.array(dense), storage="float16", precision=precision)
    inverse, transposed = (device.apply(solver, np.eye(2), trans) for trans in "NT")
    assert_array_equal(transposed, inverse.T)


@pytest.mark.parametrize("build", [trisolve.ic0, trisolve.ssor])
def test_narrow_storage_keeps_a_badly_scaled_preconditioner_symmetric(build):
    units = sp.diags_array(np.repeat([1, 1e12], 100))
    M = build(units @ patterns.system() @ units, storage="float16")
    dense = units @ (M @ units.toarray())
    assert abs(dense - dense.T).max() <= 200 * roundoff("float64") * abs(dense).max()


@pytest.mark.parametrize(("diagonal", "last"), [(np.nan, np.nan), (np.inf, 0)])
def test_a_diagonal_that_is_not_finite_leaves_the_other_rows_their_scale(solve, diagonal, last):
    x = solve(sp.csr_array([[1, 0], [1e-6, diagonal]]), np.array([1.25, 1e20]), precision="float16")
    assert_array_equal(x, [1.25, last])


@pytest.mark.parametrize("size", [1e308, 2.0**-1070])
def test_float64_storage_is_scaled_at_the_ends_of_its_range(solve, size):
    options = {"precision": "float32", "storage": "float64"}
    x = solve(sp.csr_array([[size, 0], [0, size]]), np.array([size, size / 16]), **options)
    assert_array_equal(x, [1, 1 / 16])


def test_the_vector_between_two_solves_may_leave_float16(device):
    factors = np.eye(2) * 2.0**30, np.eye(2) * 2.0**-30
    M = trisolve.from_factors(*factors, precision="float16", device=device.name)
    assert_array_equal(device.apply(M, rhs := np.float16([0.1, 0.01])), rhs, strict=True)
