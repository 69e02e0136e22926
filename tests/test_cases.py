"""Small inputs modelled on faults that users of other solvers have reported."""

import pickle

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from oracle import FORMATS, HALVES, all_ones, widened

import trisolve

L = sp.csr_array([[2.0, 0], [1, 4]])
F = sp.csr_array([[2.0, 1], [1, 4]])
N = sp.csr_array([[0.0, 0], [3, 0]])
b = np.array([2.0, 5])


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_the_other_triangle_is_refused_or_ignored(solve, form):
    full = F.asformat(form)
    with pytest.raises(LinAlgError, match=r"entry \(0, 1\).*check_triangular=False"):
        solve(full, b)
    assert_array_equal(solve(full, b, check_triangular=False), [1, 1])
    assert_array_equal(solve(full, np.array([3.0, 4]), False, check_triangular=False), [1, 1])


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_a_stored_zero_may_lie_in_the_other_triangle(solve, form):
    A = sp.csr_array(([2.0, 0, 1, 4], [0, 1, 0, 1], [0, 2, 4])).asformat(form)
    assert A.nnz == 4
    assert_array_equal(solve(A, b), [1, 1])
    assert_array_equal(solve(A, b, unit_diagonal=True), [2, 3])


def test_a_unit_diagonal_need_not_be_stored(solve):
    assert_array_equal(solve(N, b, unit_diagonal=True), [2, -1])
    B = np.array([[4.0, 7], [1, 2]])
    assert_array_equal(solve(N, B, trans="T", unit_diagonal=True), [[1, 1], [1, 2]])


def test_an_integer_b_gives_fractions(solve):
    assert_array_equal(solve(L, np.array([1, 1])), [0.5, 0.125])


def test_a_real_matrix_takes_a_complex_b(solve):
    assert_array_equal(solve(L, np.array([2 + 2j, 5 + 1j])), [1 + 1j, 1])


@pytest.mark.parametrize(
    "given",
    [
        np.array([[2.0, 9], [5, 9]])[:, 0],
        np.array([5.0, 2])[::-1],
        [2, 5],
        b[:, None].view(np.matrix),
        b.astype(">f8"),
        np.frombuffer(b.tobytes()),
        np.frombuffer(b"\0" + b.tobytes(), offset=1).view(type("Unaligned", (np.ndarray,), {})),
    ],
    ids=["column", "reversed", "list", "matrix", "big-endian", "read-only", "unaligned"],
)
def test_b_may_have_any_layout(solve, given):
    assert_array_equal(solve(L, given), np.ones(np.shape(given)), strict=True)


def test_a_sparse_b_gives_a_dense_x(solve):
    assert_array_equal(solve(L, sp.eye_array(2)), [[0.5, 0], [-0.125, 0.25]])


@pytest.mark.parametrize(
    "arrays",
    [
        ([2.0, 1, 4], np.array([0, 0, 1], np.int64), np.array([0, 1, 3], np.int64)),
        ([2.0, 4, 1], [0, 1, 0], [0, 1, 3]),
        ([1.5, 0.5, 1, 1, 3], [0, 0, 0, 1, 1], [0, 2, 5]),
    ],
    ids=["int64", "unsorted", "duplicates"],
)
def test_index_arrays_need_not_be_tidy(solve, arrays):
    assert_array_equal(solve(sp.csr_array(arrays), b), [1, 1])


@pytest.mark.parametrize("dtype", HALVES)
def test_the_data_may_have_16_bits(solve, dtype):
    assert_array_equal(solve(patterns.restored(L, dtype), b), [1, 1])


def test_a_float32_matrix_does_not_narrow_a_float64_b(solve):
    assert_array_equal(solve(sp.csr_array(np.float32([[3]])), np.ones(1)), [1 / 3], strict=True)


@pytest.mark.parametrize("value", [1e-310, 1.7e308, np.float32(1e-42), np.float32(3e38)])
def test_a_diagonal_may_have_no_reciprocal(solve, value):
    assert_array_equal(solve(sp.csr_array([[value]]), np.array([value])), [1])


def test_a_zero_diagonal_is_named(solve):
    with pytest.raises(LinAlgError, match=r"row 1 .*unit_diagonal"):
        solve(sp.csr_array([[2.0, 0], [1, 0]]), b)


@pytest.mark.parametrize("n", [3, 64, None])
def test_a_chain_of_any_depth_counts(device, solve, n):
    n = n or (10_000 if device.kind == "emulated" else 1_000_000)
    assert_array_equal(solve(patterns.counting(n), np.ones(n)), np.arange(1, n + 1))


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("is_sentinel", [False, True])
@pytest.mark.parametrize("n", [3, 64, 2500])
def test_a_nan_runs_down_a_chain(solve, n, is_sentinel, dtype):
    ones = np.ones(n, dtype)
    ones[:1] = all_ones(dtype) if is_sentinel else np.nan
    assert np.isnan(widened(solve(patterns.counting(n), ones, precision=dtype))).all()


def test_a_solver_survives_pickling(device):
    assert_array_equal(device.apply(pickle.loads(pickle.dumps(device.solver(L))), b), [1, 1])


def test_new_values_leave_the_first_solver_alone(device):
    first = device.solver(L)
    assert_array_equal(device.apply(first.with_values(device.matrix(2 * L)), b), [0.5, 0.5])
    assert_array_equal(device.apply(first, b), [1, 1])


def test_ic0_of_a_full_matrix_is_exact(device):
    M = device.build(trisolve.ic0, np.array([[4, 2], [2, 5]]))
    assert_array_equal(device.apply(M, np.array([6, 7])), [1, 1])


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0), (2, 1)])
def test_x_has_the_shape_of_b(solve, shape):
    x = solve(L if shape[0] else sp.csr_array((0, 0)), np.ones(shape))
    assert (x.shape, x.dtype) == (shape, np.float64)
